"""The evidence line: facts about the classes and quoted strings that a question mentions.

It states what the boxes show whatever the question asks. The fine-tuned model selects the fact that answers it.
Facts have the form "name: Yes", and the false ones are stated too, so that the model can copy any value after its name
(see `citations`).
"""

from collections.abc import Mapping, Sequence

from detinfuse.data.inflection import pluralize_name
from detinfuse.models.evidence.citations import format_fact_name
from detinfuse.models.evidence.compared_numbers import find_compared_number
from detinfuse.models.evidence.query import HALVES, RELATIONS, Query, evaluate_relation, find_in_half
from detinfuse.models.evidence.scene import Scene, format_count
from detinfuse.models.evidence.text_matching import find_closest_text, find_words_with_affix
from detinfuse.models.evidence.vocabulary import ClassVocabulary, Mention
from detinfuse.models.evidence.words import find_quotes

# Part of a run's identity. Increase it when the same boxes and question give another line or citation.
EVIDENCE_VERSION = 3
# More mentions than this get only their counts.
MAX_DESCRIBED_MENTIONS = 3
MAX_GROUP_CLASSES = 12
MAX_QUOTES = 3
MAX_AFFIX_WORDS = 3
MAX_READ_TEXT_LENGTH = 200


def _format_values(values: Mapping[str, bool | int]) -> str:
    """Return `values` as "left: Yes, right: No". A count of 0 is written as No."""
    return ", ".join(f"{name}: {'Yes' if value is True else value or 'No'}" for name, value in values.items())


def describe_objects(
    question: str,
    mentions: Sequence[Mention],
    scene: Scene,
    vocabulary: ClassVocabulary,
    previous: Sequence[Mention] = (),
) -> str:
    """Return the facts about `mentions`: their counts, positions and relations, and a comparison with a number.

    Args:
        previous: The mentions of the turn before, to which a follow-up may add another class.
    """
    counts = [_describe_count(mention, scene) for mention in mentions]
    if len(mentions) > 1:
        counts.append(f"{scene.count_union(mentions)} in total")
    sentences = [f"Found: {', '.join(counts)}."]
    compared = find_compared_number(question, mentions, vocabulary)
    if len(mentions) == len(previous) == 1 and mentions[0].labels != previous[0].labels:
        sentences.append(
            f"Together with the {pluralize_name(previous[0].name)}: {scene.count_union([*mentions, *previous])}."
        )
    if len(mentions) == 1:
        sentences += _describe_position(mentions[0], scene)
    elif len(mentions) <= MAX_DESCRIBED_MENTIONS:
        sentences += [_describe_class(mention, scene) for mention in mentions]
    are_all_detected = all(scene.count_union([mention]) for mention in mentions)
    if len(mentions) <= 2 and are_all_detected and (nearest := scene.find_nearest_class(mentions[0])):
        sentences.append(
            f"Nearest: {nearest}." if len(mentions) == 1 else f"Nearest to the {mentions[0].name}: {nearest}."
        )
    # A third class is often only a location, as in "Is the cat left of the dog on the bed?"
    if 1 < len(mentions) <= MAX_DESCRIBED_MENTIONS and not mentions[0].labels & mentions[1].labels:
        # "More" and "fewer" must each occur once, so that a citation has one value.
        sentences.append(_compare_mentions(mentions[0], mentions[1], scene, with_counts=not compared))
    if compared:
        heading = "Compared" if len(mentions) == 1 else f"The {compared.subject.name} count compared"
        comparison = _compare_with_number(scene.count_union([compared.subject]), compared.number)
        sentences.append(f"{heading} with {compared.number}, {comparison}.")
    return " ".join(filter(None, sentences))


def _describe_count(mention: Mention, scene: Scene) -> str:
    count = scene.count_union([mention])
    details = []
    class_counts = scene.count_by_class(mention)
    if class_counts.keys() - {mention.name}:
        details += [format_count(*item) for item in class_counts.most_common(MAX_GROUP_CLASSES)]
        if len(class_counts) > MAX_GROUP_CLASSES:
            details.append("others")
    if doubtful_count := len(scene.get_doubtful_boxes(mention)):
        details.append(f"maybe {doubtful_count} more" if count else f"maybe {doubtful_count}")
    return format_count(mention.name, count) + (f" ({', '.join(details)})" if details else "")


