"""Random conversations on one image, with answers computed from its detections."""

import random
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from detinfuse.data.instructions import SHORT_ANSWER_INSTRUCTION
from detinfuse.datamodules import question_variants as variants
from detinfuse.datamodules.distractors import (
    LOCATION_PREPOSITIONS,
    Distractor,
    sample_class_distractor,
    sample_number_distractor,
)
from detinfuse.datamodules.statements import STATEMENTS
from detinfuse.models.evidence.citations import add_citation
from detinfuse.models.evidence.compared_numbers import find_compared_number
from detinfuse.models.evidence.geometry import get_centers
from detinfuse.models.evidence.paraphrases import PARAPHRASES
from detinfuse.models.evidence.query import GROUPS, Query
from detinfuse.models.evidence.scene import Scene
from detinfuse.models.evidence.templates import (
    QUESTION_TEMPLATES,
    fill_template,
    get_test_templates,
    get_train_templates,
)
from detinfuse.models.evidence.text_matching import list_words
from detinfuse.models.evidence.vocabulary import ClassVocabulary, Mention


class QuestionFamily(NamedTuple):
    """Kinds of question that can be asked on the same evidence.

    Args:
        weight: The family's relative frequency.
        is_contrastive: Whether its questions alternate between Yes and No. Questions that differ only in the fact
            that they select cancel each other's noise, so the model learns the selection from far fewer examples.
        mentions_other_class: Whether its questions also mention a class that they do not ask about.
    """

    kinds: str
    weight: int
    is_contrastive: bool = True
    mentions_other_class: bool = False


_OBJECT_FAMILIES = (
    QuestionFamily("count count count count existence existence position position", 20, False),
    QuestionFamily("count count count existence existence existence position", 12, False, mentions_other_class=True),
    QuestionFamily("existence absence", 10),
    QuestionFamily("count_left count_right count_top count_bottom position height nearest", 4, False),
    QuestionFamily("total total both either which_more which_more which_fewer", 6, False),
    QuestionFamily(
        "relative_position relative_height which_left which_right which_higher which_lower which_larger", 3, False
    ),
    QuestionFamily("exactly more_than more_than fewer_than fewer_than at_least at_most", 17),
    QuestionFamily("more more fewer fewer as_many", 13),
    QuestionFamily("left_of right_of above below any_left_of any_right_of any_above any_below larger smaller", 14),
    QuestionFamily("on_left on_right on_left on_right on_top on_bottom is_left is_right is_top is_bottom", 9),
)
# Asked on all classes together.
_TOTAL_FAMILY = QuestionFamily("count count count list", 4, False)
_TEXT_FAMILIES = (QuestionFamily("text_existence text_existence text_reading text_ending", 12, False),)
MAX_ATTEMPTS = 10
ATTEMPTS_PER_FAMILY = 6
ABSENT_CLASS_PROBABILITY = 0.35
ABSENT_DISTRACTOR_PROBABILITY = 0.5
# A contrastive family is also asked this often where all its answers are equal, as they are for an absent class.
UNCONTRASTED_PROBABILITY = 0.06
GROUP_PROBABILITY = 0.15
LOCATION_PROBABILITY = 0.5
NUMBER_DISTRACTOR_PROBABILITY = 0.12
SCENE_PHRASE_PROBABILITY = 0.4
STATEMENT_PROBABILITY = 0.55
SUM_PROBABILITY = 0.2
FOLLOW_UP_PROBABILITY = 0.65
PRONOUN_PROBABILITY = 0.45
SHORT_INSTRUCTION_PROBABILITY = 0.55

_NUMBER_SLOT = re.compile(r"\bN\b")
_TRAIN_TEMPLATES = {
    kind: [
        template
        for template in (get_train_templates(kind) if kind in QUESTION_TEMPLATES else []) + PARAPHRASES.get(kind, [])
        if kind not in QUESTION_TEMPLATES or template not in get_test_templates(kind)
    ]
    for kind in GROUPS
}


