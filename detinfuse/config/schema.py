"""The config schema: the root of all settings. `--help` prints these docstrings."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from detinfuse.config.benchmarks import BenchmarkConfig
from detinfuse.config.detection import DetectionConfig
from detinfuse.config.dvdet import DvdetConfig
from detinfuse.config.fields import STRICT
from detinfuse.config.model import ModelConfig
from detinfuse.config.ov_coco import OvCocoConfig
from detinfuse.config.training import TrainingConfig
from detinfuse.utils.nested import replace_nested

DVDET_CLASS_PATH = "detinfuse.detection.Dvdet"
TRANSFORMERS_DETECTOR_CLASS_PATH = "detinfuse.detection.TransformersDetector"


@dataclass(config=STRICT, frozen=True)
class TestingConfig(BenchmarkConfig):
    """Evaluation on benchmarks, with greedy decoding.

    Args:
        benchmarks: The benchmarks, each as NAME[=PATH]. `--benchmark` sets this.
        max_new_tokens: The maximum number of tokens in an answer. null is each benchmark's default.
        batch_tokens: The approximate number of tokens in one batch. It limits memory use, and changes no fp32 answer.
        answer_with: detector is a baseline without a language model, which answers from the detections where it can.
    """

    benchmarks: list[str] = dataclasses.field(default_factory=list)
    max_new_tokens: PositiveInt | None = None
    batch_tokens: PositiveInt = 4096
    answer_with: Literal["model", "detector"] = "model"


@dataclass(config=STRICT, frozen=True)
class ArbiterConfig:
    """Answer selection among the detections, the fine-tuned model and the base model, learned on held-out images.

    Args:
        held_back: The fraction of the training images that is held out from fine-tuning.
        most_photos: The maximum number of held-out images.
    """

    held_back: Annotated[float, Field(ge=0, le=0.5)] = 0.2
    most_photos: NonNegativeInt = 500


@dataclass(config=STRICT, frozen=True)
class Config:
    """All settings of a command.

    Args:
        seed: The seed of weight initialization, data order and dropout.
        data_root: The directory in which the shipped recipes expect their data, in LLaVA's layout.
        workers: The number of data loader processes per rank. null is 0 on a CPU and 4 on a GPU.
        feature_store_gb: The maximum size of the cached vision features, in GB.
        pretraining: A first training stage, which trains the projector on captions, as RBI does.
        arbiter: Answer from the detections or with the base model where they are more accurate. null always uses the
            fine-tuned model.
        dvdet: If set, `fit` trains the DVDet detector instead of a vision-language model.
        trainer: Arguments of Lightning's Trainer, such as devices, num_nodes and max_steps.
        ckpt_path: A Lightning checkpoint, which `fit` continues from and `validate` scores.
    """

    seed: NonNegativeInt = 0
    data_root: str = "data"
    workers: NonNegativeInt | None = None
    feature_store_gb: NonNegativeFloat = 5.0
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    detection: DetectionConfig = dataclasses.field(default_factory=DetectionConfig)
    pretraining: TrainingConfig | None = None
    training: TrainingConfig | None = None
    testing: TestingConfig = dataclasses.field(default_factory=TestingConfig)
    arbiter: ArbiterConfig | None = None
    dvdet: DvdetConfig | None = None
    ov_coco: OvCocoConfig = dataclasses.field(default_factory=OvCocoConfig)
    trainer: dict[str, Any] = dataclasses.field(default_factory=dict)
    ckpt_path: str | None = None

    @property
    def loads_weights(self) -> bool:
        """Whether a local vision-language model answers, and not an endpoint or the detector."""
        return not self.model.endpoint.url and self.testing.answer_with == "model"

    @property
    def tokenizes_prompts(self) -> bool:
        """Whether the model that answers has its tokenizer and other metadata here, as a GGUF export also does."""
        return self.loads_weights or (self.model.format == "gguf" and self.testing.answer_with == "model")

    @property
    def uses_fsdp(self) -> bool:
        return self.trainer.get("strategy") == "fsdp"

    @property
    def run_key(self) -> str:
        """The dotted key of the setting that loads a run that was trained with this config."""
        return "detection.objects.init_args.run" if self.dvdet else "model.adapter"

    def with_dvdet_arguments(self) -> "Config":
        """Return this config with its `dvdet` section copied into the arguments of its object detector, if a DVDet."""
        detector = self.detection.objects
        if not (self.dvdet and detector and detector.class_path == DVDET_CLASS_PATH):
            return self
        init_args: dict[str, Any] = {}
        classes = self.ov_coco.get_configured_split().classes
        has_default_classes = classes == OvCocoConfig().get_configured_split().classes
        # A trained detector takes its classes from its run, and one in training from its labels.
        if not (has_default_classes or self.training or detector.init_args.get("run")):
            init_args["classes"] = classes
        init_args.update(detector.init_args)
        init_args.update(settings=dataclasses.asdict(self.dvdet), feature_store_gb=self.feature_store_gb)
        return replace_nested(self, {"detection.objects.init_args": init_args})

    def with_fp32(self) -> "Config":
        """Return this config with the model and the object detector in fp32, unless `model.precision` is bf16."""
        if self.model.precision == "bf16":
            return self
        changes: dict[str, Any] = {"model.precision": "fp32"}
        detector = self.detection.objects
        if detector and detector.class_path == TRANSFORMERS_DETECTOR_CLASS_PATH:
            # The detector's default precision is fp32.
            init_args = {name: value for name, value in detector.init_args.items() if name != "precision"}
            changes["detection.objects.init_args"] = init_args
        return replace_nested(self, changes)

    def get_batch_limit(self, name: str) -> float | None:
        """Return the Trainer's `limit_val_batches` or `limit_test_batches`, or None if it limits nothing."""
        limit = self.trainer.get(name)
        # The integer 1 is one batch, and the float 1.0 is all of them.
        return None if isinstance(limit, float) and limit == 1 else limit

    def with_batch_limit(self, name: str) -> "Config":
        """Return this config with `get_batch_limit(name)` as its `testing.limit`, so that scores are marked partial.

        The limit counts images, because the size of a batch depends on the memory settings.
        """
        limit = self.get_batch_limit(name)
        return replace_nested(self, {"testing.limit": limit}) if limit else self

    def count_evidence_examples(self) -> int:
        """Return `training.evidence_examples`, or 0 if training prompts have no evidence, as in a control."""
        has_evidence = self.detection.evidence and self.detection.in_training and self.detection.get_detector_configs()
        return self.training.evidence_examples if self.training and has_evidence else 0

    def get_stages(self) -> dict[str, TrainingConfig]:
        """Return the training stages that are set, by name and in the order in which they run."""
        stages = {"pretraining": self.pretraining, "training": self.training}
        return {name: stage for name, stage in stages.items() if stage}
