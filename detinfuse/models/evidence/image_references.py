"""Finds which of a conversation's several images a question refers to."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_ORDINALS = "first second third fourth fifth sixth seventh eighth".split()
_NUMBER_WORDS = "one two three four five six seven eight".split()
_ORDINAL = rf"(?P<position>{'|'.join(_ORDINALS)}|last|\d(?:st|nd|rd|th))"
IMAGE_NOUN = "(?:image|photograph|photo|picture)"
# The output of `format_image_label`. On a line of its own, it says that the image was sent with the question.
_ATTACHMENT = re.compile(r"\A\[Image (\d)\]|^\[Image (\d)\]$|\[Image (\d)\]\Z", re.MULTILINE)
_LABEL = re.compile(r"\[Image (?P<position>\d)\]")
_ORDINAL_REFERENCE = re.compile(rf"\b(?:the )?{_ORDINAL} {IMAGE_NOUN}\b", re.IGNORECASE)
_NUMBERED_REFERENCE = re.compile(
    rf"\b{IMAGE_NOUN} (?:number |#)?(?P<position>\d{{1,3}}|{'|'.join(_NUMBER_WORDS)})\b", re.IGNORECASE
)
# "The second" is an image only where no noun follows, and after "in" or beside another reference.
_BARE_ORDINAL = rf"the {_ORDINAL}(?: one)?(?=\s*(?:[?.,]|$|than\b|or\b|and\b))"
_BARE_ORDINAL_AFTER_IN = re.compile(rf"(?<=\bin ){_BARE_ORDINAL}", re.IGNORECASE)
_ANY_BARE_ORDINAL = re.compile(rf"\b{_BARE_ORDINAL}", re.IGNORECASE)
_IMAGE_COUNT = re.compile(
    rf"\b(?:\d|{'|'.join(_NUMBER_WORDS)}) (?={IMAGE_NOUN}s\b)|(?<=\bwhich of the )two\b", re.IGNORECASE
)
NORMALIZED_REFERENCE = re.compile(r"\bimage (\d{1,3})\b")
# With one of these, a question that names or carries one image may still concern the others.
_OTHER_IMAGES = re.compile(
    rf"""\b(?:{IMAGE_NOUN}s|(?:which|what|each|every|either|any|an|one|neither)\ {IMAGE_NOUN}
    |which\ (?:one\ )?(?:has|shows|contains)|others?|both|previous|earlier|before|now|same|compared?|difference
    |total|altogether|together|combined|most|fewest|(?:more|fewer|less)(?!.*\bthan\b)|than\ (?:in|the|that|this))\b""",
    re.IGNORECASE | re.VERBOSE,
)


class ImageReferences(NamedTuple):
    """A question and the images that it refers to. Indices are zero-based.

    Attributes:
        question: Without attachments, and with each reference in the form "image 2".
        named_indices: The images that it names, in order. An index may be past the last image.
        attached_indices: The images that were sent with it.
        scope: The index of the only image that it concerns, or None if it may concern several.
    """

    question: str
    named_indices: tuple[int, ...]
    attached_indices: tuple[int, ...]
    scope: int | None

    @property
    def single_image_question(self) -> str:
        """The question as it would be asked about one image, in which no number of an image can pass for a count."""
        return _IMAGE_COUNT.sub("", NORMALIZED_REFERENCE.sub("the image", self.question))


def _parse_position(position: str, image_count: int) -> int:
    """Return the one-based number that "2", "2nd", "two", "second" or "last" stands for."""
    position = position.casefold()
    for words in (_ORDINALS, _NUMBER_WORDS):
        if position in words:
            return words.index(position) + 1
    return image_count if position == "last" else int(position.rstrip("stndrh"))


def _normalize_references(question: str, image_count: int) -> str:
    def format_reference(match: re.Match[str]) -> str:
        return f"image {_parse_position(match['position'], image_count)}"

    for pattern in (_LABEL, _NUMBERED_REFERENCE, _ORDINAL_REFERENCE, _BARE_ORDINAL_AFTER_IN):
        question = pattern.sub(format_reference, question)
    return _ANY_BARE_ORDINAL.sub(format_reference, question) if NORMALIZED_REFERENCE.search(question) else question


def find_image_references(questions: Sequence[str], image_count: int) -> list[ImageReferences]:
    """Return the references of each question of a conversation. A question without any keeps the scope before it."""
    all_references = []
    scope = None
    for question in questions:
        attached_indices = tuple(int("".join(groups)) - 1 for groups in _ATTACHMENT.findall(question))
        question = _normalize_references(_ATTACHMENT.sub("", question).strip(), image_count)
        named_indices = tuple(dict.fromkeys(int(number) - 1 for number in NORMALIZED_REFERENCE.findall(question)))
        indices = {*named_indices, *attached_indices}
        if len(indices) > 1 or not indices <= set(range(image_count)) or _OTHER_IMAGES.search(question):
            scope = None
        elif indices:
            scope = indices.pop()
        all_references.append(ImageReferences(question, named_indices, attached_indices, scope))
    return all_references
