"""Properties of fixed-length micro-batches: their packing, their block masks and their transfer buffer."""

import itertools
import pickle

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask, create_mask

from detinfuse.backends.tensor_buffer import TensorBuffer
from detinfuse.models.attention import FlexTreeAttention, build_attention_mask
from detinfuse.models.bin_packing import pack_by_subset_sum
from detinfuse.models.micro_batches import build_fixed_length_micro_batches
from detinfuse.models.packing import PackedSequence
from detinfuse.models.prefix_tree import build_prefix_tree
from detinfuse.models.tree_mask import build_tree_mask

BLOCK_KINDS = ("kv", "full_kv", "q", "full_q")


def make_sequence(prefix_length, branch_lengths=(0,), is_bidirectional=False):
    conversations = [
        np.r_[np.zeros(prefix_length, int), np.full(length, index + 1)] for index, length in enumerate(branch_lengths)
    ]
    tree = build_prefix_tree(conversations)
    position_ids = torch.zeros(1, len(tree.input_ids), dtype=torch.long)
    for path in tree.paths:
        position_ids[0, path] = torch.arange(len(path))
    empty = torch.zeros(0, dtype=torch.long)
    bidirectional_ranges = (range(1, prefix_length),) if is_bidirectional else ()
    tensors = [torch.from_numpy(tree.input_ids), torch.from_numpy(tree.subtree_ends), position_ids, empty, empty]
    return PackedSequence(*tensors, bidirectional_ranges=bidirectional_ranges)


def list_blocks(block_mask, kind):
    """Return the set of (row, column) pairs that one of a `BlockMask`'s four sparse matrices lists."""
    counts = getattr(block_mask, f"{kind}_num_blocks")[0, 0].tolist()
    indices = getattr(block_mask, f"{kind}_indices")[0, 0].tolist()
    return {(row, column) for row, count in enumerate(counts) for column in indices[row][:count]}


trees = st.builds(
    make_sequence, st.integers(2, 400), st.lists(st.integers(0, 200), min_size=1, max_size=3), st.booleans()
)


@settings(max_examples=25)
@given(st.lists(trees, min_size=1, max_size=3), st.sampled_from([None, 50, 300]), st.integers(0, 1000))
def test_the_block_mask_equals_the_one_that_pytorch_derives_from_the_dense_mask(sequences, window, min_length):
    mask = build_tree_mask(sequences, window, min_length)
    length = len(mask.subtree_ends)
    tree_masks = [build_attention_mask(tree, torch.arange(len(tree.input_ids)), window) for tree in sequences]
    padding_mask = torch.eye(length - sum(map(len, tree_masks)), dtype=torch.bool)
    dense_mask = torch.block_diag(*tree_masks, padding_mask)
    expected = create_block_mask(lambda batch, head, query, key: dense_mask[query, key], 1, 1, length, length, "cpu")

    actual = FlexTreeAttention(mask, length)._block_masks[window]
    assert length >= min_length
    assert torch.equal(create_mask(actual.mask_mod, 1, 1, length, length, "cpu")[0, 0], dense_mask)
    for kind in BLOCK_KINDS:
        for name in (f"{kind}_indices", f"{kind}_num_blocks"):
            tensors = [getattr(block_mask, name) for block_mask in (actual, expected)]
            assert len({(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors}) == 1
        if window and not kind.startswith("full"):
            # A block whose visible pairs are all outside the window may be listed. `mask_mod` then masks it.
            assert list_blocks(actual, kind) >= list_blocks(expected, kind)
            assert not list_blocks(actual, kind) & list_blocks(actual, f"full_{kind}")
        else:
            assert list_blocks(actual, kind) == list_blocks(expected, kind)


@given(st.lists(st.integers(1, 30), max_size=8), st.integers(1, 40))
def test_each_bin_is_as_full_as_the_remaining_items_allow(lengths, capacity):
    bins = pack_by_subset_sum(lengths, capacity)
    assert sorted(itertools.chain(*bins)) == list(range(len(lengths)))
    for bin_index, indices in enumerate(bins):
        longest, *others = sorted((lengths[index] for index in itertools.chain(*bins[bin_index:])), reverse=True)
        subsets = itertools.chain(*(itertools.combinations(others, size) for size in range(len(others) + 1)))
        sums = [longest + sum(subset) for subset in subsets]
        expected_sum = max((total for total in sums if total <= capacity), default=longest)
        assert sum(lengths[index] for index in indices) == expected_sum


def test_only_well_filled_micro_batches_and_the_first_of_a_step_are_padded():
    def pack_lengths(*lengths):
        micro_batches = build_fixed_length_micro_batches(list(map(make_sequence, lengths)), 256, None)
        return [(micro_batch.token_count, micro_batch.padded_length) for micro_batch in micro_batches]

    assert pack_lengths(300, 200, 150, 100, 90) == [(300, 0), (200, 256), (250, 256), (90, 0)]
    assert pack_lengths(300, 20) == [(300, 0), (20, 256)]
    assert pack_lengths() == []


def test_a_tensor_buffer_restores_nested_tensors_as_aligned_views_of_one_storage():
    features = torch.randn(3, 5).to(torch.bfloat16)
    tensors = {"flags": torch.tensor([True, False, True]), "transposed": torch.randn(2, 7).T, "scalar": torch.tensor(2)}
    content = [make_sequence(3)._replace(features=features, vectors=tensors, image_digest="a"), (features, None)]
    sequence, (shared_features, _) = pickle.loads(pickle.dumps(TensorBuffer(content))).copy_to_device("cpu")
    torch.testing.assert_close(sequence[:8], content[0][:8], atol=0, rtol=0)
    assert sequence[8:] == content[0][8:]
    assert shared_features.data_ptr() == sequence.features.data_ptr()
    views = [sequence.input_ids, sequence.features, *sequence.vectors.values()]
    assert len({view.untyped_storage().data_ptr() for view in views}) == 1
    assert all(view.storage_offset() * view.itemsize % 256 == 0 for view in views)
