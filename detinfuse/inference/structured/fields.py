"""The question that a schema's field stands for, and the field's value in a short answer to that question."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from detinfuse.benchmarks.answer_matching import parse_count
from detinfuse.benchmarks.normalization import tokenize_answer
from detinfuse.data.inflection import add_article, pluralize_name, to_countable_name, to_readable_name
from detinfuse.inference.structured.schemas import Schema
from detinfuse.models.evidence.image_references import NORMALIZED_REFERENCE, find_image_references
from detinfuse.models.evidence.question_parser import MAX_QUESTION_LENGTH
from detinfuse.models.evidence.vocabulary import ClassVocabulary

# A field with one of these names holds the answer to the user's own question.
ANSWER_FIELD_NAMES = frozenset("answer result value count number total present exists choice".split())

# The name of a nested object that has only these words does not restrict its fields.
_NEUTRAL_PARENT_WORDS = frozenset(
    "analysis answer contents count counts data detected detection detections details image info inventory item items "
    "object objects photo presence result results scene statistics stats summary total totals".split()
)

_DIGITS = re.compile(r"(?<=[a-z])\d+")
_IMAGE_PHRASE = re.compile(rf"(?:\bin )?{NORMALIZED_REFERENCE.pattern}")
_WORD_BREAK = re.compile(r"[\s_-]+|(?<=[a-z])(?=[A-Z][a-z])")
_IMAGE_SUFFIX = re.compile(r" in (?:the |this )?(?:image|photo|picture)$")
_VISIBLE = "(?: (?:is|are))? (?:present|visible|shown|found|detected|exists?)"
_PREFIXED_COUNT = re.compile(
    r"(?:the )?(?:total )?(?:number of|num of|num|n|count of|count|how many|total) (?P<noun>.+?)"
    rf"(?: there are| are there|{_VISIBLE})?"
)
_SUFFIXED_COUNT = re.compile(r"(?P<noun>.+) (?:count|total)")
_PREFIXED_EXISTENCE = re.compile(
    r"(?:(?:whether|if|true if) )?(?:the image )?(?:has|contains|shows|any|is there|are there|there is|there are)"
    rf" (?:an? |any )?(?P<noun>.+?)(?:{_VISIBLE})?"
)
_SUFFIXED_EXISTENCE = re.compile(rf"(?:(?:is|are|whether) )?(?:an? |any )?(?P<noun>.+?){_VISIBLE}")


class ScalarType(NamedTuple):
    """The values that a short answer can give a field."""

    is_count: bool
    is_boolean: bool
    choices: list[str]


def get_scalar_type(field: Schema, root: Schema) -> ScalarType:
    """Return the type of `field`, which may be optional, or a reference to one of the `$defs` of `root`."""
    types: list[Any] = []
    choices = []
    for variant in [field, *field.get("anyOf", [])]:
        if isinstance(variant, dict) and "$ref" in variant:
            variant = root.get("$defs", {}).get(variant["$ref"].removeprefix("#/$defs/"))
        if isinstance(variant, dict):
            types += variant["type"] if isinstance(variant.get("type"), list) else [variant.get("type")]
            choices += [choice for choice in variant.get("enum", []) if isinstance(choice, str)]
    return ScalarType("integer" in types or "number" in types, "boolean" in types, choices)


def split_field_name(name: str) -> str:
    """Convert `dog_count` and `dogCount` to "dog count"."""
    return " ".join(_WORD_BREAK.split(name)).lower().strip()


def build_field_question(name: str, description: str, scalar_type: ScalarType, vocabulary: ClassVocabulary) -> str:
    """Return the question that a field asks, or "" if it is not recognizably a count or an existence.

    A description replaces the name, since it may restrict what the name says.
    """
    if len(description or name) > MAX_QUESTION_LENGTH:
        return ""
    if description.endswith("?"):
        return description
    phrase = _IMAGE_SUFFIX.sub("", split_field_name(description or name).removesuffix("."))
    if scalar_type.is_count:
        plural = _find_counted_noun(phrase, vocabulary)
        return f"How many {plural} are in the image?" if plural else ""
    if scalar_type.is_boolean:
        noun = _find_existing_noun(phrase, vocabulary)
        singular = to_countable_name(to_readable_name(noun)) if noun else ""
        return f"Is there {add_article(singular)} in the image?" if noun else ""
    return ""


def build_nested_field_question(
    names: Sequence[str], description: str, scalar_type: ScalarType, vocabulary: ClassVocabulary
) -> str:
    """Apply `build_field_question` to a field at any depth. `names` are those of its parents, and its own.

    A parent's name may restrict the field, as "left half" does. It then precedes the question, which is no template.
    """
    *parents, name = map(split_field_name, names)
    parents = [parent for parent in parents if not _NEUTRAL_PARENT_WORDS.issuperset(parent.split())]
    question = build_field_question(name, description, scalar_type, vocabulary)
    if not question and parents:
        # As in {"dogs": {"count": 2}}.
        question = build_field_question(f"{parents.pop()} {name}", description, scalar_type, vocabulary)
    labels = {label for mention in vocabulary.find_mentions(question) for label in mention.labels}

    def is_enclosing_group(parent: str) -> bool:
        groups = [group for group in vocabulary.groups if pluralize_name(group.name) == pluralize_name(parent)]
        return bool(labels) and any(labels <= group.labels for group in groups)

    conditions = [parent for parent in parents if not is_enclosing_group(parent)]
    return f"{', '.join(conditions).capitalize()}: {question}" if question and conditions else question


def split_off_image(names: Sequence[str], image_count: int) -> tuple[list[str], int | None]:
    """Return a field's path without a phrase such as `image_2` or `in_second_photo`, and that image's index."""
    remaining_names = []
    image_index = None
    for name in names:
        [references] = find_image_references([_DIGITS.sub(r" \g<0>", split_field_name(name))], image_count)
        if len(references.named_indices) == 1:
            [image_index] = references.named_indices
            name = _IMAGE_PHRASE.sub("", references.question).strip()
        remaining_names.append(name)
    return remaining_names, image_index


def _find_counted_noun(phrase: str, vocabulary: ClassVocabulary) -> str:
    """Return the plural noun phrase that `phrase` counts, or ""."""
    prefixed_match = _PREFIXED_COUNT.fullmatch(phrase)
    noun = prefixed_match["noun"] if prefixed_match else phrase
    if vocabulary.get_exact_mention(noun, is_plural=True):
        return pluralize_name(noun)
    if prefixed_match:
        return noun
    suffixed_match = _SUFFIXED_COUNT.fullmatch(phrase)
    return pluralize_name(suffixed_match["noun"]) if suffixed_match else ""


def _find_existing_noun(phrase: str, vocabulary: ClassVocabulary) -> str:
    if match := _PREFIXED_EXISTENCE.fullmatch(phrase) or _SUFFIXED_EXISTENCE.fullmatch(phrase):
        return match["noun"]
    return phrase if vocabulary.get_exact_mention(phrase, is_plural=False) else ""


def parse_field_value(answer: str, question: str, scalar_type: ScalarType) -> Any:
    """Return the value that `answer` to `question` gives a field, or None if it gives none of the field's type."""
    tokens = tokenize_answer(answer)
    for choice in scalar_type.choices:
        if tokenize_answer(choice) == tokens:
            return choice
    if scalar_type.is_boolean and tokens[:1] in (("yes",), ("no",)):
        return tokens[0] == "yes"
    return parse_count(answer, question) if scalar_type.is_count else None
