"""`test` on benchmarks of boxes, with any object detector."""

import logging
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, Trainer

from detinfuse.benchmarks import BOXES
from detinfuse.benchmarks.box_datasets import ClassSplitDataset
from detinfuse.benchmarks.score_files import save_scores
from detinfuse.callbacks.box_scores import BoxScore
from detinfuse.config.schema import Config
from detinfuse.datamodules.detection import DetectionDataModule
from detinfuse.datamodules.provenance import find_training_images
from detinfuse.detection.cached_detector import CachedDetector
from detinfuse.detection.factory import build_detector
from detinfuse.lightning_modules.detector import DetectorModule
from detinfuse.runs.directory import Identities, RunDirectory
from detinfuse.utils import format_list, is_first_rank
from detinfuse.utils.cache import compute_fingerprint
from detinfuse.utils.nested import replace_nested

logger = logging.getLogger(__name__)


def create_modules(
    config: Config, datasets: dict[str, ClassSplitDataset], device: str
) -> tuple[DetectorModule, DetectionDataModule]:
    """Return the module and the DataModule, with the pinned config. No weights are loaded."""
    module = DetectorModule(_add_benchmark_classes(config, datasets))
    module.configure_model()
    return module, DetectionDataModule(module.config, test_datasets=datasets)


def _add_benchmark_classes(config: Config, datasets: dict[str, ClassSplitDataset]) -> Config:
    """Set an open-set detector's `classes` to those of the benchmarks.

    On the benchmark `boxes`, a detector that already has classes keeps them, so that it is tested as it will be used.
    """
    detector_config = config.detection.objects
    assert detector_config
    has_classes = detector_config.init_args.get("classes") or detector_config.init_args.get("run")
    if has_classes and all(dataset.benchmark == BOXES for dataset in datasets.values()):
        return config
    if not hasattr(build_detector(detector_config, "detection.objects"), "classes"):
        return config
    classes = dict.fromkeys(name for dataset in datasets.values() for name in dataset.split.classes)
    return replace_nested(config, {"detection.objects.init_args.classes": list(classes)})


def get_weights_path(config: Config) -> str | None:
    """Return the run of the trained detector that the test loads, if any."""
    assert config.detection.objects
    return config.detection.objects.init_args.get("run")


def build_identities(module: DetectorModule, datamodule: DetectionDataModule) -> Identities:
    """Return the identity of the part `test`, and of `test/LABEL` for each benchmark."""
    detector = module.detector
    detector_key = detector.cache_key | {"phrases": compute_fingerprint(detector.detector.phrases(""))}
    if module.config.detection.class_names:
        detector_key["class_names"] = module.config.detection.class_names
    identities: Identities = {"test": {"model": {}, "detection": {"objects": detector_key}}}
    for label, dataset in datamodule.test_datasets.items():
        identity: dict[str, Any] = {"benchmark": dataset.benchmark} | dataset.get_cache_key()
        # OV-COCO reports only AP, which does not depend on the threshold.
        if dataset.benchmark == BOXES:
            identity["threshold"] = detector.threshold
        identities[f"test/{label}"] = identity
    return identities


def complete_test(
    module: DetectorModule,
    datamodule: DetectionDataModule,
    run: RunDirectory,
    create_trainer: Callable[[list[Callback]], Trainer],
) -> None:
    """Score the benchmarks that `run` has no result for. Only those need a Trainer."""
    all_datasets = datamodule.test_datasets
    saved_results = run.results()
    pending_datasets = {label: dataset for label, dataset in all_datasets.items() if label not in saved_results}
    if pending_datasets:
        test_fields = {
            label: {"departures": warn_about_crowded_images(dataset, module.detector)}
            for label, dataset in pending_datasets.items()
        }
        datamodule.test_datasets = pending_datasets
        trainer = create_trainer([BoxScore(module.detector.threshold, test_fields)])
        trainer.test(module, datamodule=datamodule, verbose=False)
    if is_first_rank():
        _record_training_overlap(module.config, all_datasets, run)


def warn_about_crowded_images(dataset: ClassSplitDataset, detector: CachedDetector) -> list[str]:
    """Warn if any image has more objects than `detector` can return, and return a note for the result if so."""
    max_boxes = detector.detector.most_boxes()
    if not max_boxes:
        return []
    crowded_images = [
        f"{annotated.image.path}: {len(annotated.boxes)}"
        for annotated in dataset.images
        if len(annotated.boxes) > max_boxes
    ]
    if not crowded_images:
        return []
    logger.warning(
        f"{detector.display_name} returns at most {max_boxes} boxes, so it will undercount these images:"
        f"{format_list(crowded_images)}"
    )
    return [f"{len(crowded_images):,} images have more than the {max_boxes} objects that the detector can return"]


def _record_training_overlap(config: Config, datasets: dict[str, ClassSplitDataset], run: RunDirectory) -> None:
    """Add to each benchmark's result how many of its images the detector was trained on."""
    training_images = find_training_images(config, with_model=False, with_detectors=True)
    for label, dataset in datasets.items():
        overlap = training_images.find_overlap(dict(enumerate(annotated.image for annotated in dataset.images)))
        run.update_part(f"test/{label}", training_images=overlap)
        fields = training_images.describe_overlap(len(overlap))
        if dataset.excluded_count:
            fields["training_images_excluded"] = dataset.excluded_count
        save_scores(run, {label: run.results()[label] | fields})
