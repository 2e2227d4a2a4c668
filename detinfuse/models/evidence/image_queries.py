"""Questions on several images whose answer is computed from the boxes. Each template has exactly one meaning."""

import operator
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from detinfuse.models.evidence.image_references import IMAGE_NOUN, NORMALIZED_REFERENCE, ImageReferences
from detinfuse.models.evidence.question_parser import MAX_QUESTION_LENGTH
from detinfuse.models.evidence.scene import Scene
from detinfuse.models.evidence.vocabulary import ClassVocabulary, Mention

# These nouns stand for all classes, unless one is the name of a class or a group.
_ALL_CLASS_NOUNS = ("objects", "things", "items")
_COUNT_TESTS = {"more": operator.gt, "fewer": operator.lt, "equal": operator.eq}

_ALL = rf"(?:both|all)(?: of)?(?: the| these)? {IMAGE_NOUN}s|(?:the|these)(?: two)? {IMAGE_NOUN}s"
_WHICH = rf"which(?: {IMAGE_NOUN}| one)?(?: of (?:{_ALL}|the two|these|them))?"
_HAS = "(?:has|shows|contains)"
_HAVE = "(?:have|show|contain)"
_NOUN = "(?P<noun>.+?)"
_REFERENCE = r"image \d+"
_OPTIONS = rf"(?:[,:]? (?:in )?{_REFERENCE} or (?:in )?{_REFERENCE})?"
_HOW_MANY = rf"how many {_NOUN}(?: are there| are| do you see| can you see)?"
_SUPERLATIVES = {"most": "(?:more|(?:the )?most)", "fewest": "(?:fewer|less|(?:the )?(?:fewest|least))"}
_COMPARATIVES = {"more": ("more", "than"), "fewer": ("(?:fewer|less)", "than"), "equal": ("the same number of", "as")}
_TEMPLATES = [
    *((kind, rf"{_WHICH} {_HAS} {word} {_NOUN}{_OPTIONS}") for kind, word in _SUPERLATIVES.items()),
    *((kind, rf"in {_WHICH} are there {word} {_NOUN}{_OPTIONS}") for kind, word in _SUPERLATIVES.items()),
    *(
        (kind, template)
        for kind, (word, link) in _COMPARATIVES.items()
        for template in (
            rf"are there {word} {_NOUN} in {_REFERENCE} {link} in {_REFERENCE}",
            rf"does {_REFERENCE} {_HAVE} {word} {_NOUN} {link} {_REFERENCE}",
        )
    ),
    ("present", rf"{_WHICH} {_HAS} an? {_NOUN}{_OPTIONS}"),
    ("each", rf"{_HOW_MANY} in each {IMAGE_NOUN}"),
    ("total", rf"{_HOW_MANY} (?:in total|altogether)(?: (?:in|across) (?:{_ALL}))?"),
    ("total", rf"{_HOW_MANY} (?:in|across) (?:{_ALL})(?: in total| altogether| together| combined)?"),
]
_PATTERNS = [(kind, re.compile(rf"{template}[?.]*", re.IGNORECASE)) for kind, template in _TEMPLATES]


def format_image_names(indices: Sequence[int]) -> str:
    """Return a phrase such as "image 1 and image 3"."""
    return " and ".join(f"image {index + 1}" for index in indices)


class ImageQuery(NamedTuple):
    """A question on the counts of `mention` in the images at `indices`, which are in the question's order.

    Args:
        kind: "most", "fewest", "present", "each", "total", or a key of `_COUNT_TESTS`.
    """

    kind: str
    mention: Mention
    indices: tuple[int, ...]

    def compute_answer(self, scenes: Sequence[Scene]) -> str:
        """Return the answer that the object boxes of each image give."""
        counts = {index: scenes[index].count_union([self.mention]) for index in self.indices}
        if self.kind == "total":
            return str(sum(counts.values()))
        if self.kind == "each":
            return ", ".join(f"{format_image_names([index])}: {count}" for index, count in counts.items()).capitalize()
        if self.kind in _COUNT_TESTS:
            return "Yes" if _COUNT_TESTS[self.kind](*counts.values()) else "No"
        if self.kind == "present":
            selected_indices = [index for index, count in counts.items() if count]
        elif len(set(counts.values())) == 1:
            selected_indices = []
        else:
            extreme = max(counts.values()) if self.kind == "most" else min(counts.values())
            selected_indices = [index for index, count in counts.items() if count == extreme]
        return format_image_names(sorted(selected_indices)).capitalize() or ("Neither" if len(counts) == 2 else "None")

    def estimate_probabilities(self, scenes: Sequence[Scene], merged_scene: Scene) -> dict[str, float]:
        """Return each answer's probability over shifted thresholds. `merged_scene` has the boxes of all `scenes`."""
        probabilities = defaultdict[str, float](float)
        for varied_scene, weight in merged_scene.sweep_threshold([self.mention]):
            varied_scenes = [Scene(scene.detections, varied_scene.threshold) for scene in scenes]
            probabilities[self.compute_answer(varied_scenes)] += weight
        return dict(probabilities)


def _is_all_classes_noun(noun: str, vocabulary: ClassVocabulary) -> bool:
    """Return whether `noun` means every class. "Pieces" does only where each class is in a group, as in chess."""
    grouped_labels = {label for group in vocabulary.groups for label in group.labels}
    is_set_of_pieces = noun == "pieces" and grouped_labels == vocabulary.all_classes.labels
    return bool(vocabulary.classes) and (noun in _ALL_CLASS_NOUNS or is_set_of_pieces)


def parse_image_query(
    all_references: Sequence[ImageReferences], image_count: int, vocabulary: ClassVocabulary
) -> ImageQuery | None:
    """Return the query if a conversation's last question is a template that leaves no doubt about its images."""
    references = all_references[-1]
    indices = references.named_indices or tuple(range(image_count))
    has_earlier_references = any(earlier.named_indices or earlier.attached_indices for earlier in all_references)
    is_for_two = re.search(r"\b(?:both|two)\b", references.question, re.IGNORECASE)
    # Of three images, "Which has more?" may mean the two that were last discussed.
    if not references.named_indices and image_count > 2 and (has_earlier_references or is_for_two):
        return None
    if (
        len(references.question) > MAX_QUESTION_LENGTH
        or len(indices) < 2
        or not set(indices) <= set(range(image_count))
    ):
        return None
    for kind, pattern in _PATTERNS:
        match = pattern.fullmatch(" ".join(references.question.split()))
        if not match or NORMALIZED_REFERENCE.search(match["noun"]):
            continue
        # After a question on one image, "in total" may mean all of that image.
        if kind == "total" and has_earlier_references and not re.search(_ALL, references.question, re.IGNORECASE):
            return None
        mention = vocabulary.get_exact_mention(match["noun"], is_plural=kind != "present")
        if not mention and _is_all_classes_noun(match["noun"].casefold(), vocabulary):
            mention = vocabulary.all_classes
        if mention:
            return ImageQuery(kind, mention, indices)
    return None
