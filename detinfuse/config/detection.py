"""The `detection` section of the config."""

import dataclasses
from typing import Any, Literal

from pydantic import PositiveInt, TypeAdapter, field_validator
from pydantic.dataclasses import dataclass

from detinfuse.config.components import ClassConfig, DetectorConfig
from detinfuse.config.fields import STRICT, Proportion

FormatName = Literal["paper", "raw", "compact"]


@dataclass(config=STRICT, frozen=True)
class NoiseConfig:
    """Noise on the detections during training, which makes the model robust to detector errors.

    Args:
        dropout: The fraction of the images whose detections are all removed.
        misses: The fraction of the boxes that are removed.
        false_boxes: The fraction of the boxes below the threshold that are added.
        jitter: The standard deviation of each box's random shift, as a fraction of the image size.
    """

    dropout: Proportion = 0.0
    misses: Proportion = 0.0
    false_boxes: Proportion = 0.0
    jitter: Proportion = 0.0


@dataclass(config=STRICT, frozen=True)
class DetectionConfig:
    """The detectors, and how their output is added to the prompt.

    Args:
        objects: The object detector, or null.
        texts: The OCR model, or null.
        class_names: Renames classes in box labels and in the detection text, such as {RBC: red blood cell}.
        class_groups: Names for sets of classes, such as {vehicle: [car, bus]}, which questions can then use.
        evidence: Insert facts about the classes and quoted words that a question mentions before that question.
        in_training: Whether training prompts include detections. false gives the control.
        in_testing: Whether test prompts include detections.
        format: The paper's text format, the detectors' raw output, or a compact text with positions in words. For
            your own, set class_path to a subclass of `detinfuse.TextFormat`.
        maybe_above: A class whose best box scores between this value and the threshold is listed as "maybe".
        frame: Coordinates are relative to the upright image, or to the square that the image is padded to.
        feeding: The model receives detections as text, or as output vectors through an MLP or cross-attention layers.
        max_tokens: The maximum number of tokens in one detector's sentence.
        too_long: For a sentence that does not fit, shorten removes positions and keeps the counts, and drop removes
            the sentence, as in the paper.
    """

    objects: DetectorConfig | None = None
    texts: DetectorConfig | None = None
    class_names: dict[str, str] = dataclasses.field(default_factory=dict)
    class_groups: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    evidence: bool = False
    in_training: bool = True
    in_testing: bool = True
    format: FormatName | ClassConfig = "paper"
    maybe_above: Proportion | None = None
    frame: Literal["image", "padded"] = "image"
    feeding: Literal["text", "mlp", "cross_attention"] = "text"
    max_tokens: PositiveInt = 1024
    too_long: Literal["shorten", "drop"] = "shorten"
    noise: NoiseConfig = dataclasses.field(default_factory=NoiseConfig)

    @field_validator("format", mode="before")
    @classmethod
    def _validate_format(cls, value: object) -> object:
        """Select the union's member here. Pydantic would report a mapping's error as an invalid format name."""
        member_type: Any = ClassConfig if isinstance(value, dict | ClassConfig) else FormatName
        return TypeAdapter(member_type).validate_python(value)

    def get_class_names(self, kind: str) -> dict[str, str]:
        """Return the renaming for the detector `kind`, "objects" or "texts". OCR output is never renamed."""
        return self.class_names if kind == "objects" else {}

    def get_detector_configs(self) -> dict[str, DetectorConfig]:
        """Return the detectors that are set, by kind: "objects" and "texts"."""
        detectors = {"objects": self.objects, "texts": self.texts}
        return {kind: detector for kind, detector in detectors.items() if detector}
