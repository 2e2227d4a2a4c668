"""The keys and values of recent images' prompt prefixes, so that a later question computes only its own tokens."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from detinfuse.models.attention import build_attention_mask
from detinfuse.models.kv_cache import TreeKVCache
from detinfuse.models.packing import PackedSequence
from detinfuse.models.prefix_tree import get_common_prefix_length

MAX_ENTRIES = 16
MAX_BYTES = 2 << 30


class CachedPrefix(NamedTuple):
    """A prefix's tokens, and each layer's keys and values in shape (2, key heads, tokens, head size)."""

    input_ids: Tensor
    layers: list[Tensor]

    def get_charged_bytes(self) -> int:
        """Return the size, clamped so that the cache holds at most `MAX_ENTRIES` and accepts any single entry."""
        byte_count = sum(layer.nbytes for layer in self.layers)
        return min(max(byte_count, MAX_BYTES // MAX_ENTRIES), MAX_BYTES)


def _get_shared_length(sequence: PackedSequence) -> int:
    """Return the number of leading tokens that all branches share and whose logits are not needed."""
    is_shared = sequence.subtree_ends == len(sequence.subtree_ends)
    return min(int(is_shared.cumprod(0).sum()), int(sequence.logit_indices.min()))


class PrefixCache:
    """An LRU cache with one prefix for each image. Sequences with detection vectors are not cached."""

    def __init__(self) -> None:
        self._prefixes: LRUCache[str, CachedPrefix] = LRUCache(MAX_BYTES, CachedPrefix.get_charged_bytes)

    def find_prefix(self, sequence: PackedSequence) -> list[Tensor] | None:
        """Return the layers of the longest cached prefix of `sequence`, or None unless it includes all image tokens."""
        prefix = self._prefixes.get(sequence.image_digest)
        if not prefix or sequence.vectors:
            return None
        shared_ids = sequence.input_ids[: _get_shared_length(sequence)]
        length = get_common_prefix_length(prefix.input_ids.numpy(), shared_ids.numpy())
        if (sequence.input_ids[length:] < 0).any():
            return None
        return [layer[:, :, :length] for layer in prefix.layers]

    def store_prefixes(self, sequences: Mapping[int, PackedSequence], cache: TreeKVCache) -> None:
        """Copy the shared prefix of `sequences`, which are by tree index, from `cache` after the prefill."""
        for tree_index, sequence in sequences.items():
            if sequence.image_digest and not sequence.vectors:
                length = _get_shared_length(sequence)
                prefix = CachedPrefix(sequence.input_ids[:length], cache.copy_prefix(tree_index, length))
                self._prefixes[sequence.image_digest] = prefix


def remove_cached_prefix(sequence: PackedSequence, prefix_layers: list[Tensor]) -> PackedSequence:
    """Return the tokens of `sequence` that follow the prefix which `find_prefix` returned."""
    length = prefix_layers[0].shape[2]
    return PackedSequence(
        input_ids=sequence.input_ids[length:],
        subtree_ends=sequence.subtree_ends[length:] - length,
        position_ids=sequence.position_ids[:, length:],
        logit_indices=sequence.logit_indices - length,
        labels=sequence.labels,
    )


class CachedPrefixAttention:
    """The attention backend for the prefill of trees whose prefixes are cached. It gets only their remaining tokens.

    Args:
        cache: Receives the keys and values of the prefixes and of the remaining tokens.
        tree_indices: The trees to prefill.
        sequences: By tree index, the trees with their prefixes.
        prefixes: By tree index, the result of `PrefixCache.find_prefix`.
    """

    def __init__(
        self,
        cache: TreeKVCache,
        tree_indices: list[int],
        sequences: Mapping[int, PackedSequence],
        prefixes: Mapping[int, list[Tensor]],
    ) -> None:
        self._cache = cache
        self._prefixes = [prefixes[index] for index in tree_indices]
        self._slots = cache.get_slots(tree_indices)
        query_indices = {
            index: torch.arange(prefixes[index][0].shape[2], len(sequences[index].input_ids)).to(cache.device)
            for index in tree_indices
        }
        self._query_counts = list(map(len, query_indices.values()))
        self._get_masks = functools.cache(
            lambda window: [
                build_attention_mask(sequences[index], query_indices[index], window) for index in tree_indices
            ]
        )

    def compute_attention(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        suffixes = torch.cat((key, value)).split(self._query_counts, 2)
        # For each tree, shape (2, key heads, tokens, head size).
        keys_and_values = [
            torch.cat([prefix[layer_index], suffix], 2) for prefix, suffix in zip(self._prefixes, suffixes, strict=True)
        ]
        self._cache.write_layer(layer_index, *self._slots, *torch.cat(keys_and_values, 2).split(1))
        trees = zip(query.split(self._query_counts, 2), keys_and_values, self._get_masks(window), strict=True)
        outputs = [
            scaled_dot_product_attention(queries, key_value[:1], key_value[1:], mask, scale=scale, enable_gqa=True)
            for queries, key_value, mask in trees
        ]
        return torch.cat(outputs, 2)
