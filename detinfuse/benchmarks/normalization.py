"""Normalizing a short answer to tokens that are equal for spelling variants, and differ for different answers."""

import functools
import re
import unicodedata

from detinfuse.benchmarks.vqa_accuracy import ARTICLES, CONTRACTIONS

Tokens = tuple[str, ...]

_UNITS = """
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
    eighteen nineteen
""".split()
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
_WORD_VALUES = {word: value for value, word in enumerate(_UNITS)}
_WORD_VALUES |= {word: 10 * digit for digit, word in enumerate(_TENS, 2)}
_BELOW_100 = rf"(?:(?:{'|'.join(_TENS)})(?:[ -](?:{'|'.join(_UNITS[1:10])})\b)?|{'|'.join(_UNITS)})\b"
_BELOW_1000 = rf"(?:(?:a|{_BELOW_100}) hundred\b(?: (?:and )?{_BELOW_100})?|{_BELOW_100})"
_SPELLED_NUMBER = re.compile(rf"\b(?:(?:a|{_BELOW_1000}) thousand\b(?: (?:and )?{_BELOW_1000})?|{_BELOW_1000})")
_SYNONYMS = {"none": "0", "true": "yes", "false": "no", "percent": "%", "&": "and"} | CONTRACTIONS

_ASCII_EQUIVALENTS = str.maketrans("‘’ʼ“”−–—‐⁄。、_", "'''\"\"----/., ")
_SUPERSCRIPTS = re.compile("[⁰¹²³⁴-⁹]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_ANSWER_PREFIX = re.compile(r"^(?:the )?(?:final |correct )?answer(?: is:?|:) ?")
# Punctuation without meaning: the group `gap` becomes a space, and any other match is deleted. A quote after a digit
# is a unit, and a colon before a digit is part of a time, so both are kept.
_PUNCTUATION = re.compile(
    r"""
    \.(?!\d) | `
    | (?P<gap> [!?;()\[\]{}«»「」¿¡] | ,(?!\d{3}\b) | (?<!\d), | :(?!\d) | (?<!\d)" | (?<!\w)' | (?<!\d)'(?!\w)
    | (?<=[^\W\d])-(?=\w) | (?<=\d)-(?=[^\W\d]) )
    """,
    re.VERBOSE,
)
_ARTICLE = re.compile(rf"(?<!\S)(?:{'|'.join(ARTICLES)}) +(?=[^\W\d]{{2}}|[^\W\d] [^\W\d]{{2}})")
_TOKEN = re.compile(r"\d{1,3}(?:,\d{3})+(?:\.\d+)?(?!\d)|\d*(?:\.\d+)+|\d+|[^\W\d]+(?:'[^\W\d]+)*|\S")
_NUMBER = re.compile(r"\d+(\.\d+)?")


def is_number(token: str) -> bool:
    """Return whether `token` is an unsigned integer or decimal."""
    return bool(_NUMBER.fullmatch(token))


def _format_spelled_number(match: re.Match[str]) -> str:
    thousands = 0
    remainder = 0
    for word in re.split("[ -]", match[0]):
        if word == "thousand":
            thousands = 1000 * max(remainder, 1)
            remainder = 0
        elif word == "hundred":
            remainder = 100 * max(remainder, 1)
        else:
            remainder += _WORD_VALUES.get(word, 0)
    return str(thousands + remainder)


def replace_number_words(text: str) -> str:
    """Replace each lowercase English number below a million with digits: "twenty-one" becomes "21"."""
    return _SPELLED_NUMBER.sub(_format_spelled_number, text)


def _canonicalize_token(token: str) -> str:
    """Map a synonym or a number to one form: "1,000.50" becomes "1000.5". Leading zeros stay, since "007" is a code."""
    if not re.fullmatch(r"[\d,]*\.\d+|[\d,]{2,}", token):
        return _SYNONYMS.get(token, token)
    token = token.replace(",", "")
    if token.startswith("."):
        token = f"0{token}"
    if "." in token:
        token = token.rstrip("0").rstrip(".")
    return token


def normalize_text(text: str) -> str:
    """Return `text` casefolded, on one line, with ASCII symbols, and without emphasis, quotes or "The answer is"."""
    # NFKC would otherwise turn "2²" into "22" and "1½" into "11/2".
    text = _SUPERSCRIPTS.sub(r"^\g<0>", text)
    text = _VULGAR_FRACTION.sub(r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text).translate(_ASCII_EQUIVALENTS).casefold()
    text = " ".join(text.split())
    text = re.sub(r"\*\*([^*]+)\*\*", r"\1", text)
    text = _ANSWER_PREFIX.sub("", text)
    return re.sub(r"""^(["'*])([^*]+)\1\.?$""", r"\2", text)


@functools.lru_cache(maxsize=1 << 16)
def tokenize_answer(text: str) -> Tokens:
    """Normalize `text` and split it into words, numbers, and symbols such as + < / and %.

    An article is dropped only before a word, so that "vitamin A" keeps its "a".
    """
    text = normalize_text(text)
    stripped_text = _PUNCTUATION.sub(lambda match: " " if match["gap"] else "", replace_number_words(text))
    stripped_text = _ARTICLE.sub("", stripped_text)
    tokens = _TOKEN.findall(stripped_text) or text.split()
    return tuple(map(_canonicalize_token, tokens))
