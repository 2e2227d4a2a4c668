"""The evidence of a conversation with several images.

A question on one of the images gets that image's usual line. Any other gets the count in each image, and the images
are compared as two classes are, so that a model that was fine-tuned on single images can cite "most: image 2".
"""

from collections.abc import Mapping, Sequence

from detinfuse.models.evidence.compared_numbers import find_compared_number
from detinfuse.models.evidence.formatting import describe_objects, describe_quotes, format_comparison
from detinfuse.models.evidence.image_queries import ImageQuery, format_image_names
from detinfuse.models.evidence.image_references import ImageReferences
from detinfuse.models.evidence.scene import Scene, format_count
from detinfuse.models.evidence.vocabulary import ClassVocabulary, Mention


def describe_images(
    all_references: Sequence[ImageReferences],
    all_mentions: Sequence[Sequence[Mention]],
    image_scenes: Sequence[Mapping[str, Scene]],
    vocabulary: ClassVocabulary,
) -> tuple[str, ...]:
    """Return the evidence line of each question, given its references and mentions.

    Args:
        image_scenes: For each image, its scenes by kind of detection.
    """
    lines = []
    for references, mentions in zip(all_references, all_mentions, strict=True):
        question = references.single_image_question
        sentences = []
        indices = _select_images(references, len(image_scenes))
        if mentions and references.scope is not None:
            sentences.append(
                describe_objects(question, mentions, image_scenes[references.scope]["objects"], vocabulary)
            )
        elif mentions:
            object_scenes = [scenes["objects"] for scenes in image_scenes]
            sentences.append(_describe_counts(mentions, indices, object_scenes))
            # In "more than 3 dogs" and "more dogs than cats", "more" does not compare the images.
            if len(mentions) == 1 and not find_compared_number(question, mentions, vocabulary):
                sentences.append(_compare_images(mentions[0], indices, object_scenes))
        if "texts" in image_scenes[0]:
            for index in indices:
                if text_evidence := describe_quotes(question, image_scenes[index]["texts"]):
                    sentences.append(f"In {format_image_names([index])}: {text_evidence}")
        lines.append(" ".join(filter(None, sentences)))
    return tuple(lines)


def _select_images(references: ImageReferences, image_count: int) -> list[int]:
    """Return the indices of the images to describe. The subject of a comparison is first."""
    if references.scope is not None:
        return [references.scope]
    named_indices = [index for index in references.named_indices if 0 <= index < image_count]
    if len(named_indices) > 1:
        return named_indices
    attached_indices = [index for index in references.attached_indices if 0 <= index < image_count]
    return list(dict.fromkeys([*named_indices, *attached_indices, *range(image_count)]))


def _describe_counts(mentions: Sequence[Mention], indices: Sequence[int], scenes: Sequence[Scene]) -> str:
    """Return each mention's total, with its count in each image in parentheses, as a group has its classes."""
    descriptions = []
    for mention in mentions:
        counts = {format_image_names([index]): scenes[index].count_union([mention]) for index in indices}
        details = ", ".join(f"{format_count(mention.name, count)} in {name}" for name, count in counts.items())
        descriptions.append(f"{format_count(mention.name, sum(counts.values()))} ({details})")
    return f"Found: {', '.join(descriptions)}."


def _compare_images(mention: Mention, indices: Sequence[int], scenes: Sequence[Scene]) -> str:
    counts = [scenes[index].count_union([mention]) for index in indices]
    if len(indices) == 2:
        subject, reference = (format_image_names([index]) for index in indices)
        return format_comparison(subject, reference, counts[0] - counts[1], relations={})
    if len(set(counts)) == 1:
        return ""
    extremes = [
        f"{kind}: {ImageQuery(kind, mention, tuple(indices)).compute_answer(scenes).lower()}"
        for kind in ("most", "fewest")
    ]
    return f"Of the images, {', '.join(extremes)}."
