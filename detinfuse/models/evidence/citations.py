"""Cited answers, in which the model names a fact of the evidence before it gives the value: "fewer: Yes".

A direct answer to "Are there fewer dogs than cats?" depends jointly on the question and the evidence, and a small model
stays at chance on it for thousands of examples. Naming the fact only classifies the question, and the value is then a
copy, so each step is learned quickly. The fact's name is removed before a user or a scorer sees the answer.
"""

import re
from collections.abc import Sequence

from detinfuse.models.evidence.query import ABSENT_ANSWER, ABSENT_NO_ANSWER, HALVES, RELATIONS, Query
from detinfuse.models.evidence.question_parser import parse_question
from detinfuse.models.evidence.vocabulary import ClassVocabulary, Mention

# A longer training answer is prose, so its question is not parsed.
MAX_VALUE_LENGTH = 100
# The name of the fact that answers each kind of query.
_CITATION_NAMES = {
    "existence": "Present",
    "absence": "absent",
    "position": "Side",
    "height": "Height",
    "text_existence": "Read",
    "which_more": "most",
    "which_fewer": "fewest",
    "both": "both",
    "either": "either",
    "more": "more",
    "more_than": "more",
    "fewer": "fewer",
    "fewer_than": "fewer",
    "as_many": "equal",
    "exactly": "exactly",
    "at_least": "at least",
    "at_most": "at most",
    **{f"{prefix}_{half}": half for prefix in ("on", "is", "count") for half in HALVES},
    **{f"{prefix}{relation}": relation.removesuffix("_of") for prefix in ("", "any_") for relation in RELATIONS},
}
# The same, where the question mentions other classes than its subject. The subject then follows in parentheses.
_QUALIFIED_NAMES = {"count": "Count", "existence": "Present", "position": "Side"}
_QUALIFIED_FACT = re.compile(rf"(?:{'|'.join(_QUALIFIED_NAMES.values())}) \([^\n]+\)")
_OPPOSITE_PAIRS = (("more", "fewer"), ("left", "right"), ("above", "below"), ("larger", "smaller"))
_OPPOSITE_NAMES = dict(_OPPOSITE_PAIRS) | {second: first for first, second in _OPPOSITE_PAIRS}
# The value of these facts is a class name, and that of the others is a number or one of `_WORD_VALUES`.
_CLASS_VALUED_NAMES = ("most", "fewest")
_WORD_VALUES = (ABSENT_ANSWER.lower(), ABSENT_NO_ANSWER.lower(), "yes", "no", *HALVES)
_VALUE = re.compile(rf"(?:{'|'.join(_WORD_VALUES)}|\d+)\.?", re.IGNORECASE)


def format_fact_name(name: str, mention: Mention) -> str:
    """Return the name of a fact about one of several mentions, such as "Count (dog)"."""
    return f"{name} ({mention.name.replace(':', '')})"


def _is_fact(name: str) -> bool:
    return name in _CITATION_NAMES.values() or bool(_QUALIFIED_FACT.fullmatch(name))


def _is_valid_value(fact: str, value: str) -> bool:
    if fact in _CLASS_VALUED_NAMES:
        return bool(value) and "\n" not in value
    return _is_fact(fact) and bool(_VALUE.fullmatch(value))


def add_citation(query: Query, answer: str, mentions: Sequence[Mention]) -> str:
    """Return `answer` after the name of the fact that answers `query`, or unchanged if no single fact does.

    Args:
        mentions: The classes in the question's order. The evidence compares the first with the second.
    """
    fact = _CITATION_NAMES.get(query.kind, "")
    if len(mentions) > 1 and query.kind in _QUALIFIED_NAMES:
        fact = format_fact_name(_QUALIFIED_NAMES[query.kind], query.mentions[0])
    if not _is_valid_value(fact, answer):
        return answer
    if len(query.mentions) == 2 and mentions[0].labels != query.mentions[0].labels:
        fact = _OPPOSITE_NAMES.get(fact, fact)
    return f"{fact}: {answer}"


def add_template_citation(question: str, answer: str, vocabulary: ClassVocabulary) -> str:
    """Apply `add_citation` to a training answer if `question` is a template on known classes."""
    is_value = len(answer) <= MAX_VALUE_LENGTH and remove_citation(answer) == answer
    query = parse_question(question, vocabulary, is_lenient=True) if is_value else None
    if not query:
        return answer
    mentions = vocabulary.find_mentions(question) if query.mentions else []
    is_consistent = {mention.labels for mention in mentions} == {mention.labels for mention in query.mentions}
    return add_citation(query, answer, mentions) if is_consistent else answer


def remove_citation(text: str) -> str:
    """Return the value of a cited answer. Any other text is returned unchanged."""
    fact, _, value = text.strip().partition(": ")
    return value if _is_valid_value(fact, value) else text


def may_become_cited_answer(text: str) -> bool:
    """Return whether `text`, the start of a model's output, is a cited answer or can be continued to one."""
    name, colon, value = text.strip().partition(":")
    if not colon:
        prefixes = tuple(f"{fact} (" for fact in _QUALIFIED_NAMES.values())
        is_qualified = name.startswith(prefixes) and "\n" not in name
        return is_qualified or any(fact.startswith(name) for fact in (*_CITATION_NAMES.values(), *prefixes))
    value = value.strip().lower()
    is_value_prefix = any(word.startswith(value) for word in _WORD_VALUES)
    return (_is_fact(name) and is_value_prefix) or _is_valid_value(name, value)
