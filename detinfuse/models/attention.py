"""Attention over prefix trees that are concatenated without padding.

The language model is transformers' own. It calls the attention function registered here, which delegates to the
`AttentionBackend` that each forward pass receives as its `attention_backend` argument.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from detinfuse.models.packing import PackedSequence
from detinfuse.models.tree_mask import MASK_BLOCK_SIZE, TreeMask, get_first_query_indices

TREE_ATTENTION = "detinfuse_trees"
# By device type. The CPU kernel also computes masked scores, so it gets queries in blocks, without the later keys.
QUERY_BLOCK_SIZES = {"cpu": 128}
# The device types on which FlexAttention has no backward pass.
FLEX_FORWARD_ONLY_DEVICES = ("cpu",)
# FlexAttention's CUDA kernels reject smaller heads.
MIN_FLEX_HEAD_SIZE = 16


class AttentionBackend(Protocol):
    def compute_attention(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Return the attention output, in the shape of `query`.

        Args:
            query: Shape (1, heads, tokens, head size).
            key, value: Shape (1, key heads, tokens, head size).
            window: The layer's sliding window in tokens, if it has one.
        """


def disable_cudnn_attention(device: torch.device) -> AbstractContextManager[Any]:
    """Exclude cuDNN from SDPA's kernels. It builds a plan for each shape, and ours change with every tree and token."""
    if device.type != "cuda":
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _compute_tree_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    backend = options["attention_backend"]
    # Under autocast, the rotary embedding can leave these in another dtype than `value`.
    query = query.to(value.dtype)
    key = key.to(value.dtype)
    window = options.get("sliding_window")
    if isinstance(backend, FlexTreeAttention):
        # Reading `layer_idx` would make torch.compile build one graph for each layer.
        return backend.compute_attention(0, query, key, value, scaling, window).transpose(1, 2), None
    # Entered here, so that it also applies when gradient checkpointing recomputes a layer.
    with disable_cudnn_attention(query.device):
        output = backend.compute_attention(module.layer_idx, query, key, value, scaling, window)
    return output.transpose(1, 2), None


AttentionInterface.register(TREE_ATTENTION, _compute_tree_attention)


def build_attention_mask(sequence: PackedSequence, query_indices: Tensor, window: int | None = None) -> Tensor:
    """Return whether each query attends to each token of `sequence`.

    Returns:
        A boolean tensor of shape (queries, tokens), on the device of `query_indices`.
    """
    device = query_indices.device
    first_query_indices = get_first_query_indices(sequence).to(device)
    queries = query_indices[:, None]
    mask = (first_query_indices <= queries) & (queries < sequence.subtree_ends.to(device))
    if window:
        position_ids = sequence.position_ids[0].to(device)
        mask = mask & (position_ids[queries] - position_ids < window)
    return mask


