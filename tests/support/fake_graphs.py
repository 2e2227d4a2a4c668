"""A CUDA graph without a GPU: the recorded ATen operations, replayed on the same tensors, without any Python code."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from detinfuse.models import cuda_graphs, decoding, decoding_step, kv_cache

HOST_OPERATIONS = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal", "lift_fresh"}


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation.overloadpacket.__name__ in HOST_OPERATIONS:
            raise RuntimeError(f"{operation} is not permitted during a capture")
        outputs = operation(*arguments, **options or {})
        self.operations.append((operation, arguments, options or {}, outputs))
        return outputs


def use_fake_graphs(monkeypatch):
    """Make decoding on the CPU take the GPU's code path. Returns a list that gets one entry for each replay."""
    replays = []

    def capture_graph(function, device):
        with OperationRecorder() as recorder:
            result = function()

        def replay_graph():
            replays.append(result.shape)
            for operation, arguments, options, outputs in recorder.operations:
                new_outputs = operation(*arguments, **options)
                for output, new_output in zip(tree_leaves(outputs), tree_leaves(new_outputs), strict=True):
                    # A view or an in-place result is already up to date.
                    if isinstance(output, torch.Tensor) and output.data_ptr() != new_output.data_ptr():
                        output.copy_(new_output)
            return result

        return replay_graph

    monkeypatch.setattr(cuda_graphs, "capture_graph", capture_graph)
    monkeypatch.setattr(decoding, "SYNC_INTERVALS", {"cpu": 8})
    monkeypatch.setattr(decoding_step, "GRAPH_DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(decoding_step, "EAGER_STEPS_BEFORE_CAPTURE", 1)
    monkeypatch.setattr(kv_cache, "STATIC_LENGTH_MULTIPLE", 16)
    return replays
