"""Checks for settings that are valid separately but conflict with each other. They run before any model loads."""

from collections.abc import Iterator
from typing import NamedTuple

from detinfuse.config.schema import DVDET_CLASS_PATH, Config
from detinfuse.config.training import TrainingConfig
from detinfuse.utils import InputError
from detinfuse.utils.case_folding import get_class_key

# Unsupported arguments of Lightning's Trainer, and what to set instead of each.
REPLACED_TRAINER_ARGUMENTS = {
    "min_epochs": "training.epochs",
    "accumulate_grad_batches": "training.batch_size",
    "default_root_dir": "--out",
    "use_distributed_sampler": "trainer.devices",
    "barebones": "trainer.logger and trainer.enable_progress_bar to false",
    "overfit_batches": "trainer.max_steps",
    "limit_train_batches": "trainer.max_steps",
}


class Conflict(NamedTuple):
    """A conflict between settings. `key` is the dotted key whose file and line the error reports."""

    key: str
    message: str

    def to_error(self, origins: dict[str, str]) -> InputError:
        return InputError(f"{origins[self.key]}: {self.message}" if self.key in origins else self.message)


def validate_config(config: Config, origins: dict[str, str]) -> None:
    """Raise `InputError` for the first conflict in `config`, with the location of its setting from `origins`."""
    conflicts = [
        *_iter_trainer_conflicts(config),
        *_iter_batch_limit_conflicts(config),
        *_iter_optimization_conflicts(config),
        *_iter_feeding_conflicts(config),
        *_iter_predictor_conflicts(config),
        *_iter_stage_conflicts(config),
        *_iter_training_conflicts(config),
        *_iter_class_split_conflicts(config),
        *_iter_dvdet_conflicts(config),
    ]
    if conflicts:
        raise conflicts[0].to_error(origins)


def _iter_trainer_conflicts(config: Config) -> Iterator[Conflict]:
    for name in config.trainer:
        if replacement := REPLACED_TRAINER_ARGUMENTS.get(name):
            yield Conflict(f"trainer.{name}", f"trainer.{name} is not supported. Set {replacement}")
    if config.trainer.get("gradient_clip_algorithm") not in (None, "norm"):
        key = "trainer.gradient_clip_algorithm"
        yield Conflict(key, f"{key} supports only norm, with trainer.gradient_clip_val or training.max_grad_norm")
    if config.ckpt_path and not config.training:
        yield Conflict(
            "ckpt_path",
            "ckpt_path is only for `fit` and `validate`, with a recipe that has a training section. "
            "`fit --ckpt_path` saves a run that the other commands load",
        )


def _iter_batch_limit_conflicts(config: Config) -> Iterator[Conflict]:
    for name in ("limit_val_batches", "limit_test_batches"):
        key = f"trainer.{name}"
        limit = config.get_batch_limit(name)
        if limit is None:
            continue
        if type(limit) not in (int, float) or not limit >= 0 or (isinstance(limit, float) and limit > 1):
            yield Conflict(key, f"{key} must be a count or a fraction from 0.0 to 1.0, not {limit!r}")
        elif limit and config.testing.limit not in (None, limit):
            yield Conflict(key, f"{key} is {limit}, but testing.limit is {config.testing.limit}. Set only one of them")
    if config.trainer.get("limit_val_batches") == 0 and config.training and config.training.keep_best:
        key = "trainer.limit_val_batches"
        yield Conflict(key, f"{key} 0 disables the validation that training.keep_best needs")


def _iter_optimization_conflicts(config: Config) -> Iterator[Conflict]:
    for name, stage in config.get_stages().items():
        optimizer_arguments = stage.optimizer.init_args if stage.optimizer else {}
        if "lr" in optimizer_arguments:
            key = f"{name}.optimizer.init_args.lr"
            rate_keys = "dvdet.lr and dvdet.heads.lr" if config.dvdet else f"{name}.lora_lr and {name}.projector_lr"
            yield Conflict(key, f"{key} conflicts with {rate_keys}, which set each parameter group's rate. Use those")
        if stage.weight_decay and "weight_decay" in optimizer_arguments:
            key = f"{name}.optimizer.init_args.weight_decay"
            yield Conflict(key, f"{key} conflicts with {name}.weight_decay {stage.weight_decay}. Set only one of them")
        if stage.lr_scheduler and stage.warmup not in (0, TrainingConfig.warmup):
            key = f"{name}.warmup"
            yield Conflict(key, f"{key} is {stage.warmup}, but {name}.lr_scheduler replaces the warmup. Set only one")


def _iter_feeding_conflicts(config: Config) -> Iterator[Conflict]:
    detection = config.detection
    if detection.feeding == "text":
        return
    key = "detection.feeding"
    if not (detection.get_detector_configs() and detection.in_training):
        yield Conflict(key, f"{key} {detection.feeding} needs a detector, and detection.in_training true")
    if not (config.training or config.model.adapter):
        yield Conflict(key, f"{key} {detection.feeding} adds new layers, so it needs training or model.adapter")
    if detection.format != "paper":
        yield Conflict("detection.format", f"detection.format has no effect unless {key} is text")
    if detection.maybe_above is not None:
        yield Conflict("detection.maybe_above", f"detection.maybe_above has no effect unless {key} is text")


