"""Rehearsal against catastrophic forgetting: general questions, with the base model's answers as targets.

Without it, a small model that is fine-tuned on a few templates learns to answer "1" or "Left" to any question, and "D"
to any multiple-choice question.
"""

import itertools
import random
from collections import defaultdict
from collections.abc import Sequence

from detinfuse.data.examples import Example
from detinfuse.data.images import ImageInfo
from detinfuse.data.instructions import SHORT_ANSWER_INSTRUCTION
from detinfuse.datamodules.base_answers import build_choice_turns, generate_base_answers
from detinfuse.models.builder import ModelBuilder
from detinfuse.models.vlm import Vlm
from detinfuse.utils.distributed import DistributedContext
from detinfuse.utils.timing import measure_stage

MAX_NEW_TOKENS = 12
REHEARSAL_LOCATION = "a question of training.rehearsal"


class Rehearsal:
    """Samples `question_count` general questions, distributed evenly over the images.

    The sample depends on the images' content and not on the run's seed, so runs share the cached answers.

    Args:
        train_indices: The indices in `images` that may get questions. None allows all.

    Attributes:
        questions: The questions for each selected index in `images`.
        image_indices: For each question, the index of its image in `images`.
    """

    def __init__(
        self, images: Sequence[ImageInfo], question_count: int, train_indices: Sequence[int] | None = None
    ) -> None:
        self.images = images
        self.questions: dict[int, list[str]] = {}
        indices = range(len(images)) if train_indices is None else train_indices
        selected_indices = sorted(indices, key=lambda index: images[index].digest)[:question_count]
        for offset, index in enumerate(selected_indices):
            # The questions are assigned to the images round-robin.
            count = min(len(range(offset, question_count, len(indices))), len(GENERAL_QUESTIONS))
            self.questions[index] = random.Random(images[index].digest).sample(GENERAL_QUESTIONS, count)
        self.image_indices = [index for index, questions in self.questions.items() for _ in questions]

    def generate_examples(
        self, base_model: Vlm, builder: ModelBuilder, distributed: DistributedContext
    ) -> list[Example]:
        """Return the answered questions in the order of `image_indices`. Every second one is multiple choice."""
        # One image per batch, so that an answer does not depend on the other images.
        batches = [
            [
                Example(self.images[index], (f"{question}\n{SHORT_ANSWER_INSTRUCTION}",), question, REHEARSAL_LOCATION)
                for question in questions
            ]
            for index, questions in self.questions.items()
        ]
        with measure_stage("rehearsal"):
            texts = generate_base_answers(batches, MAX_NEW_TOKENS, base_model, builder, distributed)
        answers = [text.removesuffix(".") for text in texts]
        unanswered_examples = list(itertools.chain(*batches))
        # Distractors are preferably the answers to the same question on other images.
        answer_sets = defaultdict(set)
        for example, answer in zip(unanswered_examples, answers, strict=True):
            answer_sets[example.question_text].add(answer.lower())
        answers_by_question = {question: sorted(answer_set) for question, answer_set in answer_sets.items()}
        all_answers = sorted({answer.lower() for answer in answers})
        rng = random.Random(0)
        examples = []
        for index, (example, answer) in enumerate(zip(unanswered_examples, answers, strict=True)):
            if index % 2:
                distractor_pools = [answers_by_question[example.question_text], all_answers]
                turns = build_choice_turns(example.question_text, answer.lower(), distractor_pools, rng)
            else:
                turns = example.turns[0], answer
            examples.append(example._replace(turns=turns))
        return examples


# Model-written questions that apply to any image. None asks what boxes can answer: existence, counts or positions.
GENERAL_QUESTIONS = (
    "What is the main subject of this picture?",
    "Where was this photo taken?",
    "What kind of place is this?",
    "What is the weather like?",
    "What season does it seem to be?",
    "What time of day is it?",
    "What colour stands out the most?",
    "What is the largest thing here made of?",
    "What is the ground or floor made of?",
    "What can be seen in the background?",
    "What is closest to the camera?",
    "What activity is going on here?",
    "What is likely to happen next?",
    "Why would someone come here?",
    "Who would usually be found in a place like this?",
    "Which country might this be in?",
    "What is the main object used for?",
    "Where would you buy the main object?",
    "Where is something like this usually kept?",
    "What gives the light in this scene?",
    "What sound would you hear here?",
    "What might it smell of here?",
    "What mood does the scene have?",
    "What job is linked with this scene?",
    "What should you wear in this place?",
    "What tool would be useful here?",
    "What could be dangerous here?",
    "What shape is the main object?",
    "What does the main object feel like to touch?",
    "What category of thing is shown?",
    "In what decade was this probably taken?",
    "What occasion could this be?",
    "How would people get to this place?",
    "How is the main object moved?",
    "What does the main subject need in order to work or live?",
    "What hobby goes with this picture?",
    "Which part of the main subject is easiest to see?",
    "What is the main subject doing?",
    "What is the main subject resting on?",
    "What is next to the main subject?",
    "What type of building would be nearby?",
    "Which animal might live around here?",
    "What food goes with this scene?",
    "Which company might make something shown here?",
    "What pattern can be seen?",
    "What style is this photograph in?",
    "What word best describes the condition of things here?",
    "What is the name for this sort of thing?",
)
