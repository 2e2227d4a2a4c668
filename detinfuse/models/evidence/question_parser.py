"""Parses a question that exactly matches one of the question templates into a `Query`."""

import functools
import re
from collections.abc import Iterator

from detinfuse.models.evidence.paraphrases import PARAPHRASES
from detinfuse.models.evidence.query import Query
from detinfuse.models.evidence.templates import QUESTION_TEMPLATES, get_train_templates
from detinfuse.models.evidence.vocabulary import ClassVocabulary, Mention
from detinfuse.models.evidence.words import find_integers, get_template_words, normalize_word, split_words
from detinfuse.utils.case_folding import get_class_key

MAX_QUESTION_LENGTH = 400

_SLOT_PATTERNS = {
    "X": "(?P<x>.+?)",
    "Xs": "(?P<xs>.+?)",
    "Y": "(?P<y>.+?)",
    "Ys": "(?P<ys>.+?)",
    "N": r"(?P<number>\d{1,9}|zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve)",
    "W": '"(?P<quote>[^"]+)"',
}
_SLOT = re.compile(r"\b([XY]s?|[NW])\b")
# "imange" is in POPE's files.
_IMAGE_PHRASE = re.compile(r"\b(?:the|this) (?:image|imange|photo|picture)\b", re.IGNORECASE)
# The end that a question may have or omit. The last sentence is MME's.
_OPTIONAL_END = re.compile(r"(?: in the image)?[?.]*(?: please answer yes or no\.?)?$", re.IGNORECASE)
_QUOTATION_MARKS = str.maketrans("“”’", '""\'')


def _normalize_question(question: str) -> str:
    question = _IMAGE_PHRASE.sub("the image", " ".join(question.translate(_QUOTATION_MARKS).split()))
    return _OPTIONAL_END.sub("", question, count=1).strip()


def _compile_template(template: str) -> re.Pattern[str]:
    pattern = ""
    for index, part in enumerate(_SLOT.split(_normalize_question(template))):
        if index % 2 == 0:
            literal = re.sub(r"\ba\b", "an?", re.escape(part.lower()))
            # The verb agrees with the number: "Is there exactly one dog?"
            pattern += re.sub(r"\b(is|are)\b", "(?:is|are)", literal) if re.search(r"\bN\b", template) else literal
        elif _SLOT_PATTERNS[part] in pattern:
            pattern += f"(?P={part.lower()})"
        else:
            pattern += _SLOT_PATTERNS[part]
    return re.compile(pattern, re.IGNORECASE)


@functools.cache
def _get_patterns(is_lenient: bool) -> list[tuple[str, re.Pattern[str]]]:
    if is_lenient:
        pairs = [
            (kind, template)
            for table in (QUESTION_TEMPLATES, PARAPHRASES)
            for kind in table
            for template in table[kind]
        ]
    else:
        pairs = [(kind, template) for kind in QUESTION_TEMPLATES for template in get_train_templates(kind)]
    return [(kind, _compile_template(template)) for kind, template in pairs]


def _build_unknown_mention(name: str) -> Mention | None:
    """Return a class without boxes for `name`, unless it starts or ends like part of a sentence."""
    words = list(map(normalize_word, split_words(name)))
    # "Sign" and "glass" end class names, so only the first word of a two-word name must be new.
    is_name = 0 < len(words) <= 3 and not get_template_words().intersection(words[: max(len(words) - 1, 1)])
    return Mention(get_class_key(name), frozenset()) if is_name or name.startswith(("pair of", "pairs of")) else None


def _iter_queries(question: str, vocabulary: ClassVocabulary, is_lenient: bool, allow_unknown: bool) -> Iterator[Query]:
    for kind, pattern in _get_patterns(is_lenient):
        match = pattern.fullmatch(question)
        if not match:
            continue
        slots = match.groupdict()
        mentions: dict[str, Mention | None] = {}
        for slot in sorted(slots.keys() & {"x", "xs", "y", "ys"}):
            mention = vocabulary.get_exact_mention(slots[slot], is_plural=slot.endswith("s"))
            mentions[slot[0]] = mention or (_build_unknown_mention(slots[slot]) if allow_unknown else None)
        resolved = [vocabulary.all_classes] if kind == "list" else list(filter(None, mentions.values()))
        # A box is not compared with itself, as "Is the dog left of the animal?" would ask.
        has_common_class = len(resolved) == 2 and resolved[0].labels & resolved[1].labels
        if len(resolved) >= len(mentions) and not has_common_class:
            number = find_integers(slots["number"])[0] if "number" in slots else 0
            yield Query(kind, tuple(resolved), number, slots.get("quote", ""))


@functools.lru_cache(maxsize=1 << 14)
def parse_question(question: str, vocabulary: ClassVocabulary, is_lenient: bool = False) -> Query | None:
    """Return the query if `question` has exactly one parse as a training template with classes of `vocabulary`.

    Letter case, the final punctuation mark and a final "in the image" are ignored.

    Args:
        is_lenient: Also accept the test templates and the paraphrases, and treat an unknown name as a class without
            boxes. This is for the detector-only baseline, which has no model to pass a question to.
    """
    if len(question) > MAX_QUESTION_LENGTH:
        return None
    question = _normalize_question(question)
    queries = list(dict.fromkeys(_iter_queries(question, vocabulary, is_lenient=False, allow_unknown=False)))
    if len(queries) == 1:
        return queries[0]
    if not is_lenient:
        return None
    queries = list(_iter_queries(question, vocabulary, is_lenient=True, allow_unknown=False))
    queries = queries or list(_iter_queries(question, vocabulary, is_lenient=True, allow_unknown=True))
    # Prefer the parse with the shortest class names, in which the template explains the most words.
    return min(queries, key=lambda query: sum(len(mention.name) for mention in query.mentions), default=None)
