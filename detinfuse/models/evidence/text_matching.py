"""Comparing a quoted string with the text that OCR read."""

import difflib
import re
from typing import NamedTuple

from detinfuse.models.evidence.scene import Scene

# Below this similarity, a string that OCR read is unrelated to the quote.
MIN_SIMILARITY = 0.6
# A quote of at least this length, without digits, may have been misread by one letter.
MIN_MISREAD_LENGTH = 5

_WORD = re.compile(r"\w+(?:['-]\w+)*")


class TextMatch(NamedTuple):
    """A run of words that OCR read. `similarity` is 1 if it equals the quote, ignoring case and punctuation."""

    text: str
    similarity: float
    may_be_misread: bool


def list_words(scene: Scene) -> list[str]:
    """Return the words that OCR read, those of the most confident line first."""
    return [word for line in scene.detections.filter_by_score(scene.threshold).labels for word in _WORD.findall(line)]


def find_closest_text(scene: Scene, quote: str) -> TextMatch | None:
    """Return the run of words most similar to `quote`, or None if all are below `MIN_SIMILARITY`."""
    quote_words = _WORD.findall(quote.casefold())
    expected = " ".join(quote_words)
    # A phrase can continue on the next line, so the lines stay in the order in which they were read.
    lines = zip(scene.detections.labels, scene.detections.scores.tolist(), strict=True)
    words = [word for line, score in lines if score > scene.threshold for word in _WORD.findall(line)]
    runs = dict.fromkeys(" ".join(words[start : start + len(quote_words)]) for start in range(len(words)))
    matchers = {run: difflib.SequenceMatcher(None, run.casefold(), expected) for run in runs}
    best = max(matchers, key=lambda run: matchers[run].ratio(), default=None)
    if not best or matchers[best].ratio() < MIN_SIMILARITY:
        return None
    edits = [opcode for opcode in matchers[best].get_opcodes() if opcode[0] != "equal"]
    distance = sum(max(read_end - read_start, end - start) for _, read_start, read_end, start, end in edits)
    may_be_misread = distance == 1 and len(expected) >= MIN_MISREAD_LENGTH and not re.search(r"\d", expected)
    return TextMatch(best, matchers[best].ratio(), may_be_misread)


def find_words_with_affix(scene: Scene, affix: str, is_prefix: bool) -> list[str]:
    """Return the distinct longer words that start or end with `affix`."""
    affix = affix.casefold().strip(" .,?!")
    has_affix = str.startswith if is_prefix else str.endswith
    matches = (word for word in list_words(scene) if has_affix(word.casefold(), affix) and len(word) > len(affix))
    return list(dict.fromkeys(matches))
