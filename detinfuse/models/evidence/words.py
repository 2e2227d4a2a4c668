"""Splitting a question into words, quoted strings and numbers."""

import functools
import re
import unicodedata

from detinfuse.benchmarks.normalization import replace_number_words
from detinfuse.data.inflection import singularize_word
from detinfuse.models.evidence.templates import QUESTION_TEMPLATES

_QUOTED = re.compile(r"""(?<!\w)["“„«]([^"“”«»\n]{1,200})["”“»]|(?<!\w)['‘]([^‘\n]{1,200}?)['’](?!\w)""")
# Signs such as + - $ and # stay in the word, since `grade A-` and `grade A+` are different classes.
_WORD = re.compile(r"""[^\s.,?!:;()\[\]{}"“”'’/_*]+""")
_INNER_HYPHEN = re.compile(r"(?<=[^\W\d]{2})-(?=[^\W\d]{2})")
_POSSESSIVE = re.compile(r"['’]s\b")
_CLAUSE_SEPARATOR = re.compile(r"[.,;:?!]\s+|\s[-–—]\s|\n")
_INTEGER = re.compile(r"(?<![\w.,])(\d{1,3}(?:,\d{3}){1,2}|\d{1,9})(?!\w|[.,]\d)")


def find_quotes(question: str) -> list[str]:
    """Return the strings that `question` has in single or double quotation marks."""
    return [double_quoted or single_quoted for double_quoted, single_quoted in _QUOTED.findall(question)]


def split_words(text: str) -> list[str]:
    """Return the words of `text` in their original letter case."""
    return _WORD.findall(_POSSESSIVE.sub("", _INNER_HYPHEN.sub(" ", unicodedata.normalize("NFC", text))))


def split_clauses(text: str) -> list[str]:
    """Split `text` at line breaks, and at punctuation that is followed by a space."""
    return _CLAUSE_SEPARATOR.split(text)


def normalize_word(word: str) -> str:
    """Return the lower-case singular. A word of one or two letters, such as "as", is not taken for a plural."""
    word = word.casefold()
    return singularize_word(word) if len(word) > 2 else word


def find_integers(text: str) -> list[int]:
    """Return the integers in `text`, whether written in digits or in words."""
    return [int(digits.replace(",", "")) for digits in _INTEGER.findall(replace_number_words(text.casefold()))]


@functools.cache
def get_template_words() -> frozenset[str]:
    """Return the normalized words of all templates. They frame a question, and do not name its subject."""
    text = " ".join(template for templates in QUESTION_TEMPLATES.values() for template in templates)
    return frozenset(map(normalize_word, split_words(re.sub(r"\b[XYNW]s?\b", "", text))))
