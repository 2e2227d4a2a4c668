"""`Query`: a parsed question whose answer is computed from a `Scene`."""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from detinfuse.models.evidence.geometry import compute_offsets, find_side_by_side, get_centers
from detinfuse.models.evidence.scene import Scene, format_count
from detinfuse.models.evidence.text_matching import MIN_SIMILARITY, find_closest_text, find_words_with_affix
from detinfuse.models.evidence.vocabulary import Mention

ABSENT_ANSWER = "None was found"
ABSENT_NO_ANSWER = "No, none was found"

# Each half of the image: the axis, and whether coordinates there are below 0.5.
HALVES = {"left": (0, True), "right": (0, False), "top": (1, True), "bottom": (1, False)}
# Each relation: the dimension of `compute_offsets`, and the sign of the offsets for which it holds.
RELATIONS = {
    "left_of": ("horizontal", 1),
    "right_of": ("horizontal", -1),
    "above": ("vertical", 1),
    "below": ("vertical", -1),
    "larger": ("size", 1),
    "smaller": ("size", -1),
}
# Kinds that ask which of two classes stands in a relation to the other.
_CLASS_CHOICES = {
    "which_left": "left_of",
    "which_right": "right_of",
    "which_higher": "above",
    "which_lower": "below",
    "which_larger": "larger",
    "which_smaller": "smaller",
}
# Kinds that ask for a direction: the half or relation to test, and the answers if it holds and if it does not.
_DIRECTION_CHOICES = {
    "position": ("left", "Left", "Right"),
    "height": ("top", "Top", "Bottom"),
    "relative_position": ("left_of", "Left", "Right"),
    "relative_height": ("above", "Above", "Below"),
}
# Yes/no kinds, as tests of the first class's count against the second's count or the question's number.
_COUNT_TESTS: dict[str, Callable[[int, int], bool]] = {
    "existence": lambda count, _: count > 0,
    "absence": lambda count, _: count == 0,
    "both": lambda count, other: count > 0 and other > 0,
    "either": lambda count, other: count > 0 or other > 0,
    "exactly": operator.eq,
    "more_than": operator.gt,
    "fewer_than": operator.lt,
    "at_least": operator.ge,
    "at_most": operator.le,
    "more": operator.gt,
    "fewer": operator.lt,
    "as_many": operator.eq,
}

_KINDS_BY_GROUP = {
    "existence": ["existence", "absence", "both", "either", *(f"on_{half}" for half in HALVES)],
    "count": ["count", "total", *(f"count_{half}" for half in HALVES)],
    "comparison": "exactly more_than fewer_than at_least at_most more fewer as_many which_more which_fewer".split(),
    "place": [
        *(f"is_{half}" for half in HALVES),
        *(f"any_{relation}" for relation in ("left_of", "right_of", "above", "below")),
        *RELATIONS,
        *_CLASS_CHOICES,
        *_DIRECTION_CHOICES,
        "nearest",
    ],
    "list": ["list"],
    "text existence": ["text_existence"],
    "word": ["text_reading", "text_ending"],
}
# The group of each kind. The arbiter learns one rule for each group, and stores it under the group's name.
GROUPS = {kind: group for group, kinds in _KINDS_BY_GROUP.items() for kind in kinds}


class QueryResult(NamedTuple):
    """An answer. It is not certain if the boxes allow another, as when "the dog" is one of two on different sides."""

    text: str
    is_certain: bool = True


def _format_yes_no(is_true: bool) -> str:
    return "Yes" if is_true else "No"


def find_in_half(boxes: np.ndarray, half: str) -> np.ndarray:
    """Return a mask of the boxes whose center is in `half`."""
    axis, is_low = HALVES[half]
    return (get_centers(boxes)[:, axis] < 0.5) == is_low


