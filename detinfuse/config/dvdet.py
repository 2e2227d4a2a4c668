"""DVDet's settings. Its data, epochs and batch size, in images or views, are in the `training` section."""

import dataclasses
import math
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from detinfuse.config.components import DetectorConfig, EndpointConfig
from detinfuse.config.fields import STRICT, Proportion, declare_added_field


@dataclass(config=STRICT, frozen=True)
class HostConfig:
    """The frozen base detector and its text encoder.

    Args:
        model: A hub ID or a directory: a CLIP or SigLIP model with `proposals`, or an OWL-ViT model without.
        revision: The hub commit. A run records the one that it used.
        proposals: The detector whose boxes `model` classifies. Its labels are ignored.
        open_set_model: An OWL-ViT model. It proposes the boxes instead, if a class is not a label of `proposals`.
        has_background_classes: The other labels of `proposals` are classes too, whose boxes are discarded.
        crop_size: Each proposal is also cropped, resized to this many pixels and encoded. null uses only the RoI
            features of the whole image, which is faster.
    """

    model: str = "google/owlvit-base-patch32"
    revision: str | None = None
    proposals: DetectorConfig | None = None
    open_set_model: str | None = declare_added_field(None)
    has_background_classes: bool = declare_added_field(False)
    crop_size: Annotated[PositiveInt, Field(le=1024)] | None = declare_added_field(None)


@dataclass(config=STRICT, frozen=True)
class DescriptorGeneratorConfig:
    """The language model that generates descriptors.

    Args:
        name: A hub ID or a directory. With `endpoint.url`, the model's name on that server.
        revision: The hub commit. A run records the one that it used.
        max_new_tokens: The maximum number of tokens in one response.
    """

    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: str | None = None
    max_new_tokens: PositiveInt = 128
    endpoint: EndpointConfig = dataclasses.field(default_factory=EndpointConfig)


@dataclass(config=STRICT, frozen=True)
class HeadConfig:
    """Fine-tuning of OWL-ViT's class and box heads and of one vector per class, with a frozen vision encoder.

    Args:
        lr: The peak learning rate of the heads.
        vector_lr: The peak learning rate of the class vectors and the layer norms.
        tiles: Also train on and detect in four tiles of each image. This finds smaller objects, and takes three times
            as long.
        view_tolerance: After training, the detector keeps the fewest views whose validation AP50 is within this many
            points of the best. null keeps all views, as do fewer than 20 validation images.
        held_back: The fraction of the training images that is held out to select the threshold and the best weights.
        test_share: The fraction of the images that is reserved for testing, if the labels have no test split.
            `prepare --boxes` reserves the same images.
        precision: auto is bf16 on a GPU or CPU that supports it, and otherwise fp32.
    """

    lr: PositiveFloat = 3e-4
    vector_lr: PositiveFloat = 1e-3
    tiles: bool = True
    view_tolerance: NonNegativeFloat | None = declare_added_field(1.0)
    held_back: Annotated[float, Field(gt=0, lt=1)] = 0.12
    test_share: Annotated[float, Field(ge=0, lt=1)] = 0.2
    precision: Literal["auto", "fp32", "bf16"] = "auto"


@dataclass(config=STRICT, frozen=True)
class DvdetConfig:
    """DVDet, a detector that scores each region against text descriptors of each class.

    Args:
        descriptors: A YAML file with each class's initial descriptors. null generates them with `language_model`.
        top_n: A proposal's class score uses this many of the class's descriptors, those most similar to it. 0 uses
            only the class names.
        name_weight: The weight of the class name in a class's score. The paper's formula has 0.
        temperature: The host's logits are divided by this.
        classes_per_box: Without `heads`, a proposal is a detection of this many classes. Those after the best one get
            half their score.
        margin: The context prompt's input is each proposal enlarged by this many pixels on each side.
        lr: The context prompt's peak learning rate. null disables the context prompt.
        hard_negatives: The number of unmatched proposals per image that the context prompt learns as background. They
            can show objects of novel classes.
        held_back: Without `heads`, the fraction of the training images that is held out to compare the result with
            the untrained base detector. null holds out none.
        heads: Also fine-tune the base detector's heads, as own_detector.yaml does.
        update_steps: The number of optimizer steps between descriptor updates. null disables the updates.
        max_updates: A longer run has more steps between updates, so that it has at most this many. null is no limit.
        keep: An update keeps this many descriptors of each class, those that were selected most often.
        min_gain: An update adds a descriptor only if it lowers the summed cross-entropy of the training boxes by more
            than this. null adds every generated descriptor, as in the paper.
        confusing_classes: An update's prompt lists this many of the classes that a class is most often confused with.
        merge_above: A new descriptor is merged into an existing one if their similarity exceeds this (γ). null
            disables merging.
        merge_weight: The weight of the new descriptor in a merge (α).
    """

    host: HostConfig = dataclasses.field(default_factory=HostConfig)
    descriptors: str | None = None
    top_n: Annotated[NonNegativeInt, Field(le=100)] = 5
    name_weight: Proportion = 0.0
    temperature: PositiveFloat = declare_added_field(1.0)
    classes_per_box: PositiveInt = declare_added_field(1)
    margin: NonNegativeFloat = 20.0
    lr: PositiveFloat | None = 1e-5
    hard_negatives: NonNegativeInt = declare_added_field(16)
    held_back: Annotated[float, Field(gt=0, lt=1)] | None = declare_added_field(None)
    heads: HeadConfig | None = None
    update_steps: PositiveInt | None = 200
    max_updates: PositiveInt | None = declare_added_field(None)
    keep: PositiveInt = 5
    min_gain: NonNegativeFloat | None = declare_added_field(None)
    confusing_classes: PositiveInt = 3
    merge_above: Proportion | None = 0.95
    merge_weight: Proportion = 0.5
    language_model: DescriptorGeneratorConfig = dataclasses.field(default_factory=DescriptorGeneratorConfig)

    def list_update_steps(self, total_steps: int) -> range:
        """Return the steps that an update follows. After the last, new descriptors would never be trained on."""
        if not (self.top_n and self.update_steps):
            return range(0)
        min_interval = math.ceil(total_steps / (self.max_updates + 1)) if self.max_updates else 0
        interval = max(self.update_steps, min_interval)
        return range(interval, total_steps, interval)

    @property
    def validation_fraction(self) -> float | None:
        return self.heads.held_back if self.heads else self.held_back

    @property
    def updates_descriptors(self) -> bool:
        return bool(self.top_n and self.update_steps)
