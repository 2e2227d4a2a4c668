"""The forward pass of one decoding step: eager, or replayed from a CUDA graph once its padded shape has recurred."""

import weakref
from collections import Counter
from functools import partial

import torch
from cachetools import LRUCache
from torch import Tensor

from detinfuse.models import cuda_graphs
from detinfuse.models.compilation import check_agreement, report_compile_failure
from detinfuse.models.kv_cache import StepAttention, StepInputs, StepShape, TreeKVCache
from detinfuse.models.vlm import Vlm

GRAPH_DEVICE_TYPES = ("cuda",)
# A capture and its check cost about four eager steps, so a shape first runs eagerly this many times.
EAGER_STEPS_BEFORE_CAPTURE = 8
# With more branches, the kernels take longer than their launches, and padding would only add work.
MAX_GRAPH_BRANCHES = 64
MAX_GRAPHS = 16
# By the model's dtype, the largest relative difference between a graph's logits and the eager ones.
LOGITS_TOLERANCES = {torch.float32: 5e-3, torch.bfloat16: 5e-2}

# The models whose graph failed once. They decode eagerly from then on.
_eager_models = weakref.WeakSet[Vlm]()


def _compute_logits(vlm: Vlm, cache: TreeKVCache, inputs: StepInputs, shape: StepShape) -> Tensor:
    """Write the step's keys and values to `cache`, and return its logits. A repeated call has the same effect."""
    with vlm.enable_autocast():
        embeddings = vlm.language_model.get_input_embeddings()(inputs.token_ids)
        backend = StepAttention(cache, inputs, shape)
        return vlm.network.lm_head(vlm.compute_hidden_states(embeddings, inputs.position_ids.t(), backend))


class StepGraph:
    """The step of one padded shape, as a CUDA graph with its input buffers. It is valid until `cache` reallocates.

    Args:
        inputs: Those of the current step, which the capture computes again.
    """

    def __init__(self, vlm: Vlm, cache: TreeKVCache, inputs: StepInputs, shape: StepShape) -> None:
        self.is_verified = False
        self._shape = shape
        self._padded_indices = torch.arange(shape.branch_count, device=cache.device)
        self._buffers = self._pad_inputs(inputs)
        self._replay = cuda_graphs.capture_graph(
            partial(_compute_logits, vlm, cache, self._buffers, shape), cache.device
        )

    def _pad_inputs(self, inputs: StepInputs) -> StepInputs:
        """Return a copy of `inputs` in which the last branch is repeated up to the graph's branch count."""
        indices = self._padded_indices.clamp(max=len(inputs.token_ids) - 1)
        inputs = inputs._replace(key_positions=inputs.key_positions[:, : self._shape.length])
        return StepInputs._make(tensor.index_select(0, indices) for tensor in inputs)

    def compute_logits(self, inputs: StepInputs) -> Tensor:
        for buffer, tensor in zip(self._buffers, self._pad_inputs(inputs), strict=True):
            buffer.copy_(tensor)
        return self._replay()[: len(inputs.token_ids)]


class StepRunner:
    """Owns a KV cache, and computes its decoding steps as `model.compile` selects."""

    def __init__(self, vlm: Vlm) -> None:
        self._vlm = vlm
        self._compile_mode = vlm.family.model_config.compile
        self.cache = TreeKVCache(vlm.device, is_static=self._uses_graphs)
        self._clear_graphs()

    @property
    def _uses_graphs(self) -> bool:
        is_supported = self._vlm.device.type in GRAPH_DEVICE_TYPES and self._vlm not in _eager_models
        return bool(self._compile_mode) and is_supported

    def _clear_graphs(self) -> None:
        self._storage_version = self.cache.storage_version
        self._graphs: LRUCache[StepShape, StepGraph] = LRUCache(MAX_GRAPHS)
        self._eager_step_counts = Counter[StepShape]()

    def compute_logits(self, token_ids: Tensor) -> Tensor:
        """Append one token to each branch, and return logits of shape (branches, vocabulary size).

        The next call can overwrite them.
        """
        inputs = self.cache.advance_step(token_ids)
        run_eagerly = partial(_compute_logits, self._vlm, self.cache, inputs, self.cache.get_step_shape())
        if not self._uses_graphs or len(token_ids) > MAX_GRAPH_BRANCHES:
            return run_eagerly()
        if self._storage_version != self.cache.storage_version:
            self._clear_graphs()
        shape = self.cache.get_padded_step_shape()
        graph = self._graphs.get(shape)
        if graph and graph.is_verified:
            return graph.compute_logits(inputs)

        self._eager_step_counts[shape] += 1
        try:
            # The check is one step after the capture, so that it detects a value which the graph holds as a constant.
            if graph:
                graph_logits = graph.compute_logits(inputs)
                logits = run_eagerly()
                check_agreement("the logits", [graph_logits], [logits], LOGITS_TOLERANCES[self._vlm.dtype])
                graph.is_verified = True
                return logits
            if self._eager_step_counts[shape] >= EAGER_STEPS_BEFORE_CAPTURE:
                self._graphs[shape] = StepGraph(self._vlm, self.cache, inputs, shape)
        except Exception as error:
            report_compile_failure(self._compile_mode, "decoding", error)
            _eager_models.add(self._vlm)
            self._clear_graphs()
        # This comes last, so that it overwrites any keys and values that a faulty graph wrote.
        return run_eagerly()