class QuestionSampler:
    """Samples questions on `scenes`, which has the keys "objects" and "texts" for the detectors that are in use."""

    def __init__(self, scenes: Mapping[str, Scene], vocabulary: ClassVocabulary, rng: random.Random) -> None:
        self.scenes = scenes
        self.vocabulary = vocabulary
        self.rng = rng
        classes = vocabulary.classes if "objects" in scenes else []
        self.present_classes = [mention for mention in classes if scenes["objects"].count_union([mention])]
        self._absent_classes = [mention for mention in classes if mention not in self.present_classes]
        self._words = [word for word in list_words(scenes["texts"]) if len(word) > 3] if "texts" in scenes else []
        self._families = [*_OBJECT_FAMILIES, _TOTAL_FAMILY] if classes else []
        if self._words:
            self._families += _TEXT_FAMILIES

    def sample_conversations(self, count: int) -> list[tuple[str, ...]]:
        """Return `count` conversations on the same evidence, or none if the detections support no question."""
        if not self._families:
            return []
        for attempt in range(MAX_ATTEMPTS * ATTEMPTS_PER_FAMILY):
            if attempt % ATTEMPTS_PER_FAMILY == 0:
                [family] = self.rng.choices(self._families, [family.weight for family in self._families])
            queries = self._sample_queries(family, count)
            style_seeds = [self.rng.random() for _ in queries]
            if family.is_contrastive:
                # A Yes and the No after it share their style, so that only the fact that they ask for differs.
                style_seeds = [style_seeds[index - index % 2] for index in range(len(queries))]
            # The questions share the distractor, and therefore the evidence.
            distractor = self._sample_distractor(family, queries)
            conversations = (
                self._write_conversation(query, style_seed, distractor)
                for query, style_seed in zip(queries, style_seeds, strict=True)
            )
            valid_conversations = list(filter(None, conversations))
            if len(valid_conversations) == count:
                return valid_conversations
        return []

    def _sample_queries(self, family: QuestionFamily, count: int) -> list[Query]:
        """Return `count` queries with certain answers, or none if the sampled subject does not suit `family`."""
        subject = self._sample_subject(family)
        if not subject:
            return []
        queries_by_answer = defaultdict(list)
        for query in (subject._replace(kind=kind) for kind in family.kinds.split()):
            if not query.mentions:
                query = query._replace(quote=self._sample_quote(query.kind))
            result = query.compute_result(self.scenes[query.detector])
            if result.is_certain:
                queries_by_answer[family.is_contrastive and result.text == "Yes"].append(query)
        pools = list(queries_by_answer.values())
        lacks_contrast = family.is_contrastive and len(pools) < 2
        if not pools or (lacks_contrast and self.rng.random() > UNCONTRASTED_PROBABILITY):
            return []
        return [self.rng.choice(pools[index % len(pools)]) for index in range(count)]

    def _sample_subject(self, family: QuestionFamily) -> Query | None:
        """Return a query with the classes and the number that the questions of `family` share."""
        kind = family.kinds.split()[0]
        if family in _TEXT_FAMILIES:
            return Query(kind)
        if family is _TOTAL_FAMILY:
            return Query(kind, (self.vocabulary.all_classes,))
        first = self._sample_mention(
            ABSENT_CLASS_PROBABILITY if kind in ("count", "existence") else ABSENT_CLASS_PROBABILITY / 3
        )
        if "Y" in _TRAIN_TEMPLATES[kind][0]:
            second = self._sample_mention(ABSENT_CLASS_PROBABILITY / 3)
            return None if first.labels & second.labels else Query(kind, (first, second))
        count = self.scenes["objects"].count_union([first])
        return Query(kind, (first,), max(count + self.rng.choice([-3, -2, -1, -1, 0, 0, 0, 1, 1, 2, 4]), 1))

    def _sample_distractor(self, family: QuestionFamily, queries: list[Query]) -> Distractor:
        if family.mentions_other_class and queries:
            [subject] = queries[0].mentions
            other = self._sample_mention(ABSENT_DISTRACTOR_PROBABILITY)
            locations = [mention for mention in self.present_classes if self._is_location_of(mention, subject)]
            if locations and self.rng.random() < LOCATION_PROBABILITY:
                return Distractor(location=self.rng.choice(locations))
            if not other.labels & subject.labels:
                return sample_class_distractor(other.name, self.rng)
        has_number = self.rng.random() < NUMBER_DISTRACTOR_PROBABILITY
        return sample_number_distractor(self.rng) if has_number else Distractor()

    def _is_location_of(self, location: Mention, subject: Mention) -> bool:
        """Return whether `location` is another class, and every box of `subject` has its center in one of its boxes."""
        locations, subjects = map(self.scenes["objects"].get_boxes, (location, subject))
        centers = get_centers(subjects)[:, None]
        is_within_range = (locations[:, :2] <= centers) & (centers <= locations[:, 2:])
        are_all_inside = all(ranges.all(1).any() for ranges in is_within_range)
        return are_all_inside and not location.labels & subject.labels

    def _write_conversation(self, query: Query, style_seed: float, distractor: Distractor) -> tuple[str, ...] | None:
        style_rng = random.Random(style_seed)
        questions = (self._write_question(query, distractor.location, style_rng) for _ in range(MAX_ATTEMPTS))
        question = next(filter(None, questions), None)
        if not question:
            return None
        question = distractor.apply_to(question)
        mentions = self.vocabulary.find_mentions(question)
        if not self._has_compared_number(question, query, mentions):
            return None
        suffix = f"\n{SHORT_ANSWER_INSTRUCTION}" if self.rng.random() < SHORT_INSTRUCTION_PROBABILITY else ""
        answer = query.compute_result(self.scenes[query.detector]).text
        turns = (question + suffix, add_citation(query, answer, mentions))
        allows_follow_up = query.kind in ("count", "existence") and len(mentions) == 1
        if (
            allows_follow_up
            and self.rng.random() < FOLLOW_UP_PROBABILITY
            and (follow_up := self._sample_follow_up(query))
        ):
            return *turns, follow_up[0] + suffix, follow_up[1]
        return turns

    def _has_compared_number(self, question: str, query: Query, mentions: list[Mention]) -> bool:
        """Return whether the evidence compares with the number of `query`, if its kind has one."""
        if not (query.mentions and _NUMBER_SLOT.search(_TRAIN_TEMPLATES[query.kind][0])):
            return True
        return find_compared_number(question, mentions, self.vocabulary) == (query.number, query.mentions[0])

    def _sample_mention(self, absent_probability: float) -> Mention:
        if not self.present_classes or self.rng.random() < absent_probability:
            mention = self.rng.choice(self._absent_classes or self.present_classes)
        else:
            # Most classes have one instance, from which alone the model would learn to count only to 1.
            weights = [self.scenes["objects"].count_union([mention]) ** 0.5 for mention in self.present_classes]
            [mention] = self.rng.choices(self.present_classes, weights)
        groups = [group for group in self.vocabulary.groups if mention.labels <= group.labels]
        return self.rng.choice(groups) if groups and self.rng.random() < GROUP_PROBABILITY else mention

    def _sample_quote(self, kind: str) -> str:
        word = self.rng.choice(self._words)
        length = self.rng.randint(2, len(word) - 2)
        if kind == "text_existence":
            unrelated_word = self.rng.choice(self.rng.choice(variants.SYSTEM_TEXTS).replace(".", "").split())
            quote = self.rng.choice([word, word, word[-length:], word[:length], word[::-1], unrelated_word])
        else:
            quote = word[:length] if kind == "text_reading" else word[-length:]
        return self.rng.choice([quote, quote.lower(), quote.upper()])

    def _write_question(self, query: Query, location: Mention | None, rng: random.Random) -> str | None:
        """Return a random template of `query`, or None if its evidence would be about other classes than `query`'s."""
        is_total = query.kind == "count" and query.mentions[0] is self.vocabulary.all_classes
        scene_phrase = rng.choice(variants.SCENE_PHRASES) if rng.random() < SCENE_PHRASE_PROBABILITY else ""
        if location:
            scene_phrase = f"{rng.choice(LOCATION_PREPOSITIONS)} the Y"
        if rng.random() < STATEMENT_PROBABILITY and query.kind in STATEMENTS:
            statement = f"{rng.choice(STATEMENTS[query.kind])} {scene_phrase}".strip()
            template = re.sub(r"\bS\b", statement, rng.choice(variants.QUESTION_FRAMES))
        else:
            template = rng.choice(variants.TOTAL_COUNT_TEMPLATES if is_total else _TRAIN_TEMPLATES[query.kind])
            if scene_phrase:
                template = variants.add_scene_phrase(template, scene_phrase)
        expected_mentions = [*query.mentions, location] if location else query.mentions
        names = [mention.name for mention in expected_mentions] + ["", ""]
        question = variants.apply_random_style(
            fill_template(template, names[0], names[1], query.number, query.quote), rng
        )
        if not query.mentions:
            return question
        mentioned = {mention.labels for mention in self.vocabulary.find_mentions(question)}
        return question if mentioned == {mention.labels for mention in expected_mentions} else None

    def _sample_follow_up(self, previous: Query) -> tuple[str, str] | None:
        """Return a question that depends on the turn `previous`, with its answer."""
        if self.rng.random() < PRONOUN_PROBABILITY:
            kinds = variants.PRONOUN_FOLLOW_UPS.keys() - {previous.kind}
            follow_ups = [(kind, text) for kind in sorted(kinds) for text in variants.PRONOUN_FOLLOW_UPS[kind]]
            kind, question = self.rng.choice(follow_ups)
            query = previous._replace(kind=kind)
        else:
            mention = self._sample_mention(ABSENT_CLASS_PROBABILITY)
            query = previous._replace(mentions=(mention,))
            modifier, _, noun = mention.name.rpartition(" ")
            if previous.kind == "count" and self.rng.random() < SUM_PROBABILITY:
                query = Query("total", (mention, *previous.mentions))
                question = fill_template(self.rng.choice(variants.SUM_FOLLOW_UPS), mention.name)
            elif modifier and previous.mentions[0].name.endswith(f" {noun}"):
                question = self.rng.choice(variants.MODIFIER_FOLLOW_UPS).replace("M", modifier)
            else:
                question = fill_template(self.rng.choice(variants.FOLLOW_UPS), mention.name)
        question = variants.apply_random_style(question, self.rng)
        result = query.compute_result(self.scenes["objects"])
        mentions = self.vocabulary.find_mentions(question, previous.mentions)
        is_consistent = [mention.labels for mention in mentions] == [query.mentions[0].labels]
        return (question, add_citation(query, result.text, mentions)) if is_consistent and result.is_certain else None
