"""All training examples of one stage of a vision-language model, and their order."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from detinfuse.config.schema import Config
from detinfuse.data.examples import Example
from detinfuse.data.images import ImageInfo
from detinfuse.datamodules.base_answers import generate_base_answers
from detinfuse.datamodules.conversation_dataset import ConversationDataset
from detinfuse.datamodules.evidence_examples import EvidenceExamples
from detinfuse.datamodules.reading import get_stage_config
from detinfuse.datamodules.rehearsal import Rehearsal
from detinfuse.datamodules.schedule import StepSchedule
from detinfuse.models.builder import ModelBuilder
from detinfuse.models.prompts.prompt_builder import DetectionPromptBuilder
from detinfuse.models.vlm import Vlm
from detinfuse.utils.distributed import DistributedContext
from detinfuse.utils.timing import measure_stage


class TrainingSet:
    """The user's conversations, followed by the rehearsal examples and the evidence examples.

    The constructor only counts the generated examples, which is enough to fix the schedule. Their text needs the
    detections and the base model, and is added by `add_generated_examples`.

    Args:
        conversations: Modified in place. It loses the arbiter's validation examples, and gains the generated ones.

    Attributes:
        arbiter_examples: The conversations that are withheld from training to fit the arbiter.
        user_example_count: The number of the user's conversations, which have the first indices in `conversations`.
    """

    def __init__(self, config: Config, stage_name: str, conversations: ConversationDataset) -> None:
        stage = get_stage_config(config, stage_name)
        self.conversations = conversations
        self.arbiter_examples: list[Example] = []
        if config.arbiter:
            self.arbiter_examples = conversations.split_off_validation(
                config.arbiter.held_back, config.arbiter.most_photos, config.seed
            )
        self.user_example_count = len(conversations)
        train_image_indices = conversations.get_train_image_indices()
        rehearsal_count = round(stage.rehearsal * len(conversations))
        self.rehearsal = Rehearsal(conversations.images, rehearsal_count, train_image_indices)
        evidence_count = config.count_evidence_examples() if stage_name == "training" else 0
        self.evidence_examples = EvidenceExamples(
            conversations.images, train_image_indices, evidence_count, config.seed
        )
        generated_group_ids = self.rehearsal.image_indices + self.evidence_examples.group_ids
        self._group_ids = np.append(conversations.image_indices, generated_group_ids).astype(int)
        self.schedule = StepSchedule(self._group_ids, stage.batch_size, stage.max_branches, config.seed)

    def _list_placeholders(self) -> list[Example]:
        """Return examples without turns that stand in for the generated ones when the caches are populated."""
        rehearsal_placeholders = [
            Example(self.rehearsal.images[image_index], (), question)
            for image_index, questions in self.rehearsal.questions.items()
            for question in questions
        ]
        return rehearsal_placeholders + self.evidence_examples.list_images()

    def iter_user_examples(self, step_count: int, max_count: int | None = None) -> Iterator[Example]:
        """Yield the user's conversations in the first `step_count` steps, or at most `max_count` evenly spaced ones."""
        indices = self.schedule.get_used_indices(step_count)
        if max_count:
            indices = indices[:: len(indices) // max_count + 1]
        return (self.conversations[index] for index in indices if index < self.user_example_count)

    def iter_detection_examples(self, step_count: int) -> Iterator[Example]:
        """Yield the examples whose detections the first `step_count` steps and the arbiter need."""
        yield from self.iter_user_examples(step_count)
        yield from self._list_placeholders()
        yield from self.arbiter_examples

    def list_images(self, step_count: int) -> list[ImageInfo]:
        """Return the images whose features the first `step_count` steps and the generated examples need."""
        all_images = self.conversations.images
        group_ids = np.unique(self._group_ids[self.schedule.get_used_indices(step_count)])
        # A group ID is a first image's index, except for conversations without an image and for evidence examples.
        images = [all_images[group_id] for group_id in group_ids if 0 <= group_id < len(all_images)]
        images += (image for example in self.iter_user_examples(step_count) for image in example.extra_images)
        return images + [example.image for example in self._list_placeholders() if example.image]

    def add_generated_examples(
        self, vlm: Vlm, builder: ModelBuilder, prompt_builder: DetectionPromptBuilder, distributed: DistributedContext
    ) -> None:
        """Append the generated examples to `conversations`, unless an earlier call did. `vlm` must be untrained."""
        if len(self.conversations) > self.user_example_count:
            return
        if self.rehearsal.questions:
            examples = self.rehearsal.generate_examples(vlm, builder, distributed)
            self.conversations.extend(examples, self.rehearsal.image_indices)
        if self.evidence_examples.image_indices:
            base_model = partial(generate_base_answers, vlm=vlm, builder=builder, distributed=distributed)
            with measure_stage("generating examples"):
                examples = self.evidence_examples.generate_examples(prompt_builder, base_model)
            self.conversations.extend(examples, self.evidence_examples.image_indices)
