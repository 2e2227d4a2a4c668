"""Prefix trees of token sequences, such as the conversations about one image.

A common prefix is stored once. The tree is stored in depth-first order, so a token's descendants follow it directly,
and token `i` attends to token `j` exactly when `j <= i < subtree_ends[j]`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class PrefixTree(NamedTuple):
    """Sequences with their common prefixes merged.

    Attributes:
        input_ids: Shape (tokens,).
        subtree_ends: Shape (tokens,): the index after each token's last descendant.
        paths: For each input sequence, the indices of its tokens in `input_ids`.
    """

    input_ids: np.ndarray
    subtree_ends: np.ndarray
    paths: list[np.ndarray]


def get_common_prefix_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _sort_depth_first(sequences: Sequence[np.ndarray]) -> list[int]:
    """Return the indices in an order in which each sequence shares its longest prefix with its predecessor."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())


def build_prefix_tree(sequences: Sequence[np.ndarray]) -> PrefixTree:
    input_ids = np.empty(sum(map(len, sequences)), dtype=np.int64)
    subtree_ends = np.empty_like(input_ids)
    tree_size = 0
    path = np.empty(0, dtype=np.int64)
    paths = [path] * len(sequences)
    for index in _sort_depth_first(sequences):
        sequence = sequences[index]
        shared_count = get_common_prefix_length(input_ids[path], sequence)
        added_count = len(sequence) - shared_count
        path = np.concatenate([path[:shared_count], np.arange(tree_size, tree_size + added_count)])
        tree_size += added_count
        paths[index] = path
        input_ids[path] = sequence
        subtree_ends[path] = tree_size
    return PrefixTree(input_ids[:tree_size], subtree_ends[:tree_size], paths)


def partition_sequences(sequences: Sequence[np.ndarray], max_tokens: int) -> list[list[int]]:
    """Return groups of indices whose trees have at most `max_tokens`. A longer sequence starts its own group."""
    groups: list[list[int]] = []
    tree_size = 0
    for index in _sort_depth_first(sequences):
        sequence = sequences[index]
        if groups:
            added_count = len(sequence) - get_common_prefix_length(sequences[groups[-1][-1]], sequence)
            if added_count == 0 or tree_size + added_count <= max_tokens:
                groups[-1].append(index)
                tree_size += added_count
                continue
        groups.append([index])
        tree_size = len(sequence)
    return groups