class SdpaTreeAttention:
    """Computes each tree separately, with a dense mask."""

    def __init__(self, sequences: Sequence[PackedSequence], device: torch.device, dtype: torch.dtype) -> None:
        self._lengths = [len(sequence.input_ids) for sequence in sequences]
        self._get_masks = functools.cache(
            lambda window: [_build_block_masks(sequence, window, device, dtype) for sequence in sequences]
        )

    def compute_attention(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        group_size = query.shape[1] // key.shape[1]
        if group_size > 1 and query.is_cuda:
            # The CUDA kernel that accepts a mask does not support grouped-query attention.
            key = key.repeat_interleave(group_size, 1)
            value = value.repeat_interleave(group_size, 1)
            group_size = 1
        sdpa = functools.partial(scaled_dot_product_attention, scale=scale, enable_gqa=group_size > 1)
        masked_attention: Callable[..., Tensor] = sdpa
        if query.is_cpu and query.dtype == torch.bfloat16:
            masked_attention = functools.partial(_compute_unfused_attention, scale=scale)

        outputs = []
        inputs_by_tree = [tensor.split(self._lengths, 2) for tensor in (query, key, value)]
        for queries, keys, values, masks in zip(*inputs_by_tree, self._get_masks(window), strict=True):
            if not masks:
                outputs.append(sdpa(queries, keys, values, is_causal=True))
                continue
            for query_block, mask in zip(queries.split(len(masks[0]), 2), masks, strict=True):
                key_count = mask.shape[1]
                outputs.append(masked_attention(query_block, keys[:, :, :key_count], values[:, :, :key_count], mask))
        return torch.cat([output.transpose(1, 2) for output in outputs], 1).transpose(1, 2)


def _compute_unfused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Compute attention as two matrix multiplications. In bf16 on a CPU, this trains twice as fast as SDPA."""
    scores = (query * scale).reshape(key.shape[1], -1, query.shape[-1]) @ key[0].mT
    weights = scores.view(-1, *mask.shape).add_(mask).softmax(-1).view_as(scores)
    return (weights @ value[0]).view(*query.shape[:-1], -1)


def _build_block_masks(
    sequence: PackedSequence, window: int | None, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """Return an additive mask for each block of queries, over the keys up to the block's end.

    The list is empty if the sequence is a single block with plain causal attention.
    """
    length = len(sequence.input_ids)
    block_size = QUERY_BLOCK_SIZES.get(device.type, length)
    exceeds_window = bool(window and length > window)
    if length <= block_size and not (sequence.has_branches or exceeds_window or sequence.bidirectional_ranges):
        return []
    min_key_count = max((token_range.stop for token_range in sequence.bidirectional_ranges), default=0)
    masks = []
    for block_index, query_indices in enumerate(torch.arange(length, device=device).split(block_size)):
        key_count = max((block_index + 1) * block_size, min_key_count)
        # Given a boolean mask, each layer would convert it and keep its own copy for the backward pass.
        masks.append(build_attention_mask(sequence, query_indices, window)[:, :key_count].to(dtype).log())
    return masks


@functools.cache
def _compile_flex_attention() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True)


class FlexTreeAttention:
    """Computes all trees in one FlexAttention kernel, which skips fully masked blocks.

    A compiled block takes its tensors as inputs, so another instance of the same length causes no recompilation.

    Args:
        mask: On the model's device.
        token_count: The number of tokens in the forward pass, including any padding.
    """

    def __init__(self, mask: TreeMask, token_count: int) -> None:
        self._block_masks = {window: _build_block_mask(mask, window, token_count) for window in mask.block_indices}

    def compute_attention(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        block_mask = self._block_masks[window]
        has_groups = query.shape[1] != key.shape[1]
        if query.device.type in FLEX_FORWARD_ONLY_DEVICES and torch.is_grad_enabled():
            indices = torch.arange(query.shape[2])
            dense_mask = block_mask.mask_mod(indices, indices, indices[:, None], indices)
            return scaled_dot_product_attention(query, key, value, dense_mask, scale=scale, enable_gqa=has_groups)
        head_size = query.shape[3]
        if head_size < MIN_FLEX_HEAD_SIZE:
            query, key, value = (pad(heads, (0, MIN_FLEX_HEAD_SIZE - head_size)) for heads in (query, key, value))
        # Unless it is compiled, FlexAttention computes all scores.
        needs_compiling = query.is_cuda and not torch.compiler.is_compiling()
        function: Any = _compile_flex_attention() if needs_compiling else flex_attention
        return function(query, key, value, block_mask=block_mask, scale=scale, enable_gqa=has_groups)[..., :head_size]


def _build_block_mask(mask: TreeMask, window: int | None, token_count: int) -> BlockMask:
    first_query_indices = mask.first_query_indices
    subtree_ends = mask.subtree_ends
    position_ids = mask.position_ids

    def is_visible(batch: Tensor, head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        is_ancestor = (first_query_indices[key_index] <= query_index) & (query_index < subtree_ends[key_index])
        if window:
            return is_ancestor & (position_ids[query_index] - position_ids[key_index] < window)
        return is_ancestor

    arguments: dict[str, Any] = mask.block_indices[window]
    block_size = (MASK_BLOCK_SIZE, MASK_BLOCK_SIZE)
    return BlockMask((token_count, token_count), **arguments, BLOCK_SIZE=block_size, mask_mod=is_visible)
