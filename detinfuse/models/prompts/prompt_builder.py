"""Attaching detections to examples: cached boxes are thresholded, optionally perturbed, and formatted as text."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from detinfuse.config.components import ClassConfig
from detinfuse.config.detection import DetectionConfig, NoiseConfig
from detinfuse.config.extensions import get_class_identity
from detinfuse.data.detections import Detections
from detinfuse.data.examples import Example
from detinfuse.data.images import ImageInfo
from detinfuse.data.instructions import strip_instructions
from detinfuse.detection.factory import build_cached_detector
from detinfuse.models.evidence.citations import add_template_citation
from detinfuse.models.evidence.formatting import EVIDENCE_VERSION, describe_objects, describe_quotes
from detinfuse.models.evidence.image_comparison import describe_images
from detinfuse.models.evidence.vocabulary import ClassVocabulary, Mention, get_vocabulary
from detinfuse.models.prompts.format_factory import FORMAT_KEY, build_text_format
from detinfuse.models.prompts.formats import TextFormat, format_uncertain_objects
from detinfuse.models.prompts.numbered_images import merge_image_prompts
from detinfuse.models.prompts.prompt import Prompt, UnfilteredDetections
from detinfuse.utils import InputError
from detinfuse.utils.distributed import DistributedContext
from detinfuse.utils.timing import measure_stage

# The fields of `DetectionConfig` that are always part of the cache key.
HASHED_FIELDS = ("format", "maybe_above", "frame", "feeding", "max_tokens", "too_long")


def to_padded_frame(detections: Detections, image: ImageInfo) -> Detections:
    """Convert boxes from fractions of `image` to fractions of the padded square in which LLaVA centers it."""
    image_size = np.array([image.width, image.height] * 2)
    padded_size = max(image.width, image.height)
    boxes = (detections.boxes * image_size + (padded_size - image_size) // 2) / padded_size
    return Detections(detections.labels, detections.scores, boxes, detections.vectors)


def add_detection_noise(
    unfiltered: Detections, threshold: float, noise: NoiseConfig, rng: np.random.Generator
) -> Detections:
    """Apply `threshold` with random errors: drop boxes above it, keep boxes below it, and shift the result."""
    # This keeps all boxes, and sorts them by score.
    candidates = unfiltered.filter_by_score(-np.inf)
    keep_probabilities = np.where(candidates.scores > np.float32(threshold), 1 - noise.misses, noise.false_boxes)
    selected = candidates.select_rows(np.flatnonzero(rng.random(len(candidates)) < keep_probabilities))
    offsets = np.tile(rng.normal(0, noise.jitter, (len(selected), 2)), 2)
    return Detections(selected.labels, selected.scores, (selected.boxes + offsets).clip(0, 1), selected.vectors)


class DetectionPromptBuilder:
    """Builds prompts with the detectors and the text format of a config.

    Args:
        enabled: If False, there are no detectors, and prompts have no detections.

    Attributes:
        detectors: By kind of detection, "objects" or "texts".
        known_classes: Classes that the object detector is known to detect, so evidence may state their absence.
    """

    def __init__(self, config: DetectionConfig, enabled: bool = True) -> None:
        self.config = config
        self.text_format = build_text_format(config.format)
        self.known_classes: frozenset[str] = frozenset()
        detector_configs = config.get_detector_configs() if enabled else {}
        with_vectors = config.feeding != "text"
        self.detectors = {
            kind: build_cached_detector(detector, f"detection.{kind}", with_vectors, config.get_class_names(kind))
            for kind, detector in detector_configs.items()
        }

    def get_cache_key(self) -> dict[str, Any]:
        """Return everything that affects the prompts, except the training noise."""
        if not self.detectors:
            return {}
        key: dict[str, Any] = {}
        for kind, cached in self.detectors.items():
            key[kind] = cached.cache_key | {"threshold": cached.threshold, "phrases": cached.detector.phrases("")}
            if cached.class_names:
                key[kind]["class_names"] = sorted(cached.class_names.items())
        key |= {name: getattr(self.config, name) for name in HASHED_FIELDS}
        if isinstance(self.config.format, ClassConfig):
            key["format"] = get_class_identity(self.config.format, FORMAT_KEY)
        if self.config.evidence:
            key["evidence"] = EVIDENCE_VERSION
        if self.config.class_groups:
            key["class_groups"] = sorted(self.config.class_groups.items())
        return key

    def describe_detectors(self) -> dict[str, Any]:
        """Return each detector's class, pinned arguments and threshold, as a result file records them."""
        return {
            kind: {"class": cached.name, **cached.detector.pinned(), "threshold": cached.threshold}
            for kind, cached in self.detectors.items()
        }

    def populate_cache(
        self, examples: Iterable[Example], distributed: DistributedContext | None = None, keep_loaded: bool = False
    ) -> None:
        """Run each detector on the examples that are not in its cache.

        Args:
            keep_loaded: Keep the detectors' weights. By default they are freed, to leave memory for the VLM.
        """
        if not self.detectors:
            return
        requests = [(image, example.question_text) for example in examples for image in example.images]
        for kind, detector in self.detectors.items():
            with measure_stage(f"detecting {kind}"):
                detector.populate_cache(requests, distributed)
            if not keep_loaded:
                detector.unload_weights()

    def get_detection_key(self, example: Example) -> tuple[Any, ...]:
        """Return a key that is equal for examples with the same detections: the images and the detectors' phrases."""
        return example.images, *(cached.detector.phrases(example.question_text) for cached in self.detectors.values())

    def build_prompts(self, examples: Iterable[Example], noise_seed: list[int] | None = None) -> list[Prompt]:
        """Return a prompt for each example, after `populate_cache`. With `noise_seed`, apply `detection.noise`."""
        prompts_by_key: dict[Any, Prompt] = {}
        prompts = []
        for example in examples:
            key = self.get_detection_key(example)
            if key not in prompts_by_key:
                prompts_by_key[key] = self._build_prompt(example, noise_seed)
            prompt = prompts_by_key[key]._replace(example=example, encoding_cache={})
            if self.config.evidence:
                prompt = prompt._replace(evidence=self.build_evidence(prompt))
                # The templates and their citations are those of one image.
                has_citations = noise_seed and not example.extra_images
                prompt = prompt._replace(example=self._add_citations(prompt)) if has_citations else prompt
            prompts.append(prompt)
        return prompts

    def get_vocabulary(self, prompt: Prompt) -> ClassVocabulary:
        """Return the known classes, those that the detector lists, and those on the prompt's image at any score."""
        if "objects" not in prompt.unfiltered_detections:
            return get_vocabulary(())
        image_labels = prompt.unfiltered_detections["objects"].detections.labels
        labels = self.known_classes.union(self.detectors["objects"].labels, image_labels)
        return get_vocabulary(labels, self.config.class_groups)

    def find_mentions(self, prompt: Prompt) -> list[list[Mention]]:
        """Return the classes that each question mentions, or else those of the question or system text before it."""
        vocabulary = self.get_vocabulary(prompt)
        mentions = [vocabulary.find_mentions(prompt.example.system)]
        for question in prompt.example.turns[::2]:
            mentions.append(vocabulary.find_mentions(strip_instructions(question), mentions[-1]))
        return mentions[1:]

    def build_evidence(self, prompt: Prompt) -> tuple[str, ...]:
        """Return the evidence line of each question."""
        vocabulary = self.get_vocabulary(prompt)
        if prompt.image_prompts:
            image_scenes = [image_prompt.get_scenes() for image_prompt in prompt.image_prompts]
            return describe_images(prompt.get_image_references(), self.find_mentions(prompt), image_scenes, vocabulary)
        scenes = prompt.get_scenes()
        lines = []
        previous: list[Mention] = []
        for question, mentions in zip(prompt.example.turns[::2], self.find_mentions(prompt), strict=True):
            object_evidence = (
                describe_objects(question, mentions, scenes["objects"], vocabulary, previous) if mentions else ""
            )
            text_evidence = describe_quotes(question, scenes["texts"]) if "texts" in scenes else ""
            lines.append(f"{object_evidence} {text_evidence}".strip())
            previous = mentions
        return tuple(lines)

    def _add_citations(self, prompt: Prompt) -> Example:
        """Return a training example whose answers to templates cite their evidence, as the generated ones do."""
        turns = list(prompt.example.turns)
        vocabulary = self.get_vocabulary(prompt)
        for index in range(1, len(turns), 2):
            if prompt.evidence[index // 2]:
                turns[index] = add_template_citation(strip_instructions(turns[index - 1]), turns[index], vocabulary)
        return prompt.example._replace(turns=tuple(turns))

    def _build_prompt(self, example: Example, noise_seed: list[int] | None) -> Prompt:
        """Return the prompt without evidence, which all examples with the same detection key share."""
        image = example.image
        if not image:
            return Prompt(example, {}, {}, {})
        if example.extra_images and self.detectors:
            if self.config.feeding != "text":
                raise InputError(
                    f"{example.location}: the conversation has {len(example.images)} images, which needs "
                    f"detection.feeding: text (now {self.config.feeding})"
                )
            return merge_image_prompts(
                example, [self._build_prompt(part, noise_seed) for part in example.split_by_image()]
            )
        unfiltered_by_kind = {
            kind: UnfilteredDetections(cached.get_unfiltered_detections(image, example.question_text), cached.threshold)
            for kind, cached in self.detectors.items()
        }
        shorteners: dict[str, Callable[[int], str]] = {}
        prompt = Prompt(example, {}, {}, {}, shorteners, unfiltered_detections=unfiltered_by_kind)
        rng = None if noise_seed is None else np.random.default_rng([*noise_seed, int(image.digest, 16)])
        if rng and rng.random() < self.config.noise.dropout:
            return prompt

        for kind, (unfiltered, threshold) in unfiltered_by_kind.items():
            if rng:
                detections = add_detection_noise(unfiltered, threshold, self.config.noise, rng)
            else:
                detections = unfiltered.filter_by_score(threshold)
            prompt.detections[kind] = detections
            if self.config.frame == "padded":
                detections = to_padded_frame(detections, image)
                unfiltered = to_padded_frame(unfiltered, image)
            if detections and detections.vectors is not None:
                prompt.vectors[kind] = np.hstack([detections.vectors, detections.boxes])[: self.config.max_tokens]
                continue
            uncertain = self._select_uncertain(detections, unfiltered) if kind == "objects" else Detections()
            format_sentence = partial(_format_sentence, self.text_format, kind, detections, uncertain)
            sentence = format_sentence(None)
            if sentence:
                prompt.sentences[kind] = sentence
                if self.config.too_long == "shorten":
                    shorteners[kind] = format_sentence
        return prompt

    def _select_uncertain(self, detections: Detections, unfiltered: Detections) -> Detections:
        """Return the boxes above `detection.maybe_above` whose class is not among `detections`."""
        if self.config.maybe_above is None:
            return Detections()
        candidates = unfiltered.filter_by_score(self.config.maybe_above)
        detected_labels = set(detections.labels)
        indices = [index for index, label in enumerate(candidates.labels) if label not in detected_labels]
        return candidates.select_rows(indices)


def _format_sentence(
    text_format: TextFormat, kind: str, detections: Detections, uncertain: Detections, limit: int | None
) -> str:
    format_detections = text_format.format_objects if kind == "objects" else text_format.format_texts
    parts = []
    if detections:
        parts.append(format_detections(detections, limit))
    if uncertain:
        parts.append(format_uncertain_objects(uncertain))
    return " ".join(parts)
