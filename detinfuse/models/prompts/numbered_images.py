"""Merging the prompts of several images into one, in which each image's detection text follows its number."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from detinfuse.data.detections import Detections
from detinfuse.data.examples import Example
from detinfuse.models.prompts.prompt import Prompt, UnfilteredDetections


def merge_image_prompts(example: Example, image_prompts: Sequence[Prompt]) -> Prompt:
    """Return the prompt of `example`, given the prompt of each of its images."""
    sentences = {}
    shorteners: dict[str, Callable[[int], str]] = {}
    unfiltered_by_kind = {}
    for kind, (_, threshold) in image_prompts[0].unfiltered_detections.items():
        parts = [prompt.unfiltered_detections[kind].detections for prompt in image_prompts]
        unfiltered_by_kind[kind] = UnfilteredDetections(_concatenate_detections(parts), threshold)
        if any(kind in prompt.sentences for prompt in image_prompts):
            sentences[kind] = _format_numbered_sentences(image_prompts, kind, None)
        if any(kind in prompt.shorteners for prompt in image_prompts):
            shorteners[kind] = partial(_format_numbered_sentences, image_prompts, kind)
    return Prompt(
        example,
        image_prompts[0].detections,
        sentences,
        vectors={},
        shorteners=shorteners,
        unfiltered_detections=unfiltered_by_kind,
        image_prompts=tuple(image_prompts),
    )


def _concatenate_detections(parts: Sequence[Detections]) -> Detections:
    labels = [label for part in parts for label in part.labels]
    return Detections(labels, np.hstack([part.scores for part in parts]), np.vstack([part.boxes for part in parts]))


def _format_numbered_sentences(image_prompts: Sequence[Prompt], kind: str, limit: int | None) -> str:
    """Return a line for each image that has a sentence of `kind`. `limit` is the argument of their shorteners."""
    return "\n".join(
        f"Image {number}: {prompt.sentences[kind] if limit is None else prompt.shorteners[kind](limit)}"
        for number, prompt in enumerate(image_prompts, 1)
        if kind in prompt.sentences
    )
