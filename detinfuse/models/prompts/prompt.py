"""`Prompt`: an example with its detections, before it is tokenized."""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from detinfuse.data.detections import Detections
from detinfuse.data.examples import Example
from detinfuse.data.instructions import strip_instructions
from detinfuse.models.evidence.image_references import ImageReferences, find_image_references
from detinfuse.models.evidence.scene import Scene
from detinfuse.models.prompts.token_statistics import DETECTION_KINDS


class UnfilteredDetections(NamedTuple):
    """A detector's output at all scores, and the score threshold above which a box enters the prompt."""

    detections: Detections
    threshold: float


class CachedEncoding(NamedTuple):
    """A prompt's tokens, and the values of its fields after it was fitted to the length limits."""

    input_ids: np.ndarray
    loss_mask: np.ndarray
    sentences: dict[str, str]
    evidence: tuple[str, ...]
    token_counts: Mapping[str, int]


class Prompt(NamedTuple):
    """An example with its detections. The first mappings are by kind of detection: "objects", then "texts".

    Attributes:
        detections: The boxes above the threshold, in the coordinate frame of the upright image.
        sentences: Their text, if detections are fed as text.
        vectors: Shape (boxes, vector size + 4), if detections are fed as vectors.
        shorteners: Each formats its sentence with at most a given number of positions per class, or of texts.
            A sentence without a shortener is dropped if it is too long.
        token_counts: After tokenization, each sentence's length, and the nonzero counts of `TRUNCATION_KEYS`.
        unfiltered_detections: The detections at all scores and without noise, for evidence and detector-only answers.
        evidence: With `detection.evidence`, one line of facts for each question. A line may be empty.
        encoding_cache: The results of `Packer.encode_prompt`, so that a prompt is tokenized once. None disables it.
            Copies made with `_replace` share it, and its keys include `get_content_key`, so no entry becomes stale.
        image_prompts: With several images, the prompt of each. `sentences` then has their text under their numbers,
            `detections` the first image's boxes, and `unfiltered_detections` the boxes of all, which are only counted.
    """

    example: Example
    detections: dict[str, Detections]
    sentences: dict[str, str]
    vectors: dict[str, np.ndarray]
    shorteners: Mapping[str, Callable[[int], str]] = {}
    token_counts: Mapping[str, int] = {}
    unfiltered_detections: Mapping[str, UnfilteredDetections] = {}
    evidence: tuple[str, ...] = ()
    encoding_cache: dict[Hashable, CachedEncoding] | None = None
    image_prompts: tuple["Prompt", ...] = ()

    @property
    def detection_text(self) -> str:
        return "\n".join(self.sentences.values())

    @property
    def last_evidence(self) -> str:
        return self.evidence[-1] if self.evidence else ""

    def get_content_key(self) -> Hashable:
        """Return a key of the fields that determine this prompt's tokens."""
        vector_counts = tuple(map(len, self.vectors.values()))
        return self.example, tuple(self.sentences.items()), tuple(self.shorteners), vector_counts, self.evidence

    def get_boxes(self) -> dict[str, Detections]:
        """Return `detections`, with no boxes for a kind that has no detector."""
        return {kind: self.detections.get(kind, Detections()) for kind in DETECTION_KINDS}

    def get_scenes(self) -> dict[str, Scene]:
        return {kind: Scene(*unfiltered) for kind, unfiltered in self.unfiltered_detections.items()}

    def get_image_references(self) -> list[ImageReferences]:
        """Return the images that each question refers to."""
        questions = list(map(strip_instructions, self.example.turns[::2]))
        return find_image_references(questions, len(self.example.images))

    def build_turns(self, escape_evidence: Callable[[str], str] = str) -> list[str]:
        """Return the turns as the model reads them: the system text first, and each question after its evidence."""
        turns = list(self.example.turns)
        for index, evidence in enumerate(self.evidence):
            if evidence:
                turns[2 * index] = f"{escape_evidence(evidence)}\n{turns[2 * index]}"
        if self.example.system and turns:
            turns[0] = f"{self.example.system}\n{turns[0]}"
        return turns
