"""Finds the number with which a question compares a count, as in "more than 3 dogs"."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from detinfuse.models.evidence.vocabulary import ClassVocabulary, Mention
from detinfuse.models.evidence.words import find_integers, split_clauses


class ComparedNumber(NamedTuple):
    """A number in a question, and the class whose count it is compared with."""

    number: int
    subject: Mention


def find_compared_number(
    question: str, mentions: Sequence[Mention], vocabulary: ClassVocabulary
) -> ComparedNumber | None:
    """Return the last number in a clause that mentions a class, with the class after it or else the clause's first.

    A number in another clause counts only if `mentions` has a single class, as in "Dogs: are there exactly 3?"
    """
    fallback = None
    for clause in reversed(split_clauses(question)):
        numbers = _find_numbers(clause, mentions)
        if not numbers:
            continue
        clause_mentions = [mention for mention in vocabulary.find_mentions(clause) if mention in mentions]
        if clause_mentions:
            following = vocabulary.find_mentions(_get_text_after_number(clause, numbers[-1]))
            return ComparedNumber(numbers[-1], next(filter(mentions.__contains__, following), clause_mentions[0]))
        if len(mentions) == 1:
            fallback = fallback or ComparedNumber(numbers[-1], mentions[0])
    return fallback


def _find_numbers(clause: str, mentions: Sequence[Mention]) -> list[int]:
    """Return the integers in `clause` that are not part of a class name."""
    first_words = "|".join(re.escape(mention.name.partition(" ")[0]) for mention in mentions)
    # "One" is a pronoun in "Which one is larger?", and a number only before a name or in a comparison.
    pronoun = rf"(?<!than )(?<!least )(?<!most )\bone\b(?! (?:or more|or fewer|or less|{first_words})\b)"
    numbers = find_integers(re.sub(pronoun, "", clause, flags=re.IGNORECASE))
    for name_number in (number for mention in mentions for number in find_integers(mention.name)):
        if name_number in numbers:
            numbers.remove(name_number)
    return numbers


def _get_text_after_number(clause: str, number: int) -> str:
    words = clause.split()
    index = next((index for index, word in enumerate(words) if number in find_integers(word)), len(words))
    return " ".join(words[index + 1 :])
