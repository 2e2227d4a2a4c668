"""The prefill: the forward pass over the prompts of prefix trees, which writes their keys and values to the cache."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from detinfuse.models.attention import AttentionBackend
from detinfuse.models.kv_cache import PrefillAttention, TreeKVCache
from detinfuse.models.packing import PackedSequence
from detinfuse.models.prefix_cache import CachedPrefixAttention, PrefixCache, remove_cached_prefix
from detinfuse.models.vlm import Vlm

# On a CPU, the prefill is split into passes of about this many tokens, whose activations fit in the CPU cache.
CPU_PREFILL_TOKENS = 512


def run_prefill(
    vlm: Vlm, sequences: Sequence[PackedSequence], cache: TreeKVCache, prefix_cache: PrefixCache | None
) -> Tensor:
    """Add `sequences` to `cache`, and return the logits of their branches, in shape (branches, vocabulary size)."""
    trees = dict(zip(cache.add_trees(sequences), sequences, strict=True))
    prefixes = {}
    uncached_sequences = {}
    # By whether the trees have a cached prefix, and by the index of the pass.
    passes = defaultdict[tuple[bool, int], list[int]](list)
    token_count = 0
    for tree_index, sequence in trees.items():
        prefix = prefix_cache.find_prefix(sequence) if prefix_cache else None
        if prefix:
            prefixes[tree_index] = prefix
            sequence = remove_cached_prefix(sequence, prefix)
        uncached_sequences[tree_index] = sequence
        token_count += len(sequence.input_ids)
        pass_index = token_count // CPU_PREFILL_TOKENS if vlm.device.type == "cpu" else 0
        passes[bool(prefix), pass_index].append(tree_index)

    hidden_states = dict[int, Tensor]()
    for (has_prefix, _), tree_indices in passes.items():
        pass_sequences = [uncached_sequences[index] for index in tree_indices]
        backend: AttentionBackend
        if has_prefix:
            backend = CachedPrefixAttention(cache, tree_indices, trees, prefixes)
        else:
            backend = PrefillAttention(cache, tree_indices, vlm.create_attention_backend(pass_sequences))
        branch_counts = [len(sequence.logit_indices) for sequence in pass_sequences]
        hidden_states.update(zip(tree_indices, vlm(pass_sequences, backend).split(branch_counts), strict=True))
    if prefix_cache:
        prefix_cache.store_prefixes(trees, cache)
    return vlm.network.lm_head(torch.cat([hidden_states[index] for index in trees]))
