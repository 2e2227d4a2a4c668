"""Loads box annotations for detector training and box benchmarks, restricted to a base/novel class split."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from detinfuse.benchmarks import BOXES, OV_COCO, BenchmarkSpec
from detinfuse.benchmarks.benchmark import sample_evenly
from detinfuse.config.ov_coco import ClassSplit
from detinfuse.config.schema import Config
from detinfuse.data.annotations import AnnotatedImage, read_box_dataset
from detinfuse.data.annotations.dataset import BoxDataset, count_boxes_by_class
from detinfuse.data.annotations.image_hashes import (
    TEST_SPLIT,
    exclude_detector_images,
    exclude_images,
    get_image_hashes,
    read_image_hashes,
)
from detinfuse.data.annotations.shared_split import find_test_hashes
from detinfuse.data.class_names import build_class_matcher
from detinfuse.data.detections import Detections
from detinfuse.runs.migration import was_split_in_format_2
from detinfuse.utils import InputError
from detinfuse.utils.cache import compute_fingerprint

logger = logging.getLogger(__name__)

# A class with fewer boxes is hard to learn, and its AP is dominated by noise.
MIN_BOXES_PER_CLASS = 10
# The number of seeds from which the validation split is selected.
VALIDATION_SEED_COUNT = 8


class ClassSplitDataset(NamedTuple):
    """Annotated images, with a partition of their classes into base and novel.

    Attributes:
        benchmark: The name of the benchmark that scores these images.
        excluded_count: The number of images that were removed because the detector was trained on them.
    """

    images: list[AnnotatedImage]
    split: ClassSplit
    benchmark: str = OV_COCO
    excluded_count: int = 0

    def select_classes(self, classes: Sequence[str]) -> "ClassSplitDataset":
        """Return the same images with only the boxes and crowd regions of `classes`."""

        def filter_boxes(boxes: Detections) -> Detections:
            return boxes.select_rows([index for index, name in enumerate(boxes.labels) if name in classes])

        images = [
            annotated._replace(boxes=filter_boxes(annotated.boxes), crowds=filter_boxes(annotated.crowds))
            for annotated in self.images
        ]
        return self._replace(images=images)

    def count_boxes(self) -> Counter[str]:
        return count_boxes_by_class(self.images)

    def get_cache_key(self) -> dict[str, str | int]:
        """Return the image count and the hashes of the annotations and images, under a question benchmark's keys."""
        boxes = [
            (detections.labels, detections.boxes.tolist())
            for annotated in self.images
            for detections in (annotated.boxes, annotated.crowds)
        ]
        return {
            "n": len(self.images),
            "questions": compute_fingerprint([self.split, boxes])[:16],
            "images": compute_fingerprint([annotated.image.digest for annotated in self.images])[:16],
        }


class DetectorTrainingData(NamedTuple):
    """A detector's training data. It has only base-class boxes, so that novel classes cannot leak into training.

    Attributes:
        test_hashes: The hashes of the images that are reserved for testing.
        class_groups: Maps each supercategory to its classes.
    """

    train_dataset: ClassSplitDataset
    validation_dataset: ClassSplitDataset
    test_hashes: frozenset[str] = frozenset()
    class_groups: Mapping[str, list[str]] = {}


def _read_dataset(path: str | Path, image_root: str | None, config: Config) -> BoxDataset:
    image_directory = Path(image_root).expanduser() if image_root else None
    return read_box_dataset(Path(path).expanduser(), image_directory, config.detection.class_names)


def _get_test_hashes(datasets: Sequence[BoxDataset], test_fraction: float, output_directory: Path | None) -> set[str]:
    """Return the hashes of the test images: those of an existing run in `output_directory`, or else a new split."""
    # Checked first, since a run that another rank is starting writes its image hashes before any checkpoint.
    has_checkpoint = bool(output_directory and (output_directory / "checkpoints").is_dir())
    hashes_by_split = read_image_hashes(output_directory) if output_directory else {}
    if TEST_SPLIT in hashes_by_split:
        return set(hashes_by_split[TEST_SPLIT])
    if not (hashes_by_split or has_checkpoint):
        return find_test_hashes(datasets, test_fraction)
    # The run exists, but predates the record of test images.
    split_datasets = [dataset for dataset in datasets if was_split_in_format_2(dataset.has_splits, len(dataset.images))]
    return find_test_hashes(split_datasets, test_fraction, with_registered=False)


