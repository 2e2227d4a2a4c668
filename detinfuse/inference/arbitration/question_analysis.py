"""What is known about a question before any model runs: its form, what it mentions, and the boxes' answer."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from detinfuse.data.instructions import (
    OPTION_LETTER_INSTRUCTION,
    OPTION_LETTER_INSTRUCTION_CHINESE,
    SHORT_ANSWER_INSTRUCTION,
    strip_instructions,
)
from detinfuse.inference.arbitration.image_analysis import compare_image_counts, find_single_image_question
from detinfuse.models.evidence.query import ABSENT_ANSWER, ABSENT_NO_ANSWER, GROUPS, Query
from detinfuse.models.evidence.question_parser import parse_question
from detinfuse.models.evidence.scene import DOUBTFUL_FRACTION, Scene
from detinfuse.models.evidence.vocabulary import Mention
from detinfuse.models.evidence.words import find_quotes, get_template_words, normalize_word, split_words
from detinfuse.models.probabilities import GenerationOutput
from detinfuse.models.prompts.prompt import Prompt
from detinfuse.models.prompts.prompt_builder import DetectionPromptBuilder
from detinfuse.utils.cache import compute_fingerprint

# The group of questions that ask for no short answer. Their answers cannot be graded, so one model gives them.
LONG = "long"
# The group of questions on an object that was not found. No model may overrule that answer.
ABSENT_GROUP = "not found"
# The group and the kind of the templates in a conversation with several images.
IMAGES_GROUP = "several images"
MAX_COMPARED_WORDS = 100
_YES_OR_NO = re.compile(r"(is|are|was|were|do|does|did|has|have|can|could|will|would|should)\b(?!.* or )", re.I)


class ParsedQuestion(NamedTuple):
    """The last question of a conversation.

    Args:
        group: That of its kind in `GROUPS` if it has `boxes`, and otherwise its form: choice, yes or no, open or long.
        boxes, kind: The boxes' answer and the kind of query, if the template and that answer are both certain.
        has_evidence: Whether it mentions a class that the detector knows, or quotes text while OCR is in use.
        stability: The probability that the counts of the mentioned classes are the same at another threshold.
        word_keys: Hashes of its words, without class names, numbers and the words of our templates. They are hashed so
            that an export holds no text of the training data.
        is_absent: Whether it mentions classes, and none of them has a box, not even a doubtful one.
    """

    question: str
    group: str
    boxes: GenerationOutput | None = None
    kind: str = ""
    has_evidence: bool = False
    stability: float = 1.0
    word_keys: frozenset[str] = frozenset()
    is_absent: bool = False


def parse_last_question(prompt: Prompt, prompt_builder: DetectionPromptBuilder) -> ParsedQuestion:
    """Parse the last question of `prompt`, and compute the boxes' answer if that answer is certain."""
    turn = prompt.example.turns[-1]
    single_image = find_single_image_question(prompt)
    question, image_prompt = single_image or (strip_instructions(turn), prompt)
    vocabulary = prompt_builder.get_vocabulary(prompt)
    scenes = image_prompt.get_scenes()
    mentions = prompt_builder.find_mentions(prompt)[-1]
    quotes = find_quotes(question)
    words = set(map(normalize_word, split_words(question)[:MAX_COMPARED_WORDS]))
    words -= {normalize_word(word) for quote in quotes for word in split_words(quote)} | get_template_words()
    words = {word for word in words if not (word.isdecimal() or vocabulary.is_class_word(word))}
    parsed = ParsedQuestion(
        question,
        _classify_form(turn),
        has_evidence=bool(mentions or (quotes and "texts" in scenes)),
        stability=scenes["objects"].estimate_stability(mentions) if mentions else 1.0,
        word_keys=frozenset(compute_fingerprint(word)[:8] for word in words),
        is_absent=bool(mentions) and _are_all_absent(mentions, scenes["objects"], prompt_builder.config.maybe_above),
    )
    if prompt.image_prompts and not single_image:
        boxes = compare_image_counts(prompt, vocabulary)
        return (
            parsed._replace(group=IMAGES_GROUP, boxes=boxes, kind=IMAGES_GROUP, has_evidence=True) if boxes else parsed
        )
    query = parse_question(question, vocabulary)
    if not (query and query.detector in scenes):
        return parsed
    scene = scenes[query.detector]
    result = query.compute_result(scene)
    is_absent = result.text in (ABSENT_ANSWER, ABSENT_NO_ANSWER)
    if not result.is_certain or (is_absent and _is_named_as_maybe(query, scene, prompt_builder.config.maybe_above)):
        return parsed
    # A vote that was fitted on single images does not apply to several.
    group, kind = (IMAGES_GROUP, IMAGES_GROUP) if single_image else (GROUPS[query.kind], query.kind)
    return parsed._replace(
        group=ABSENT_GROUP if is_absent else group,
        boxes=GenerationOutput(result.text, query.estimate_probabilities(scene)),
        kind=kind,
        has_evidence=True,
    )


def _are_all_absent(mentions: Sequence[Mention], scene: Scene, maybe_above: float | None) -> bool:
    min_score = min(DOUBTFUL_FRACTION * scene.threshold, 1.0 if maybe_above is None else maybe_above)
    return not Scene(scene.detections, min_score).count_union(mentions)


def _is_named_as_maybe(query: Query, scene: Scene, maybe_above: float | None) -> bool:
    """Return whether each class of `query` has a box that the detection text reports, if only as a "maybe"."""
    if maybe_above is None:
        return False
    return all(Scene(scene.detections, maybe_above).count_union([mention]) for mention in query.mentions)


def _classify_form(turn: str) -> str:
    if turn.endswith((OPTION_LETTER_INSTRUCTION, OPTION_LETTER_INSTRUCTION_CHINESE)):
        return "choice"
    if not turn.endswith(SHORT_ANSWER_INSTRUCTION):
        return LONG
    return "yes or no" if _YES_OR_NO.match(turn) else "open"
