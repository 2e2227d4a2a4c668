"""Matching predicted boxes to ground-truth boxes, by COCO's greedy rule at an IoU of 0.5."""

import numpy as np

from detinfuse.data.detections import Detections

MATCH_IOU = 0.5


def compute_iou(predictions: Detections, ground_truth: Detections, is_crowd: bool = False) -> np.ndarray:
    """Compute the pairwise intersection over union, which is zero for boxes of different classes.

    Args:
        is_crowd: Whether `ground_truth` holds crowd regions. As in COCO, the intersection is then divided by the
            predicted box's area instead of the union.

    Returns:
        An array of shape (len(predictions), len(ground_truth)).
    """
    predicted_boxes = predictions.boxes.astype(float)
    true_boxes = ground_truth.boxes.astype(float)
    top_left = np.maximum(predicted_boxes[:, None, :2], true_boxes[:, :2])
    bottom_right = np.minimum(predicted_boxes[:, None, 2:], true_boxes[:, 2:])
    intersection = (bottom_right - top_left).clip(0).prod(-1)
    denominator = _compute_areas(predicted_boxes)[:, None]
    if not is_crowd:
        denominator = denominator + (_compute_areas(true_boxes) - intersection)
    is_same_class = _normalize_labels(predictions)[:, None] == _normalize_labels(ground_truth)
    return np.where(is_same_class, intersection / np.maximum(denominator, 1e-12), 0.0)


def _compute_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(-1)


def _normalize_labels(detections: Detections) -> np.ndarray:
    return np.array([label.casefold() for label in detections.labels], dtype=str)


def match_boxes(predictions: Detections, ground_truth: Detections) -> np.ndarray:
    """Match each prediction, in order, to the unmatched ground-truth box of its class with the highest IoU.

    Returns:
        For each prediction, an index into `ground_truth`, or -1 if no unmatched box reaches `MATCH_IOU`.
    """
    iou = compute_iou(predictions, ground_truth)
    matched_indices = np.full(len(predictions), -1)
    for row in np.flatnonzero(iou.max(1, initial=0) >= MATCH_IOU):
        if iou[row].max() >= MATCH_IOU:
            matched_indices[row] = iou[row].argmax()
            iou[:, matched_indices[row]] = 0
    return matched_indices
