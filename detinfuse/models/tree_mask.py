"""The attention mask of concatenated prefix trees, as tensors whose shapes depend only on the padded length."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from detinfuse.models.families.base import ModelFamily
from detinfuse.models.packing import PackedSequence

# FlexAttention's default. Its kernels read complete blocks.
MASK_BLOCK_SIZE = 128


class TreeMask(NamedTuple):
    """Query `i` attends to key `j` if `first_query_indices[j] <= i < subtree_ends[j]`, and `j` is within the window.

    A padding token attends only to itself, and no other token attends to it.

    Attributes:
        first_query_indices, subtree_ends, position_ids: Shape (padded tokens,).
        block_indices: By sliding window, or None for no window, the tensor arguments of FlexAttention's `BlockMask`.
    """

    first_query_indices: Tensor
    subtree_ends: Tensor
    position_ids: Tensor
    block_indices: dict[int | None, dict[str, Tensor]]


def round_up_to_blocks(token_count: int) -> int:
    return token_count + -token_count % MASK_BLOCK_SIZE


def get_sliding_window(family: ModelFamily) -> int | None:
    """Return the window, in tokens, of the language model's sliding-window layers. It may have no such layers."""
    return getattr(family.hf_config.get_text_config(), "sliding_window", None)


def get_first_query_indices(sequence: PackedSequence) -> Tensor:
    """Return, for each token, the index of the first token that attends to it."""
    indices = torch.arange(len(sequence.input_ids), device=sequence.input_ids.device)
    for token_range in sequence.bidirectional_ranges:
        indices[token_range.start : token_range.stop].fill_(token_range.start)
    return indices


def build_tree_mask(sequences: Sequence[PackedSequence], window: int | None, min_length: int = 0) -> TreeMask:
    """Build the mask on the device of `sequences`, padded to complete blocks and to at least `min_length` tokens.

    Args:
        window: The result of `get_sliding_window`.
    """
    first_query_parts = []
    subtree_end_parts = []
    token_count = 0
    for sequence in sequences:
        first_query_parts.append(get_first_query_indices(sequence) + token_count)
        subtree_end_parts.append(sequence.subtree_ends + token_count)
        token_count += len(sequence.input_ids)
    length = round_up_to_blocks(max(token_count, min_length))
    padding_indices = torch.arange(token_count, length, device=sequences[0].input_ids.device)
    position_ids = torch.cat([sequence.position_ids[0] for sequence in sequences])
    mask = TreeMask(
        first_query_indices=torch.cat([*first_query_parts, padding_indices]).int(),
        subtree_ends=torch.cat([*subtree_end_parts, padding_indices + 1]).int(),
        position_ids=pad(position_ids, (0, length - token_count)).int(),
        block_indices={},
    )
    return mask._replace(block_indices={size: _index_blocks(mask, size) for size in dict.fromkeys([None, window])})


def _index_blocks(mask: TreeMask, window: int | None) -> dict[str, Tensor]:
    """List the partially and the fully visible blocks. Unlike `create_block_mask`, this needs no dense mask."""
    query_starts = torch.arange(0, len(mask.subtree_ends), MASK_BLOCK_SIZE, device=mask.subtree_ends.device)[:, None]
    query_stops = query_starts + MASK_BLOCK_SIZE
    # Shape (query blocks, keys).
    is_visible_to_any = (mask.first_query_indices < query_stops) & (query_starts < mask.subtree_ends)
    is_visible_to_all = (mask.first_query_indices <= query_starts) & (query_stops <= mask.subtree_ends)
    if window:
        min_positions, max_positions = mask.position_ids.view(-1, MASK_BLOCK_SIZE).aminmax(dim=1, keepdim=True)
        is_visible_to_any &= min_positions - mask.position_ids < window
        is_visible_to_all &= max_positions - mask.position_ids < window
    # Shape (query blocks, key blocks).
    is_full = is_visible_to_all.unflatten(1, (-1, MASK_BLOCK_SIZE)).all(2)
    is_partial = is_visible_to_any.unflatten(1, (-1, MASK_BLOCK_SIZE)).any(2) & ~is_full

    arguments = {}
    for prefix, is_included in {"kv": is_partial, "full_kv": is_full, "q": is_partial.T, "full_q": is_full.T}.items():
        # The leading dimensions broadcast over the batch and the heads.
        flags = is_included.contiguous().int()[None, None]
        arguments[f"{prefix}_num_blocks"] = flags.sum(3).int()
        arguments[f"{prefix}_indices"] = flags.argsort(dim=3, descending=True, stable=True).int()
    return arguments
