"""Scoring a detector: AP50 by COCO's rules, the inputs of its bootstrap, and the errors at a score threshold."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from detinfuse.benchmarks import OV_COCO
from detinfuse.benchmarks.box_bootstrap import compute_average_precisions
from detinfuse.benchmarks.box_datasets import MIN_BOXES_PER_CLASS, ClassSplitDataset
from detinfuse.data.annotations import AnnotatedImage
from detinfuse.data.box_matching import MATCH_IOU, compute_iou, match_boxes
from detinfuse.data.class_names import filter_by_classes
from detinfuse.data.detections import Detections

# COCO's `maxDets`, per class and image. It is lifted if the ground truth itself exceeds it.
MAX_DETECTIONS_PER_CLASS = 100
WORST_IMAGE_COUNT = 24


def match_detections(image: AnnotatedImage, detections: Detections) -> tuple[Detections, np.ndarray]:
    """Match `detections` to the ground truth of `image`. As in COCO, unmatched boxes in a crowd region are dropped.

    Returns:
        The remaining detections by descending score, and for each an index into `image.boxes`, or -1 if unmatched.
    """
    detections = detections.filter_by_score(-np.inf)
    matched_indices = match_boxes(detections, image.boxes)
    is_in_crowd = (compute_iou(detections, image.crowds, is_crowd=True) >= MATCH_IOU).any(1)
    rows = np.flatnonzero((matched_indices >= 0) | ~is_in_crowd)
    return detections.select_rows(rows), matched_indices[rows]


def _match_at_threshold(
    dataset: ClassSplitDataset, predictions: Sequence[Detections], threshold: float
) -> list[tuple[Detections, np.ndarray]]:
    """Apply `match_detections` to each image's predictions of the dataset's classes that exceed `threshold`."""
    return [
        match_detections(image, filter_by_classes(detections.filter_by_score(threshold), dataset.split.classes))
        for image, detections in zip(dataset.images, predictions, strict=True)
    ]


def get_class_groups(dataset: ClassSplitDataset) -> dict[str, list[str]]:
    """Return the groups of classes over which AP is averaged, starting with the group of the main score.

    Classes without a ground-truth box have no AP and are omitted, as are empty groups.
    """
    box_counts = dataset.count_boxes()
    if dataset.benchmark == OV_COCO:
        subsets = {"novel": dataset.split.novel, "base": dataset.split.base}
    else:
        subsets = {"all": dataset.split.classes}
    groups = {}
    for suffix, min_box_count in (("", 1), (f", {MIN_BOXES_PER_CLASS} boxes or more", MIN_BOXES_PER_CLASS)):
        for subset_name, classes in subsets.items():
            groups[subset_name + suffix] = [name for name in classes if box_counts[name] >= min_box_count]
    return {name: classes for name, classes in groups.items() if classes}


def compute_box_score(
    dataset: ClassSplitDataset, predictions: Sequence[Detections], threshold: float | None = None
) -> dict[str, Any]:
    """Compute a box benchmark's entry in `scores.json`.

    Args:
        predictions: The unfiltered detections of each image of `dataset`.
        threshold: If set, the `boxes` benchmark also reports each class's precision, recall and count error at it.

    Returns:
        The entry. Its `score` is the mean AP50 in percent: of the novel classes for `ov_coco`, else of all classes.
    """
    grades = compute_box_grades(dataset, predictions)
    box_counts = dataset.count_boxes()
    image_counts = np.ones((1, len(predictions)), int)
    class_results: dict[str, dict[str, Any]] = {}
    for name in dataset.split.classes:
        if box_counts[name]:
            [average_precision] = compute_average_precisions(grades["classes"][name], image_counts)
            class_results[name] = {"score": float(average_precision), "n": box_counts[name]}
    group_scores = {
        group: fmean(class_results[name]["score"] for name in classes) for group, classes in grades["groups"].items()
    }
    if dataset.benchmark == OV_COCO:
        summary = {"score": group_scores.get("novel"), "base": group_scores.get("base")}
    else:
        summary = {"score": group_scores.get("all"), "threshold": threshold}
        if threshold is not None:
            matches = _match_at_threshold(dataset, predictions, threshold)
            for name, class_result in class_results.items():
                class_result.update(_compute_threshold_metrics(dataset.images, matches, name))
    return {
        **summary,
        "categories": {
            group: {"score": score, "n": len(grades["groups"][group])} for group, score in group_scores.items()
        },
        "classes": class_results,
        "n": len(predictions),
        "benchmark": dataset.benchmark,
        "unparsed": 0,
        "partial": False,
        "departures": [],
    }


def _compute_threshold_metrics(
    images: Sequence[AnnotatedImage], matches: Sequence[tuple[Detections, np.ndarray]], class_name: str
) -> dict[str, float | None]:
    """Compute one class's precision and recall in percent, and its mean absolute count error.

    The count error covers the images that have a ground-truth or predicted box of the class, and no crowd of it.
    """
    true_positive_count = 0
    prediction_count = 0
    ground_truth_count = 0
    count_errors = []
    for image, (detections, matched_indices) in zip(images, matches, strict=True):
        class_matches = matched_indices[[label == class_name for label in detections.labels]]
        expected_count = image.boxes.labels.count(class_name)
        true_positive_count += int((class_matches >= 0).sum())
        prediction_count += len(class_matches)
        ground_truth_count += expected_count
        if (expected_count or len(class_matches)) and class_name not in image.crowds.labels:
            count_errors.append(abs(len(class_matches) - expected_count))
    return {
        "precision": 100 * true_positive_count / prediction_count if prediction_count else None,
        "recall": 100 * true_positive_count / ground_truth_count,
        "count_error": fmean(count_errors) if count_errors else None,
    }


def _keep_top_per_class(detections: Detections, max_count: float) -> Detections:
    detections = detections.filter_by_score(-np.inf)
    class_counts = Counter[str]()
    rows = []
    for row, name in enumerate(detections.labels):
        class_counts[name] += 1
        if class_counts[name] <= max_count:
            rows.append(row)
    return detections.select_rows(rows)


def compute_box_grades(dataset: ClassSplitDataset, predictions: Sequence[Detections]) -> dict[str, Any]:
    """Match and rank all predictions, so that AP can be computed for any resample of the images.

    Returns:
        The content of a box benchmark's grades file: `photos` (the image count), `groups` (from `get_class_groups`)
        and `classes`. Each class has `labelled` (the image index of each ground-truth box), `found` (the image index
        of each prediction, by descending score) and `hits` (1 for each true positive in `found`, else 0).
    """
    classes = dataset.split.classes
    max_ground_truth_count = max(
        (count for image in dataset.images for count in Counter(image.boxes.labels).values()), default=0
    )
    max_count = np.inf if max_ground_truth_count > MAX_DETECTIONS_PER_CLASS else MAX_DETECTIONS_PER_CLASS

    ground_truth_indices: dict[str, list[int]] = {name: [] for name in classes}
    # Each entry is (score, image index, is true positive).
    entries_by_class: dict[str, list[tuple[float, int, bool]]] = {name: [] for name in classes}
    for image_index, (image, detections) in enumerate(zip(dataset.images, predictions, strict=True)):
        for name in image.boxes.labels:
            ground_truth_indices[name].append(image_index)
        detections = _keep_top_per_class(filter_by_classes(detections, classes), max_count)
        detections, matched_indices = match_detections(image, detections)
        rows = zip(detections.labels, detections.scores.tolist(), matched_indices.tolist(), strict=True)
        for name, score, matched_index in rows:
            entries_by_class[name].append((score, image_index, matched_index >= 0))

    class_grades = {}
    for name, entries in entries_by_class.items():
        entries.sort(key=lambda entry: -entry[0])
        # False positives after the last true positive do not affect AP.
        while entries and not entries[-1][2]:
            entries.pop()
        class_grades[name] = {
            "labelled": ground_truth_indices[name],
            "found": [image_index for _, image_index, _ in entries],
            "hits": [int(is_true_positive) for _, _, is_true_positive in entries],
        }
    return {"photos": len(predictions), "groups": get_class_groups(dataset), "classes": class_grades}


def find_worst_images(
    dataset: ClassSplitDataset, predictions: Sequence[Detections], threshold: float
) -> list[dict[str, Any]]:
    """Return up to `WORST_IMAGE_COUNT` images with the most errors at `threshold`, by descending error count.

    Each has its `path`, and the box records `missed` (false negatives), `false` (false positives) and `right`.
    """
    records: list[dict[str, Any]] = []
    matches = _match_at_threshold(dataset, predictions, threshold)
    for image, (detections, matched_indices) in zip(dataset.images, matches, strict=True):
        false_negatives = image.boxes.select_rows(np.setdiff1d(range(len(image.boxes)), matched_indices))
        false_positives = detections.select_rows(np.flatnonzero(matched_indices < 0))
        if false_negatives or false_positives:
            true_positives = detections.select_rows(np.flatnonzero(matched_indices >= 0))
            records.append(
                {"path": image.image.path, "missed": false_negatives, "false": false_positives, "right": true_positives}
            )
    records.sort(key=lambda record: -len(record["missed"]) - len(record["false"]))
    return [
        record | {key: record[key].as_records() for key in ("missed", "false", "right")}
        for record in records[:WORST_IMAGE_COUNT]
    ]