def _find_half(kind: str, mention: Mention, scene: Scene) -> str | None:
    """Return the answer to the query `kind`, "position" or "height", or None if several boxes disagree on it."""
    result = Query(kind, (mention,)).compute_result(scene)
    return result.text if result.is_certain or scene.count_union([mention]) <= 1 else None


def _describe_position(mention: Mention, scene: Scene) -> list[str]:
    boxes = scene.get_boxes(mention)
    sentences = [f"{_format_values({'Present': len(boxes) > 0, 'absent': len(boxes) == 0})}."]
    for name, kind in (("Side", "position"), ("Height", "height")):
        if half := _find_half(kind, mention, scene):
            sentences.append(f"{name}: {half}.")
    if len(boxes):
        counts = {half: int(find_in_half(boxes, half).sum()) for half in HALVES}
        values = counts if len(boxes) > 1 else {half: count > 0 for half, count in counts.items()}
        sentences.append(f"Any {_format_values(values)}.")
    return sentences


def _describe_class(mention: Mention, scene: Scene) -> str:
    """Return the facts about one of several mentions, of which the others may be incidental ("on my phone")."""
    count = scene.count_union([mention])
    values = {"Count": count, "Present": "Yes" if count else "No", "Side": _find_half("position", mention, scene)}
    return " ".join(
        f"{format_fact_name(name, mention)}: {value}." for name, value in values.items() if value is not None
    )


def _compare_mentions(subject: Mention, reference: Mention, scene: Scene, with_counts: bool) -> str:
    """Compare the counts if `with_counts`, and state each relation that holds for at least one pair of boxes."""
    subjects = scene.get_boxes(subject)
    references = scene.get_boxes(reference)
    relations = {}
    if len(subjects) and len(references):
        for relation in RELATIONS:
            relations[relation.removesuffix("_of")] = bool(evaluate_relation(subjects, references, relation)[0].any())
    difference = len(subjects) - len(references) if with_counts else None
    return format_comparison(subject.name, reference.name, difference, relations)


def format_comparison(subject: str, reference: str, difference: int | None, relations: Mapping[str, bool]) -> str:
    """Return the sentence that compares two names. `difference` is that of their counts, or None to omit those."""
    values = {} if difference is None else {"more": difference > 0, "fewer": difference < 0, "equal": difference == 0}
    values |= relations
    extremes = ""
    if difference:
        majority, minority = (subject, reference) if difference > 0 else (reference, subject)
        extremes = f", most: {majority}, fewest: {minority}"
    return f"The {subject} against the {reference}, {_format_values(values)}{extremes}." if values else ""


def _compare_with_number(count: int, number: int) -> str:
    values = {
        "more": count > number,
        "fewer": count < number,
        "exactly": count == number,
        "at least": count >= number,
        "at most": count <= number,
    }
    return _format_values(values)


def describe_quotes(question: str, scene: Scene) -> str:
    """Return, for each quoted string in `question`, whether OCR read it and which similar text it read instead."""
    return " ".join(_describe_quote(quote, scene) for quote in find_quotes(question)[:MAX_QUOTES])


def _describe_quote(quote: str, scene: Scene) -> str:
    def format_text(text: str) -> str:
        return f'"{text[:MAX_READ_TEXT_LENGTH]}"'

    match = find_closest_text(scene, quote)
    is_read = match is not None and match.similarity == 1
    sentences = [f"Read: {format_text(match.text)}." if match and is_read else f"Not read: {format_text(quote)}."]
    affix_words = []
    for heading, is_prefix in (("Starts with it", True), ("Ends with it", False)):
        if words := find_words_with_affix(scene, quote, is_prefix)[:MAX_AFFIX_WORDS]:
            sentences.append(f"{heading}: {', '.join(map(format_text, words))}.")
            affix_words += words
    if match and not is_read and (match.may_be_misread or match.text not in affix_words):
        sentences.append(f"{'One letter off' if match.may_be_misread else 'Closest'}: {format_text(match.text)}.")
    return " ".join(sentences)
