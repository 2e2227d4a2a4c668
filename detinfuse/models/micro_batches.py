"""The inputs of one forward pass. In training, the loader workers build them, so the model only copies them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from detinfuse.backends.tensor_buffer import TensorBuffer
from detinfuse.models.bin_packing import pack_by_subset_sum
from detinfuse.models.packing import PackedSequence
from detinfuse.models.prompts.guarded_tokenizer import IMAGE_SLOT, VECTOR_SLOT
from detinfuse.models.prompts.prompt import Prompt
from detinfuse.models.tree_mask import TreeMask, build_tree_mask, round_up_to_blocks

# A micro-batch that fills less of the fixed length runs eagerly, since its padding would cancel the compiler's gain.
MIN_FILLED_FRACTION = 0.75


class TokenInputs(NamedTuple):
    """The tokens of concatenated sequences. `PackedSequence` describes the first four attributes.

    Attributes:
        image_indices, vector_indices: The tokens whose embeddings are image features, or detection vectors.
    """

    input_ids: Tensor
    position_ids: Tensor
    logit_indices: Tensor
    labels: Tensor
    image_indices: Tensor
    vector_indices: Tensor

    def pad_tokens(self, length: int) -> Self:
        padding = (0, length - len(self.input_ids))
        return self._replace(input_ids=pad(self.input_ids, padding), position_ids=pad(self.position_ids, padding))


def concatenate_tokens(sequences: Sequence[PackedSequence]) -> TokenInputs:
    logit_indices = []
    offset = 0
    for sequence in sequences:
        logit_indices.append(sequence.logit_indices + offset)
        offset += len(sequence.input_ids)
    input_ids = torch.cat([sequence.input_ids for sequence in sequences])
    return TokenInputs(
        input_ids=input_ids,
        position_ids=torch.cat([sequence.position_ids for sequence in sequences], 1),
        logit_indices=torch.cat(logit_indices),
        labels=torch.cat([sequence.labels for sequence in sequences]),
        image_indices=(input_ids == IMAGE_SLOT).nonzero()[:, 0],
        vector_indices=(input_ids == VECTOR_SLOT).nonzero()[:, 0],
    )


class ModelInputs(NamedTuple):
    """The content of a micro-batch. `mask` is None unless the micro-batch has the fixed length."""

    sequences: Sequence[PackedSequence]
    tokens: TokenInputs
    mask: TreeMask | None


class MicroBatch(NamedTuple):
    """The inputs of one forward pass in training.

    Attributes:
        token_count: The number of input tokens, without padding.
        padded_length: The fixed length at which compiled blocks can run this micro-batch, or 0 if it runs eagerly.
    """

    inputs: TensorBuffer[ModelInputs]
    token_count: int
    label_count: int
    padded_length: int


class StepBatch(NamedTuple):
    """One rank's part of the optimizer step `step`, packed with a limit of `max_tokens` for each micro-batch."""

    step: int
    max_tokens: int
    prompts: list[Prompt]
    micro_batches: list[MicroBatch]

    def pin_memory(self) -> Self:
        """Pin each micro-batch's buffer. The `DataLoader` calls this in a background thread."""
        for micro_batch in self.micro_batches:
            micro_batch.inputs.pin_memory()
        return self


def build_micro_batch(
    sequences: Sequence[PackedSequence], padded_length: int = 0, window: int | None = None
) -> MicroBatch:
    tokens = concatenate_tokens(sequences)
    mask = build_tree_mask(sequences, window, padded_length) if padded_length else None
    inputs = TensorBuffer(ModelInputs(sequences, tokens, mask))
    return MicroBatch(inputs, len(tokens.input_ids), len(tokens.labels), padded_length)


def build_fixed_length_micro_batches(
    sequences: Sequence[PackedSequence], max_tokens: int, window: int | None
) -> list[MicroBatch]:
    """Pack `sequences` into micro-batches that are padded to one length.

    Those over `max_tokens` are not padded. Nor are those under `MIN_FILLED_FRACTION`, except for a step's first.

    Args:
        window: The result of `get_sliding_window`.
    """
    lengths = [len(sequence.input_ids) for sequence in sequences]
    fixed_length = round_up_to_blocks(max_tokens)
    min_tokens = 0.0
    micro_batches = []
    for indices in pack_by_subset_sum(lengths, max_tokens):
        padded_length = 0
        if min_tokens <= sum(lengths[index] for index in indices) <= fixed_length:
            padded_length = fixed_length
            min_tokens = MIN_FILLED_FRACTION * fixed_length
        micro_batches.append(build_micro_batch([sequences[index] for index in indices], padded_length, window))
    return micro_batches