def _split_train_validation(images: list[AnnotatedImage], fraction: float) -> tuple[BoxDataset, BoxDataset]:
    """Hold out about `fraction` of `images`, with the seed that covers the most training, then validation, classes."""

    def rank_split(split: tuple[BoxDataset, BoxDataset]) -> tuple[bool, int, int]:
        train, validation = split
        return bool(validation.classes), len(train.classes), len(validation.classes)

    dataset = BoxDataset(images, [])
    splits = (dataset.split_by_fraction(fraction, seed) for seed in range(1, VALIDATION_SEED_COUNT + 1))
    train, validation = max(splits, key=rank_split)
    if not (train.classes and validation.classes):
        raise InputError(
            f"Too few of the {len(images):,} images have boxes to fill both a training and a validation split. "
            "Annotate more images"
        )
    return train, validation


def load_detector_training_data(config: Config, output_directory: Path | None = None) -> DetectorTrainingData:
    """Read and split the annotations in `training.data`. A run in `output_directory` keeps its original split."""
    assert config.training and config.dvdet
    paths = config.training.data
    heads = config.dvdet.heads
    if not paths:
        raise InputError("There is no training data. Pass box labels with --train PATH")
    datasets = [_read_dataset(path, config.training.image_root, config) for path in paths]
    test_hashes = _get_test_hashes(datasets, heads.test_share, output_directory) if heads else set()

    # The files may spell one class differently.
    categories = sorted({name for dataset in datasets for name in dataset.categories})
    match_class = build_class_matcher(categories)
    new_names = {name: match_class(name) or name for name in categories}
    all_classes = sorted(set(new_names.values()))
    images = [
        annotated.rename_classes(new_names)
        for dataset in datasets
        for annotated in exclude_images(dataset.get_train_split().images, test_hashes)
    ]

    if heads and config.ov_coco.base_classes is None and config.ov_coco.novel_classes is None:
        class_split = ClassSplit(sorted(count_boxes_by_class(images)), [])
    else:
        class_split = config.ov_coco.resolve_split(all_classes, Path(paths[0]))
    base_dataset = ClassSplitDataset(images, class_split).select_classes(class_split.base)
    if not base_dataset.count_boxes():
        raise InputError(f"{paths[0]}: the training split has no box of a base class")
    validation_fraction = config.dvdet.validation_fraction
    if not validation_fraction:
        return DetectorTrainingData(base_dataset, base_dataset._replace(images=[]))

    train, validation = _split_train_validation(base_dataset.images, validation_fraction)
    test_images = [
        annotated.rename_classes(new_names)
        for dataset in datasets
        for annotated in dataset.get_test_split().images
        if get_image_hashes(annotated.image) & test_hashes
    ]
    test_summary = f", {len(test_images):,} for testing" if heads else ""
    logger.info(f"Images: {len(train.images):,} for training, {len(validation.images):,} for validation{test_summary}.")
    unused_classes = []
    if config.ov_coco.base_classes is None:
        unused_classes = [name for name in all_classes if name not in class_split.classes]
    if heads:
        _warn_about_rare_classes("training", train.count_boxes(), class_split.base + unused_classes)
    if test_images:
        _warn_about_rare_classes("testing", count_boxes_by_class(test_images), class_split.base)
    return DetectorTrainingData(
        ClassSplitDataset(train.images, class_split, BOXES),
        ClassSplitDataset(validation.images, class_split, BOXES),
        frozenset(test_hashes),
        {name: classes for dataset in datasets for name, classes in dataset.class_groups.items()},
    )


def _warn_about_rare_classes(purpose: str, box_counts: Counter[str], classes: Sequence[str]) -> None:
    rare_classes = [f"{name} ({box_counts[name]})" for name in classes if box_counts[name] < MIN_BOXES_PER_CLASS]
    if rare_classes:
        logger.warning(f"Classes with fewer than {MIN_BOXES_PER_CLASS} boxes for {purpose}: {', '.join(rare_classes)}.")


def load_box_benchmark(spec: BenchmarkSpec, config: Config) -> ClassSplitDataset:
    """Read the test split of a box benchmark, without the detector's training images and up to `testing.limit`."""
    if not spec.path:
        raise InputError(f"{spec.name} has no copy on the hub. Pass the path of its annotations: {spec.name}=PATH")
    dataset = _read_dataset(spec.path, config.ov_coco.image_root, config).get_test_split()
    if spec.name == BOXES:
        class_split = ClassSplit(dataset.classes, [])
    else:
        class_split = config.ov_coco.resolve_split(dataset.categories, spec.path)
    images = exclude_detector_images(dataset.images, config.detection, ["trained", "held_back"], spec.path)
    excluded_count = len(dataset.images) - len(images)
    sampled_images = sample_evenly(images, config.testing.limit)
    return ClassSplitDataset(sampled_images, class_split, spec.name, excluded_count).select_classes(class_split.classes)
