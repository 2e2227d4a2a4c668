"""Selecting a detector's score threshold from a fixed grid."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from detinfuse.benchmarks.box_datasets import ClassSplitDataset
from detinfuse.benchmarks.box_scores import compute_box_score, match_detections
from detinfuse.data.annotations import AnnotatedImage
from detinfuse.data.class_names import filter_by_classes
from detinfuse.data.detections import Detections

THRESHOLDS = [round(0.05 * step, 2) for step in range(1, 20)] + [0.97, 0.99]


def select_best_threshold(metric_by_threshold: Mapping[float, float]) -> float:
    """Return the threshold with the highest metric. Ties go to the highest one, which gives the shortest prompt."""
    return max(reversed(THRESHOLDS), key=metric_by_threshold.__getitem__)


def compute_box_f1(images: Sequence[AnnotatedImage], predictions: Sequence[Detections]) -> dict[float, float]:
    """Compute the F1 score in percent, over all classes at an IoU of 0.5, for each of `THRESHOLDS`."""
    matches = [match_detections(image, detections) for image, detections in zip(images, predictions, strict=True)]
    scores = np.concatenate([detections.scores for detections, _ in matches])
    is_true_positive = np.concatenate([matched_indices >= 0 for _, matched_indices in matches])
    ground_truth_count = sum(len(image.boxes) for image in images)
    f1_by_threshold = {}
    for threshold in THRESHOLDS:
        is_kept = scores > np.float32(threshold)
        true_positive_count = is_true_positive[is_kept].sum()
        f1_by_threshold[threshold] = float(200 * true_positive_count / max(is_kept.sum() + ground_truth_count, 1))
    return f1_by_threshold


def compute_validation_score(
    dataset: ClassSplitDataset, predictions: Sequence[Detections], threshold: float | None
) -> dict[str, Any]:
    """Return `compute_box_score` at `threshold`, or with None at the threshold with the best F1.

    That F1 covers only the base classes, since validation images have no boxes of novel classes.
    """
    if threshold is None:
        base_predictions = [filter_by_classes(detections, dataset.split.base) for detections in predictions]
        threshold = select_best_threshold(compute_box_f1(dataset.images, base_predictions))
    return compute_box_score(dataset, predictions, threshold)
