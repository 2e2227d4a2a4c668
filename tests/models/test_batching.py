"""Properties of prefix trees, of the training schedule and of evaluation batches."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scenes import write_table

from detinfuse.benchmarks import BenchmarkSpec
from detinfuse.datamodules.schedule import StepSchedule, partition_by_cost
from detinfuse.inference.datasets import EvalDataset
from detinfuse.models import prefix_tree
from detinfuse.models.attention import SdpaTreeAttention, build_attention_mask
from detinfuse.models.packing import PackedSequence

token_sequences = st.lists(st.lists(st.integers(-1, 2), min_size=1, max_size=6).map(np.array), min_size=1, max_size=8)


def make_packed_sequence(tree):
    subtree_ends = torch.from_numpy(tree.subtree_ends)
    empty = subtree_ends[:0]
    return PackedSequence(
        torch.from_numpy(tree.input_ids), subtree_ends, torch.zeros_like(subtree_ends)[None], empty, empty
    )


@given(token_sequences)
def test_each_token_attends_exactly_to_its_prefix(sequences):
    tree = prefix_tree.build_prefix_tree(sequences)
    mask = build_attention_mask(make_packed_sequence(tree), torch.arange(len(tree.input_ids))).numpy()
    for sequence, path in zip(sequences, tree.paths, strict=True):
        for depth, index in enumerate(path):
            assert tree.input_ids[mask[index]].tolist() == sequence[: depth + 1].tolist()
    prefixes = {tuple(sequence[: depth + 1]) for sequence in sequences for depth in range(len(sequence))}
    assert len(tree.input_ids) == len(prefixes)


def test_bf16_cpu_attention_matches_fp32_sdpa_in_output_and_gradients():
    rng = np.random.default_rng(0)
    tree = prefix_tree.build_prefix_tree([np.r_[np.zeros(100, int), rng.integers(1, 99, 40)] for _ in range(4)])
    sequence = make_packed_sequence(tree)
    length = len(tree.input_ids)
    torch.manual_seed(0)
    bf16_inputs = [torch.randn(1, heads, length, 16, dtype=torch.bfloat16, requires_grad=True) for heads in (6, 2, 2)]
    fp32_inputs = [tensor.detach().float().requires_grad_() for tensor in bf16_inputs]

    output = SdpaTreeAttention([sequence], torch.device("cpu"), torch.bfloat16).compute_attention(
        0, *bf16_inputs, 0.25, None
    )
    output.float().square().sum().backward()
    mask = build_attention_mask(sequence, torch.arange(length))
    expected_output = torch.nn.functional.scaled_dot_product_attention(*fp32_inputs, mask, scale=0.25, enable_gqa=True)
    expected_output.square().sum().backward()

    assert (output.float() - expected_output).norm() < 0.02 * expected_output.norm()
    for bf16_input, fp32_input in zip(bf16_inputs, fp32_inputs, strict=True):
        assert (bf16_input.grad.float() - fp32_input.grad).norm() < 0.02 * fp32_input.grad.norm()


@given(token_sequences, st.integers(1, 12))
def test_partition_contains_each_sequence_once_within_max_tokens(sequences, max_tokens):
    groups = prefix_tree.partition_sequences(sequences, max_tokens)
    assert sorted(index for group in groups for index in group) == list(range(len(sequences)))
    for group in groups:
        members = [sequences[index] for index in group]
        assert len(prefix_tree.build_prefix_tree(members).input_ids) <= max(max_tokens, *map(len, members))


@given(st.lists(st.integers(-1, 4), min_size=1, max_size=40).map(np.array), st.integers(1, 9), st.integers(1, 5))
def test_an_epoch_has_each_conversation_once_in_full_batches(image_indices, batch_size, max_branches):
    schedule = StepSchedule(image_indices, batch_size, max_branches, seed=1)
    steps = [schedule.get_groups(step) for step in range(schedule.steps_per_epoch, 2 * schedule.steps_per_epoch)]
    groups = [group for step in steps for group in step]
    assert sorted(np.concatenate(groups)) == list(range(len(image_indices)))
    assert all(sum(map(len, step)) == batch_size for step in steps[:-1])
    for group in groups:
        assert len(set(image_indices[group])) == 1
        assert len(group) <= (max_branches if image_indices[group[0]] >= 0 else 1)


def test_shuffling_depends_on_epoch_and_seed():
    orders = [
        np.concatenate(StepSchedule(np.arange(50), 50, 1, seed).get_groups(epoch)).tolist()
        for seed, epoch in ((0, 0), (0, 0), (0, 1), (1, 0))
    ]
    assert orders[0] == orders[1]
    assert orders[0] not in orders[2:]


@given(st.lists(st.floats(1, 100), max_size=20), st.integers(1, 8))
def test_partition_by_cost_balances_the_ranks(costs, world_size):
    partitions = partition_by_cost(costs, world_size)
    loads = [sum(costs[index] for index in partition) for partition in partitions]
    assert sorted(index for partition in partitions for index in partition) == list(range(len(costs)))
    assert max(loads) - min(loads) <= max(costs, default=0) + 1e-9


@pytest.fixture
def dataset(tmp_path):
    return EvalDataset(BenchmarkSpec.from_string(f"custom={write_table(tmp_path, 6)}").create_benchmark())


@given(st.integers(1, 2000), st.sets(st.integers(0, 20)))
def test_evaluation_batches_contain_each_unanswered_question_once(dataset, max_tokens, answered_indices):
    batches = list(dataset.iter_batches(16, max_tokens, answered_indices))
    unanswered_indices = sorted(set(range(len(dataset.questions))) - answered_indices)
    assert sorted(index for batch in batches for index in batch) == unanswered_indices
    complete_batches = dataset.iter_batches(16, max_tokens, ())
    assert batches == [[index for index in batch if index not in answered_indices] for batch in complete_batches]
