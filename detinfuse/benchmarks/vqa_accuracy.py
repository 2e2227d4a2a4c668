"""The answer normalization and soft accuracy of VQAv2 and TextVQA.

The official code's quirks are reproduced, since the published scores depend on them.
"""

import functools
import re
from collections.abc import Sequence

PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
NUMBERS = {
    word: str(value)
    for value, word in enumerate(
        ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
    )
}
ARTICLES = ("a", "an", "the")

_CONTRACTED_WORDS = """
    'ow's'at 'twas ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't
    haven't he'd he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am might've mightn't mightn't've
    must've mustn't needn't not've o'clock oughtn't shan't she'd've should've shouldn't shouldn't've somebody'd've
    somebody'll somebody's someone'd someone'd've someone'll someone's something'd something'd've something'll
    that's there'd there'd've there're there's they'd they'd've they'll they're they've wasn't we'd've we've weren't
    what'll what're what's what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're
    why's won't would've wouldn't wouldn't've y'all y'all'd've y'all'll you'd you'd've you'll you're you've
"""
# Maps each word with one apostrophe missing to its correct form. One entry of the official table is reversed.
CONTRACTIONS = {
    word[:index] + word[index + 1 :]: word
    for word in _CONTRACTED_WORDS.split()
    for index, character in enumerate(word)
    if character == "'"
} | {"somebody'd": "somebodyd"}
REPLACEMENTS = NUMBERS | {"none": "0"} | CONTRACTIONS

_COMMA_IN_NUMBER = re.compile(r"\d,\d")
_PERIOD = re.compile(r"\.(?!\d)")


def _replace_line_breaks(text: str) -> str:
    return text.replace("\n", " ").replace("\t", " ").strip()


@functools.lru_cache(maxsize=1 << 16)
def normalize_vqa_answer(text: str) -> str:
    """Normalize `text` as the official VQAv2 scorer does."""
    original = _replace_line_breaks(text)
    text = original
    for mark in PUNCTUATION:
        if mark in original:
            should_delete = f"{mark} " in original or f" {mark}" in original or _COMMA_IN_NUMBER.search(original)
            text = text.replace(mark, "" if should_delete else " ")
    # The official code passes `re.UNICODE`, whose value is 32, as the `count` argument.
    words = _PERIOD.sub("", text, count=32).lower().split()
    return " ".join(REPLACEMENTS.get(word, word) for word in words if word not in ARTICLES)


@functools.lru_cache(maxsize=1 << 16)
def normalize_evalai_answer(text: str) -> str:
    """Normalize `text` as TextVQA's EvalAI processor does. LLaVA also applies it to its VQAv2 answers."""
    return normalize_vqa_answer(text.lower().replace(",", "").replace("?", "").replace("'s", " 's").strip())


def compute_soft_accuracy(answer: object, references: Sequence[object]) -> float:
    """Return the mean, over the leave-one-out subsets of `references`, of min(1, matches with `answer` / 3)."""
    match_count = references.count(answer)
    mismatch_count = len(references) - match_count
    total = match_count * min(1, (match_count - 1) / 3) + mismatch_count * min(1, match_count / 3)
    return total / len(references)


def compute_vqa_accuracy(answer: str, references: Sequence[str]) -> float:
    """Return the official VQAv2 score, from 0 to 1. If all the references are equal, no text is normalized."""
    is_unanimous = len(set(map(_replace_line_breaks, references))) <= 1
    normalize = _replace_line_breaks if is_unanimous else normalize_vqa_answer
    return compute_soft_accuracy(normalize(answer), [normalize(reference) for reference in references])