def evaluate_relation(subjects: np.ndarray, references: np.ndarray, relation: str) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks of shape (subjects, references): where `relation` holds, and where that result is clear."""
    dimension, sign = RELATIONS[relation]
    offsets = sign * compute_offsets(subjects, references, dimension)
    holds = offsets > 0
    is_clear = np.abs(offsets) >= 1
    if dimension == "vertical":
        side_by_side = find_side_by_side(subjects, references)
        return holds & ~side_by_side, is_clear | side_by_side
    return holds, is_clear


class Query(NamedTuple):
    """A kind of question with the values of its template's slots.

    Args:
        kind: A key of `GROUPS`, such as "count" or "left_of".
        mentions: The classes in the slots X and Y. Empty for a question on OCR text.
        number: The value of the slot N.
        quote: The value of the slot W.
    """

    kind: str
    mentions: tuple[Mention, ...] = ()
    number: int = 0
    quote: str = ""

    @property
    def detector(self) -> str:
        """The key of the detector whose output answers this query."""
        return "objects" if self.mentions else "texts"

    def compute_result(self, scene: Scene) -> QueryResult:
        """Return the answer that the boxes of `scene` give."""
        if not self.mentions:
            return self._evaluate_text(scene)
        if self.kind == "list":
            counts = scene.count_by_class(self.mentions[0]).most_common()
            return QueryResult(", ".join(format_count(name, count) for name, count in counts) or ABSENT_ANSWER)
        if self.kind.startswith("any_"):
            return self._evaluate_any_pair(scene)
        if self.kind == "nearest":
            nearest = scene.find_nearest_class(self.mentions[0])
            return QueryResult(nearest or ABSENT_ANSWER, bool(nearest) or not scene.count_union(self.mentions))
        if GROUPS[self.kind] == "place":
            return self._evaluate_definite_objects(scene)
        return self._evaluate_counts(scene)

    def estimate_probabilities(self, scene: Scene) -> dict[str, float]:
        """Return each answer's probability: over shifted thresholds for objects, and by similarity for text."""
        if self.kind == "text_existence":
            match = find_closest_text(scene, self.quote)
            probability = (match.similarity - MIN_SIMILARITY) / (1 - MIN_SIMILARITY) if match else 0.0
            return {"Yes": probability, "No": 1 - probability}
        if not self.mentions:
            return {self.compute_result(scene).text: 1.0}
        probabilities = defaultdict[str, float](float)
        for varied_scene, weight in scene.sweep_threshold(self.mentions):
            probabilities[self.compute_result(varied_scene).text] += weight
        return dict(probabilities)

    def _evaluate_counts(self, scene: Scene) -> QueryResult:
        boxes = scene.get_boxes(self.mentions[0])
        operation, _, half = self.kind.partition("_")
        if half in HALVES:
            count = int(find_in_half(boxes, half).sum())
            return QueryResult(str(count) if operation == "count" else _format_yes_no(count > 0))
        if self.kind in ("count", "total"):
            return QueryResult(str(scene.count_union(self.mentions)))
        other = len(scene.get_boxes(self.mentions[1])) if len(self.mentions) > 1 else self.number
        if self.kind in _COUNT_TESTS:
            return QueryResult(_format_yes_no(_COUNT_TESTS[self.kind](len(boxes), other)))
        if len(boxes) == other:
            return QueryResult("Neither")
        is_first = (len(boxes) > other) == (self.kind == "which_more")
        return QueryResult(self.mentions[0 if is_first else 1].name)

    def _evaluate_any_pair(self, scene: Scene) -> QueryResult:
        """Answer "Is there an X left of the Y?". With several Ys, it is certain only if all give one answer."""
        subjects, references = map(scene.get_boxes, self.mentions)
        holds, is_clear = evaluate_relation(subjects, references, self.kind.removeprefix("any_"))
        if not holds.any():
            return QueryResult("No")
        return QueryResult("Yes", bool((holds & is_clear).any(0).all()))

    def _evaluate_definite_objects(self, scene: Scene) -> QueryResult:
        """Answer a question on "the X" from its most confident box. It is certain if all boxes of X agree."""
        is_choice = self.kind in _CLASS_CHOICES or self.kind in _DIRECTION_CHOICES
        confident_boxes = [scene.get_boxes(mention) for mention in self.mentions]
        boxes = [
            mention_boxes if len(mention_boxes) else scene.get_doubtful_boxes(mention)[:1]
            for mention, mention_boxes in zip(self.mentions, confident_boxes, strict=True)
        ]
        if not all(map(len, boxes)):
            return QueryResult(ABSENT_ANSWER if is_choice else ABSENT_NO_ANSWER)

        if self.kind in _CLASS_CHOICES:
            test = _CLASS_CHOICES[self.kind]
            if_true, if_false = (mention.name for mention in self.mentions)
        else:
            test, if_true, if_false = _DIRECTION_CHOICES.get(self.kind, (self.kind.removeprefix("is_"), "Yes", "No"))
        if test in HALVES:
            holds = find_in_half(boxes[0], test)
            is_clear = np.ones_like(holds)
        elif is_choice:
            # The question excludes "neither", so boxes that are side by side are ordered by their centers.
            dimension, sign = RELATIONS[test]
            offsets = sign * compute_offsets(boxes[0], boxes[1], dimension)
            holds = offsets > 0
            is_clear = np.abs(offsets) >= 1
        else:
            holds, is_clear = evaluate_relation(boxes[0], boxes[1], test)
        is_certain = all(map(len, confident_boxes)) and is_clear.all() and holds.all() == holds.any()
        return QueryResult(if_true if holds.flat[0] else if_false, bool(is_certain))

    def _evaluate_text(self, scene: Scene) -> QueryResult:
        if self.kind == "text_existence":
            match = find_closest_text(scene, self.quote)
            if match and match.may_be_misread:
                return QueryResult("Yes", is_certain=False)
            return QueryResult(_format_yes_no(match is not None and match.similarity == 1))
        words = find_words_with_affix(scene, self.quote, is_prefix=self.kind == "text_reading")
        # Only a unique match is certain: with none, the model may still read a word that OCR missed.
        return QueryResult(words[0] if words else ABSENT_ANSWER, len(set(map(str.casefold, words))) == 1)