def _iter_predictor_conflicts(config: Config) -> Iterator[Conflict]:
    model = config.model
    if model.format == "gguf":
        if config.get_stages() or model.adapter or model.vision_tower or model.quantization or not model.shared_prefix:
            yield Conflict(
                "model.format",
                "a model of model.format gguf cannot have training, model.adapter, model.vision_tower, "
                "model.quantization or model.shared_prefix false",
            )
    elif model.endpoint.url:
        key = "model.endpoint.url"
        if config.get_stages() or model.adapter or model.vision_tower:
            yield Conflict(key, f"a model at {key} cannot have training, model.adapter or model.vision_tower")
        if model.short_instruction not in (None, "auto") or model.tiles > 1:
            yield Conflict(key, f"a model at {key} supports neither model.short_instruction nor model.tiles")
    has_test_detections = config.detection.get_detector_configs() and config.detection.in_testing
    if config.testing.answer_with == "detector" and not has_test_detections:
        key = "testing.answer_with"
        yield Conflict(key, f"{key} detector needs a detector, and detection.in_testing true")


def _has_untrained_projector(config: Config) -> bool:
    return bool(config.model.vision_tower and not config.model.adapter)


def _iter_stage_conflicts(config: Config) -> Iterator[Conflict]:
    # A detector is validated on a fraction of its training images, without `training.validation`.
    validates_detector = config.dvdet and config.dvdet.validation_fraction
    for name, stage in config.get_stages().items():
        if stage.validation and config.uses_fsdp:
            key = f"{name}.validation"
            yield Conflict(key, f"{key} cannot run under trainer.strategy fsdp. Run `test` after `fit` instead")
        if stage.keep_best and not (name == "training" and (stage.validation or validates_detector)):
            key = f"{name}.keep_best"
            yield Conflict(key, f"{key} is supported only in the stage `training`, and needs training.validation")
        if not (stage.lora_lr or stage.projector_lr):
            key = f"{name}.lora_lr"
            yield Conflict(key, f"{key} and {name}.projector_lr are both null, so no parameter would be trained")
        if stage.rehearsal and (config.dvdet or config.pretraining or _has_untrained_projector(config)):
            key = f"{name}.rehearsal"
            yield Conflict(
                key,
                f"{key} needs a model that answers questions before training. It cannot be combined with dvdet, "
                "pretraining, or a model.vision_tower without model.adapter",
            )


def _iter_training_conflicts(config: Config) -> Iterator[Conflict]:
    trains_projector = any(stage.projector_lr for stage in config.get_stages().values())
    trains_more_than_lora = config.detection.feeding != "text" or config.model.vision_tower or trains_projector
    if config.arbiter and (trains_more_than_lora or config.pretraining or config.dvdet):
        yield Conflict(
            "arbiter",
            "arbiter needs a pretrained vision-language model that is fine-tuned only with LoRA, with "
            "detection.feeding text. Set --arbiter null",
        )
    if config.pretraining and not config.training:
        yield Conflict("pretraining", "pretraining is the first of two stages, so training must be set too")
    if _has_untrained_projector(config) and not trains_projector:
        key = "model.vision_tower"
        yield Conflict(key, f"{key} gets a randomly initialized projector, but no stage sets projector_lr")


def _iter_class_split_conflicts(config: Config) -> Iterator[Conflict]:
    split = config.ov_coco.get_configured_split()
    base_keys = set(map(get_class_key, split.base))
    if duplicates := [name for name in split.novel if get_class_key(name) in base_keys]:
        key = "ov_coco.novel_classes"
        yield Conflict(key, f"{', '.join(duplicates)} is in both ov_coco.base_classes and {key}")


def _iter_dvdet_conflicts(config: Config) -> Iterator[Conflict]:
    dvdet = config.dvdet
    if not dvdet:
        return
    detector = config.detection.objects
    if not detector or detector.class_path != DVDET_CLASS_PATH:
        yield Conflict("dvdet", f"dvdet needs detection.objects.class_path {DVDET_CLASS_PATH}. Use dvdet.yaml as base")
        return
    if config.pretraining or config.uses_fsdp or (config.training and config.training.validation):
        yield Conflict("dvdet", "dvdet does not support pretraining, training.validation or trainer.strategy fsdp")
    if config.training and detector.init_args.get("run"):
        yield Conflict("dvdet", "dvdet training starts from dvdet.host, so unset detection.objects.init_args.run")
    if config.training and not (dvdet.lr or dvdet.heads):
        yield Conflict("dvdet.lr", "dvdet.lr and dvdet.heads are both null, so no parameter would be trained")
    if dvdet.heads and dvdet.host.proposals:
        key = "dvdet.host.proposals"
        yield Conflict(key, f"dvdet.heads trains OWL-ViT's own box head, so {key} must be null")
    if dvdet.heads and dvdet.min_gain is not None:
        yield Conflict("dvdet.min_gain", "dvdet.min_gain does not support dvdet.heads, so it must be null")
