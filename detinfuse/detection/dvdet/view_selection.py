"""Selecting the views that a fine-tuned detector uses at inference, since each view costs one encoder pass."""

from collections.abc import Mapping
from typing import Any

from detinfuse.benchmarks.box_datasets import ClassSplitDataset
from detinfuse.benchmarks.thresholds import compute_validation_score
from detinfuse.detection.dvdet.fine_tuned_model import FineTunedModel
from detinfuse.detection.dvdet.views import BASE_VIEWS
from detinfuse.utils.console import track_progress


def score_view_counts(
    model: FineTunedModel, dataset: ClassSplitDataset, threshold: float | None
) -> dict[int, dict[str, Any]]:
    """Score `model` on `dataset` with the full image, with the center crop added, and with all of its views.

    Args:
        threshold: With None, each view count gets the threshold with its best F1. Merging views changes the scores.

    Returns:
        The result of `compute_box_score` by view count, in ascending order.
    """
    view_counts = sorted({1, len(BASE_VIEWS), len(model.host.views)})
    images = track_progress(dataset.images, "Selecting views", len(dataset.images))
    outputs = [model.detect_with_view_counts(annotated.image, view_counts) for annotated in images]
    return {
        view_count: compute_validation_score(dataset, [output[view_count] for output in outputs], threshold)
        for view_count in view_counts
    }


def select_view_count(scores: Mapping[int, float], tolerance: float) -> int:
    """Return the smallest view count in `scores` whose score is at most `tolerance` below the best one."""
    min_score = max(scores.values()) - tolerance
    return min(view_count for view_count, score in scores.items() if score >= min_score)
