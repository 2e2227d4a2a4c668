"""The collate functions of `VlmDataModule`. They attach the detection text, tokenize, and pack prefix trees."""

from dataclasses import dataclass

import torch

from detinfuse.data.examples import Example
from detinfuse.datamodules.conversation_dataset import ConversationDataset
from detinfuse.datamodules.schedule import StepSchedule, partition_by_cost
from detinfuse.inference.datasets import CHARACTERS_PER_TOKEN, ESTIMATED_DETECTION_TOKENS
from detinfuse.models.micro_batches import StepBatch, build_fixed_length_micro_batches, build_micro_batch
from detinfuse.models.packing import GenerationBatch, Packer
from detinfuse.models.prompts.prompt_builder import DetectionPromptBuilder
from detinfuse.models.tree_mask import get_sliding_window


class MicroBatchLimit:
    """The maximum number of tokens in a micro-batch. With `is_shared`, running loader workers see each change."""

    def __init__(self, max_tokens: int, is_shared: bool) -> None:
        self._value = torch.tensor(max_tokens)
        if is_shared:
            self._value.share_memory_()

    @property
    def max_tokens(self) -> int:
        return int(self._value)

    @max_tokens.setter
    def max_tokens(self, max_tokens: int) -> None:
        self._value.fill_(max_tokens)


@dataclass
class ConversationCollator:
    """Builds one rank's micro-batches for an optimizer step.

    Args:
        has_fixed_length: Pad the micro-batches to one length, for compiled blocks.
    """

    conversations: ConversationDataset
    schedule: StepSchedule
    prompt_builder: DetectionPromptBuilder
    packer: Packer
    limit: MicroBatchLimit
    has_fixed_length: bool
    rank: int
    world_size: int

    def __call__(self, step: int) -> StepBatch:
        groups = self.schedule.get_groups(step)
        estimated_tokens = []
        for group in groups:
            prefixes = {self.conversations[index].images for index in group}
            images = [image for prefix_images in prefixes for image in prefix_images]
            prefix_tokens = self.packer.count_image_tokens(*images) + len(images) * ESTIMATED_DETECTION_TOKENS
            estimated_tokens.append(self.conversations.lengths[group].sum() / CHARACTERS_PER_TOKEN + prefix_tokens)
        noise_seed = [self.schedule.seed, step]
        prompt_groups = []
        for group_index in partition_by_cost(estimated_tokens, self.world_size)[self.rank]:
            examples = (self.conversations[index] for index in groups[group_index])
            prompt_groups.append(self.prompt_builder.build_prompts(examples, noise_seed))
        max_tokens = self.limit.max_tokens
        prompts, bins = self.packer.build_training_batch(prompt_groups, max_tokens)
        if self.has_fixed_length:
            sequences = [sequence for bin_sequences in bins for sequence in bin_sequences]
            window = get_sliding_window(self.packer.family)
            micro_batches = build_fixed_length_micro_batches(sequences, max_tokens, window)
        else:
            micro_batches = [build_micro_batch(sequences) for sequences in bins]
        return StepBatch(step, max_tokens, prompts, micro_batches)


@dataclass
class QuestionCollator:
    """Builds a batch of benchmark questions from a dataset's index and its question indices.

    Args:
        examples: The examples of each dataset.
        max_new_tokens: The maximum answer length of each dataset.
        packer: None if there is no local model, and so no tokenizer.
        packs_sequences: False if an arbiter has yet to select the model for each prompt.
    """

    examples: list[list[Example]]
    max_new_tokens: list[int]
    prompt_builder: DetectionPromptBuilder
    packer: Packer | None
    packs_sequences: bool

    def __call__(self, item: tuple[int, list[int]]) -> GenerationBatch:
        dataset_index, question_indices = item
        max_new_tokens = self.max_new_tokens[dataset_index]
        prompts = self.prompt_builder.build_prompts(self.examples[dataset_index][index] for index in question_indices)
        if not self.packer:
            batch = GenerationBatch(prompts, max_new_tokens)
        elif self.packs_sequences:
            batch = self.packer.build_generation_batch(prompts, max_new_tokens)
        else:
            # Encoding truncates the detection text and counts its tokens, which the prediction records include.
            batch = GenerationBatch([self.packer.encode_prompt(prompt).prompt for prompt in prompts], max_new_tokens)
        return batch._replace(dataset_index=dataset_index, question_indices=question_indices)
