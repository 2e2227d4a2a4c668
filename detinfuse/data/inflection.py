"""English forms of class names: the readable singular, the plural and the indefinite article."""

import functools
import re
import unicodedata

# inflect is equally accurate here, but it takes over a second to import.
from pluralizer import Pluralizer

# Plural-only nouns, which are counted as "a pair of".
PAIR_NOUNS = """
    binoculars earphones glasses goggles headphones jeans pants pliers scissors shorts skis sunglasses tongs trousers
    tweezers
""".split()

_PLURALIZER = Pluralizer()
_PLURALIZER.add_irregular_rule("lens", "lenses")
_PLURALIZER.add_uncountable_rule("skis")
_PLURALIZER.add_uncountable_rule("broccoli")

_ACRONYM = re.compile(r"([A-Z]{1,3}|[^\Wa-zAEIOUY]+|[A-Z]+\d\w*)s?")
_WORD_BREAK = re.compile(r"[\s_]+|(?<=[A-Za-z]{2})-(?=[A-Za-z]{2})|(?<=[a-z]{2})(?=[A-Z][a-z])")
_VOWEL_SOUND = re.compile(
    r"(?!uni[^mn]|us[aeu]|ut[ei]|eu|one\b|u[kr][aeiu])[aeiou]|hour|hon[eo][sru]|heir|x\b|8|1[18]\b"
)
# The letters whose spoken names start with a vowel sound.
_VOWEL_SOUND_LETTERS = "AEFHILMNORSX"


@functools.lru_cache(maxsize=10_000)
def to_readable_name(name: str) -> str:
    """Convert a class name to lowercase singular words: `hard_hat`, `HardHat` and `Hard-Hats` become "hard hat".

    Acronyms keep their case. A name with non-ASCII letters or punctuation is only normalized to NFC.
    """
    if not re.fullmatch(r"[A-Za-z0-9\s_-]*[A-Za-z][A-Za-z0-9\s_-]*", name):
        return " ".join(unicodedata.normalize("NFC", name).split())
    words = [word for word in _WORD_BREAK.split(name) if word]
    is_all_caps = name.isupper() and not all(map(_ACRONYM.fullmatch, words))
    for index, word in enumerate(words):
        if is_all_caps or not _ACRONYM.fullmatch(word) or word[1:] == "s":
            words[index] = word.lower()
    if "of" not in words and words[-1] not in PAIR_NOUNS:
        words[-1] = _singularize_regular_plural(words[-1])
    return " ".join(words)


def _singularize_regular_plural(word: str) -> str:
    """Return the singular of `word` if it has a plural ending and pluralizing restores it. Otherwise return `word`."""
    singular = word.removesuffix("s") if _ACRONYM.fullmatch(word) else singularize_word(word)
    has_plural_ending = word.endswith(("s", "people", "men")) and not word.endswith(("us", "is", "as"))
    return singular if has_plural_ending and pluralize_name(singular) == word else word


def to_countable_name(name: str) -> str:
    """Prefix a plural-only noun with "pair of", as in "pair of scissors". Other names are returned unchanged."""
    if name.rpartition(" ")[2] in PAIR_NOUNS and " of " not in name:
        return f"pair of {name}"
    return name


@functools.lru_cache(maxsize=10_000)
def pluralize_name(name: str) -> str:
    """Pluralize the head noun of `name`. A code such as "M8" or a non-ASCII noun is not changed."""
    noun_phrase, preposition, complement = name.partition(" of ")
    modifiers, space, noun = noun_phrase.rpartition(" ")
    if re.fullmatch(r"[A-Z]{2,}", noun):
        noun += "s"
    elif re.fullmatch(r"([A-Za-z]+-)*[A-Za-z]{2,}", noun):
        noun = _PLURALIZER.plural(noun)
    return modifiers + space + noun + preposition + complement


@functools.lru_cache(maxsize=1 << 16)
def singularize_word(word: str) -> str:
    return _PLURALIZER.singular(word)


def add_article(name: str) -> str:
    """Prefix `name` with "a" or "an" according to its first sound: "an RBC", "a uniform"."""
    if _ACRONYM.fullmatch(name.partition(" ")[0]) and name[0].isalpha():
        has_vowel_sound = name[0] in _VOWEL_SOUND_LETTERS
    else:
        has_vowel_sound = bool(_VOWEL_SOUND.match(name.lower()))
    return f"{'an' if has_vowel_sound else 'a'} {name}"
