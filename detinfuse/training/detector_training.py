"""`fit` for a detector: its DataModule, the run's identity, the training and the saved files."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import yaml
from lightning.pytorch import Callback

from detinfuse.benchmarks import BOXES
from detinfuse.benchmarks.box_datasets import ClassSplitDataset, DetectorTrainingData
from detinfuse.callbacks.box_scores import BoxScore
from detinfuse.config.fields import to_identity
from detinfuse.config.schema import Config
from detinfuse.config.sources import escape_interpolation
from detinfuse.data.annotations.image_hashes import TEST_SPLIT, collect_hashes, save_image_hashes
from detinfuse.data.annotations.shared_split import DETECTOR_RUN, register_images
from detinfuse.datamodules.detection import DetectionDataModule, get_dvdet_config
from detinfuse.detection.dvdet.cache_keys import get_host_cache_key, get_initial_descriptors_cache_key
from detinfuse.detection.dvdet.descriptor_generator import DescriptorGenerator
from detinfuse.detection.dvdet.fine_tuned_model import FineTunedModel
from detinfuse.detection.dvdet.model_selection import TRAINED, select_model
from detinfuse.detection.dvdet.proposals import list_background_classes
from detinfuse.detection.dvdet.serialization import save_dvdet_model
from detinfuse.detection.dvdet.view_selection import score_view_counts, select_view_count
from detinfuse.detection.factory import build_cached_detector
from detinfuse.inference.result_tables import build_box_tables
from detinfuse.lightning_modules.dvdet import DvdetModule
from detinfuse.runs.directory import RunDirectory
from detinfuse.runs.saved_config import save_config
from detinfuse.training.detector_testing import warn_about_crowded_images
from detinfuse.training.stages import run_stage
from detinfuse.utils import is_first_rank
from detinfuse.utils.files import write_text
from detinfuse.utils.nested import replace_nested

logger = logging.getLogger(__name__)

# On fewer validation images, the noise in AP50 hides what the additional views gain.
MIN_VIEW_SELECTION_IMAGES = 20
# The stage's other settings apply to a vision-language model, or do not affect the weights.
HASHED_FIELDS = ("batch_size", "warmup", "weight_decay", "max_grad_norm", "keep_best")


def create_datamodules(config: Config, data: DetectorTrainingData, device: str) -> dict[str, DetectionDataModule]:
    """Return the DataModule of the only stage, `training`, with the pinned config. No weights are loaded."""
    split = data.train_dataset.split
    class_settings = {"ov_coco.base_classes": split.base, "ov_coco.novel_classes": split.novel}
    config = replace_nested(DvdetModule.pin_config(config), class_settings)
    assert config.detection.objects
    warn_about_crowded_images(data.train_dataset, build_cached_detector(config.detection.objects, "detection.objects"))
    return {"training": DetectionDataModule(config, training_data=data)}


def _get_user_threshold(config: Config) -> float | None:
    """Return `detection.objects.threshold` of the user's config. A pinned config has the default in place of None."""
    assert config.detection.objects
    return config.detection.objects.threshold


def build_identity(
    config: Config, datamodules: dict[str, DetectionDataModule], step_counts: dict[str, int]
) -> dict[str, Any]:
    """Return the settings, weights and data that determine the trained weights. `config` is the user's, not pinned."""
    datamodule = datamodules["training"]
    dvdet_config = get_dvdet_config(datamodule.config)
    train_dataset = datamodule.training_data.train_dataset
    classes = train_dataset.split.classes
    background_classes = list_background_classes(dvdet_config.host, classes)
    dvdet = to_identity(dvdet_config) | {
        "host": get_host_cache_key(dvdet_config.host, classes),
        "descriptors": get_initial_descriptors_cache_key(classes + background_classes, dvdet_config),
        "language_model": None,
    }
    if background_classes:
        dvdet["background_classes"] = background_classes
    if dvdet_config.updates_descriptors:
        dvdet["language_model"] = DescriptorGenerator(dvdet_config.language_model).cache_key
    training = {name: getattr(config.training, name) for name in HASHED_FIELDS}
    training.update(schedule="cosine", data=train_dataset.get_cache_key())
    identity: dict[str, Any] = {
        "dvdet": dvdet,
        "classes": train_dataset.split._asdict(),
        "training": training,
        "steps": step_counts["training"],
    }
    if dvdet_config.validation_fraction:
        validation_dataset = datamodule.training_data.validation_dataset
        identity["validation"] = [validation_dataset.get_cache_key(), _get_user_threshold(config)]
    return identity


