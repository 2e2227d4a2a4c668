"""Capturing a function of fixed-shape tensors in a CUDA graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# The tensor methods that copy values to the host.
HOST_READS = frozenset({"item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"})


class RejectHostReads(TorchFunctionMode):
    """Raises if this thread reads a GPU tensor's values. PyTorch's own sync debug mode would affect all threads."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), options: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in HOST_READS and arguments and arguments[0].is_cuda:
            raise RuntimeError(f"the model calls Tensor.{name}, which a CUDA graph cannot replay")
        return function(*arguments, **options or {})


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream for all captures, since cuBLAS allocates a workspace for each stream."""
    return torch.cuda.Stream(device)


def capture_graph(function: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Return a function that replays the kernels of `function`. Each call overwrites the previous call's result.

    `function` runs once before the capture, so it must be idempotent.
    """
    main_stream = torch.cuda.current_stream(device)
    stream = _get_capture_stream(device)
    stream.wait_stream(main_stream)
    graph = torch.cuda.CUDAGraph()
    try:
        # `torch.cuda.graph` does not restore the current stream if the capture fails.
        with torch.cuda.stream(stream):
            # This initializes the libraries' workspaces, and finds a host read before it can invalidate a capture.
            with RejectHostReads():
                function()
            # Other threads, such as the data loader's, may use CUDA during the capture.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                output = function()
    finally:
        main_stream.wait_stream(stream)

    def replay_graph() -> Tensor:
        graph.replay()
        return output

    return replay_graph
