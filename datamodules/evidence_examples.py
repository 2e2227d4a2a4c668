"""Generated conversations that teach the model to answer from the evidence, and to ignore it where it is irrelevant."""

import itertools
import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from detinfuse.data.examples import Example
from detinfuse.data.images import ImageInfo
from detinfuse.data.instructions import SHORT_ANSWER_INSTRUCTION
from detinfuse.datamodules import question_variants as variants
from detinfuse.datamodules.base_answers import build_choice_turns
from detinfuse.datamodules.question_sampler import QuestionSampler
from detinfuse.models.evidence.templates import fill_template
from detinfuse.models.prompts.prompt_builder import DetectionPromptBuilder

# The fraction of the examples whose answer is the base model's, because the boxes cannot give it.
BASE_ANSWER_FRACTION = 0.15
CHOICE_PROBABILITY = 0.35
SHORT_INSTRUCTION_PROBABILITY = 0.7
SYSTEM_TEXT_PROBABILITY = 0.15
# Consecutive examples that share an evidence line, and those that share an image and a step. Their common tokens are
# computed once.
EXAMPLES_PER_EVIDENCE = 4
EXAMPLES_PER_GROUP = 8
BASE_ANSWER_BATCH_SIZE = 32
MAX_SHORT_TOKENS = 12
MAX_DESCRIPTION_TOKENS = 40
SOURCE = "a question of training.evidence_examples"
_BASE_MODEL_TEMPLATES = variants.OPEN_QUESTIONS + variants.ATTRIBUTE_QUESTIONS + variants.DESCRIPTION_REQUESTS

# Returns the base model's answers to batches of examples, given the maximum number of new tokens.
BaseModel = Callable[[Sequence[Sequence[Example]], int], list[str]]


class EvidenceExamples:
    """`count` conversations, spread evenly over training images. Their text is generated after the detection pass.

    Args:
        train_indices: The indices in `images` that may be used.

    Attributes:
        image_indices: For each conversation, the index of its image in `images`.
        group_ids: For each conversation, its group in a `StepSchedule`. These IDs follow those of the images.
    """

    def __init__(self, images: Sequence[ImageInfo], train_indices: Sequence[int], count: int, seed: int) -> None:
        self.images = images
        self.seed = seed
        indices = sorted(train_indices, key=lambda index: images[index].digest)
        group_images = sorted(itertools.islice(itertools.cycle(indices), math.ceil(count / EXAMPLES_PER_GROUP)))
        self.image_indices = [index for index in group_images for _ in range(EXAMPLES_PER_GROUP)][:count]
        self.group_ids = [len(images) + index // EXAMPLES_PER_GROUP for index in range(len(self.image_indices))]

    def list_images(self) -> list[Example]:
        """Return an example without turns for each image, for the detection pass."""
        return [Example(self.images[index], ()) for index in dict.fromkeys(self.image_indices)]

    def generate_examples(self, prompt_builder: DetectionPromptBuilder, base_model: BaseModel) -> list[Example]:
        """Return the conversations in the order of `image_indices`."""
        examples: list[Example] = []
        # By index in `examples`, the template of each question that still needs the base model's answer.
        pending_templates: dict[int, str] = {}
        for image_index, repeats in itertools.groupby(self.image_indices):
            image = self.images[image_index]
            rng = random.Random(f"{self.seed}-{image.digest}")
            [prompt] = prompt_builder.build_prompts([Example(image, ())])
            sampler = QuestionSampler(prompt.get_scenes(), prompt_builder.get_vocabulary(prompt), rng)
            example_count = len(list(repeats))
            for start in range(0, example_count, EXAMPLES_PER_EVIDENCE):
                count = min(EXAMPLES_PER_EVIDENCE, example_count - start)
                needs_base_model = bool(sampler.present_classes) and rng.random() < BASE_ANSWER_FRACTION
                conversations = [] if needs_base_model else sampler.sample_conversations(count)
                if not conversations:
                    name = rng.choice(sampler.present_classes).name if sampler.present_classes else "main subject"
                    templates = rng.sample(_BASE_MODEL_TEMPLATES, count)
                    pending_templates.update(enumerate(templates, len(examples)))
                    conversations = [(fill_template(template, name),) for template in templates]
                system = rng.choice(variants.SYSTEM_TEXTS) if rng.random() < SYSTEM_TEXT_PROBABILITY else ""
                examples += [Example(image, turns, "", SOURCE, system) for turns in conversations]
        self._add_base_answers(examples, pending_templates, base_model)
        return examples

    def _add_base_answers(self, examples: list[Example], templates: dict[int, str], base_model: BaseModel) -> None:
        def generate_answers(indices: list[int], suffix: str, max_new_tokens: int) -> dict[int, str]:
            questions = [
                Example(examples[index].image, (examples[index].turns[0] + suffix,), "", SOURCE) for index in indices
            ]
            batches = [
                questions[start : start + BASE_ANSWER_BATCH_SIZE]
                for start in range(0, len(questions), BASE_ANSWER_BATCH_SIZE)
            ]
            return dict(zip(indices, base_model(batches, max_new_tokens), strict=True))

        description_indices = [index for index in templates if templates[index] in variants.DESCRIPTION_REQUESTS]
        for index, text in generate_answers(description_indices, "", MAX_DESCRIPTION_TOKENS).items():
            complete_sentences = re.match(r".*[.!?]", text, re.DOTALL)
            answer = complete_sentences[0] if complete_sentences else text
            examples[index] = examples[index]._replace(turns=(examples[index].turns[0], answer))

        short_indices = sorted(templates.keys() - description_indices)
        short_answers = generate_answers(short_indices, f"\n{SHORT_ANSWER_INSTRUCTION}", MAX_SHORT_TOKENS)
        option_pools = defaultdict[str, set[str]](set)
        for index, text in short_answers.items():
            if templates[index] in variants.OPEN_QUESTIONS:
                option_pools[templates[index]].add(text.removesuffix(".").lower())
        all_options = sorted(set().union(*option_pools.values()))
        rng = random.Random(self.seed)
        for index, text in short_answers.items():
            question = examples[index].turns[0]
            answer = text.removesuffix(".")
            if templates[index] in option_pools and rng.random() < CHOICE_PROBABILITY:
                pools = [sorted(option_pools[templates[index]]), all_options]
                turns = build_choice_turns(question, answer.lower(), pools, rng)
            else:
                turns = (
                    f"{question}\n{SHORT_ANSWER_INSTRUCTION}"
                    if rng.random() < SHORT_INSTRUCTION_PROBABILITY
                    else question,
                    answer,
                )
            examples[index] = examples[index]._replace(turns=turns)
