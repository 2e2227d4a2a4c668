"""AP50 on bootstrap resamples of the images.

AP is not a sum over images, so each resample reweights the ranked boxes and integrates its own precision-recall curve.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

# COCO's 101-point interpolation.
RECALL_THRESHOLDS = np.linspace(0, 1, 101)


def compute_average_precisions(class_grades: Mapping[str, list[int]], image_counts: np.ndarray) -> np.ndarray:
    """Compute one class's AP50 for each resample.

    Args:
        class_grades: One entry of `compute_box_grades(...)["classes"]`.
        image_counts: Shape (resamples, images): how many times each resample contains each image.

    Returns:
        AP50 in percent, shape (resamples,). It is NaN for a resample without a ground-truth box of the class.
    """
    is_true_positive = np.array(class_grades["hits"], dtype=bool)
    prediction_weights = image_counts[:, class_grades["found"]]
    ground_truth_counts = image_counts[:, class_grades["labelled"]].sum(1)
    true_positive_counts = prediction_weights[:, is_true_positive].cumsum(1)
    prediction_counts = prediction_weights.cumsum(1)[:, is_true_positive]
    recalls = true_positive_counts / ground_truth_counts.clip(min=1)[:, None]
    # The appended zero is the precision at every recall that is never reached.
    precisions = np.pad(true_positive_counts / prediction_counts.clip(min=1), ((0, 0), (0, 1)))
    precision_envelope = np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]
    indices = np.array([np.searchsorted(resample_recalls, RECALL_THRESHOLDS) for resample_recalls in recalls])
    average_precisions = 100 * np.take_along_axis(precision_envelope, indices, 1).mean(1)
    return np.where(ground_truth_counts > 0, average_precisions, np.nan)


def compute_group_mean_ap(grades: Mapping[str, Any], image_counts: np.ndarray) -> dict[str, np.ndarray]:
    """Compute the mean AP50 of each class group for each resample.

    Args:
        grades: The output of `compute_box_grades`.
        image_counts: Shape (resamples, images): how many times each resample contains each image.
    """
    class_names = {name for classes in grades["groups"].values() for name in classes}
    ap_by_class = {name: compute_average_precisions(grades["classes"][name], image_counts) for name in class_names}
    # `nanmean` warns for a resample that has no box of any class in the group.
    with warnings.catch_warnings(action="ignore"):
        return {
            group: np.nanmean([ap_by_class[name] for name in classes], 0) for group, classes in grades["groups"].items()
        }