def train_and_save(
    config: Config,
    datamodules: dict[str, DetectionDataModule],
    step_counts: dict[str, int],
    run: RunDirectory,
    device: str,
) -> None:
    """Train the detector, and save its weights and its `detector.yaml` in `run`. `config` is the user's, not pinned."""
    datamodule = datamodules["training"]
    module = DvdetModule(datamodule.config)
    trains_heads = bool(module.dvdet_config.heads)
    if is_first_rank():
        _record_images(datamodule.training_data, trains_heads, run)
    box_score = BoxScore(_get_user_threshold(config))
    has_validation = bool(module.dvdet_config.validation_fraction)
    callbacks: list[Callback] = [box_score] if has_validation else []
    monitor = f"val/{BOXES}" if has_validation else None
    summary, _ = run_stage(module, datamodule, callbacks, step_counts["training"], run, device, monitor)
    if not is_first_rank():
        return

    trained_config = datamodule.config
    summary["updates"] = module.descriptor_update.history
    # The Trainer's teardown moves the module to the CPU.
    model = module.model.to(module.model.host.device)
    if box_score.results:
        # A run that ends between two validations takes the threshold of the last one.
        summary["held_back"] = box_score.results.get(summary["step"]) or box_score.results[max(box_score.results)]
        dataset = datamodule.training_data.validation_dataset._replace(images=datamodule.get_validation_images())
        selection = select_model(model, dataset, box_score.threshold)
        model = selection.model
        summary.update(kept=selection.kind, validation_scores=selection.scores)
        if selection.kind != TRAINED:
            summary["held_back"] = selection.result
        if isinstance(model, FineTunedModel):
            summary |= _select_views(model, dataset, box_score.threshold)
        result = summary["held_back"]
        trained_config = replace_nested(trained_config, {"detection.objects.threshold": result["threshold"]})
        build_box_tables("held back", result)[0].print_table(on_stderr=True)
    run.update_part("fit", training=summary)
    save_dvdet_model(model, run)
    if has_validation:
        save_config(trained_config, run.config_path)
    _save_detector_recipe(trained_config, datamodule.training_data.class_groups, run)


def _select_views(model: FineTunedModel, dataset: ClassSplitDataset, threshold: float | None) -> dict[str, Any]:
    """Set the trained model's `view_count` by `dvdet.heads.view_tolerance`.

    Returns:
        The fields for `run.json`: `view_count`, its validation result `held_back`, and the AP50 of each candidate in
        `view_scores`. It is empty if the setting is null, if there are too few validation images, or if the run
        started without view selection.
    """
    assert model.config.heads
    tolerance = model.config.heads.view_tolerance
    if tolerance is None or model.view_count is None:
        return {}
    if len(dataset.images) < MIN_VIEW_SELECTION_IMAGES:
        logger.info(f"Keeping all views. Selecting them needs {MIN_VIEW_SELECTION_IMAGES} validation images.")
        return {}
    results = score_view_counts(model, dataset, threshold)
    scores = {view_count: result["score"] for view_count, result in results.items()}
    view_count = select_view_count(scores, tolerance)
    model.view_count.fill_(view_count)
    score_list = ", ".join(f"{score:.1f} with {count}" for count, score in scores.items())
    logger.info(
        f"Keeping {view_count} of {len(model.host.views)} views. AP50 on {len(dataset.images):,} validation images: "
        f"{score_list}."
    )
    return {"view_count": view_count, "view_scores": scores, "held_back": results[view_count]}


def _record_images(data: DetectorTrainingData, trains_heads: bool, run: RunDirectory) -> None:
    """Record the split before the first step, so that a resumed run keeps it and `prepare` respects it."""
    train_hashes = collect_hashes(annotated.image for annotated in data.train_dataset.images)
    validation_hashes = collect_hashes(annotated.image for annotated in data.validation_dataset.images)
    if trains_heads:
        hashes_by_split = {"trained": train_hashes, "held_back": validation_hashes, TEST_SPLIT: data.test_hashes}
        save_image_hashes(run.path, hashes_by_split)
    else:
        # A test reports these images but keeps them, since OV-COCO's protocol fixes the test set.
        save_image_hashes(run.path, {"prompt_trained": train_hashes | validation_hashes})
    register_images(DETECTOR_RUN, run.path, data.train_dataset.images + data.validation_dataset.images)


def _save_detector_recipe(config: Config, label_class_groups: Mapping[str, list[str]], run: RunDirectory) -> None:
    """Write `detector.yaml`, a recipe that makes the trained detector the `detection.objects` of any other recipe."""
    assert config.detection.objects
    detector = dataclasses.asdict(config.detection.objects) | {"init_args": {"run": str(run.path)}}
    detection: dict[str, Any] = {"objects": detector}
    if config.detection.class_names:
        detection["class_names"] = config.detection.class_names
    class_groups = {**label_class_groups, **config.detection.class_groups}
    if class_groups:
        detection["class_groups"] = class_groups
    write_text(run.path / "detector.yaml", yaml.safe_dump({"detection": escape_interpolation(detection)}))
