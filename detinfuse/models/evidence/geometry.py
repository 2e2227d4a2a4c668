"""Spatial relations between boxes of shape (n, 4): x1, y1, x2, y2 as fractions of the image."""

import numpy as np

# Two centers that are closer than this fraction of the image size have no clear order.
MIN_CENTER_GAP = 0.05
# Two areas whose ratio is below this have no clear order.
MIN_AREA_RATIO = 1.2


def get_centers(boxes: np.ndarray) -> np.ndarray:
    """Return the (x, y) center of each box, with shape (n, 2)."""
    return (boxes[:, :2].astype(np.float64) + boxes[:, 2:]) / 2


def compute_offsets(subjects: np.ndarray, references: np.ndarray, dimension: str) -> np.ndarray:
    """Return how far each subject is left of, higher than or larger than each reference.

    Args:
        dimension: "horizontal", "vertical" or "size".

    Returns:
        Shape (subjects, references), in units of the smallest clear difference. Negative values are the opposite order.
    """
    if dimension == "size":
        log_areas = [np.log((boxes[:, 2:] - boxes[:, :2]).prod(1).clip(1e-9)) for boxes in (subjects, references)]
        return np.subtract.outer(*log_areas) / np.log(MIN_AREA_RATIO)
    axis = ("horizontal", "vertical").index(dimension)
    return -np.subtract.outer(get_centers(subjects)[:, axis], get_centers(references)[:, axis]) / MIN_CENTER_GAP


def find_side_by_side(subjects: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return a mask of shape (subjects, references) of the pairs in which neither box is above the other.

    Such boxes share at least half of the shorter one's height, and neither center is within the other's width.
    """
    first = subjects[:, None]
    second = references[None]
    shared_height = np.minimum(first[..., 3], second[..., 3]) - np.maximum(first[..., 1], second[..., 1])
    min_height = np.minimum(first[..., 3] - first[..., 1], second[..., 3] - second[..., 1])
    max_width = np.maximum(first[..., 2] - first[..., 0], second[..., 2] - second[..., 0])
    center_gap = np.abs(np.subtract.outer(get_centers(subjects)[:, 0], get_centers(references)[:, 0]))
    return (shared_height >= min_height / 2) & (center_gap > max_width / 2)


def find_nearest(box: np.ndarray, candidates: np.ndarray) -> int:
    """Return the index of the candidate with the smallest gap to `box`. The distance between centers breaks ties."""
    gaps = np.maximum(candidates[:, :2] - box[2:], box[:2] - candidates[:, 2:]).clip(0)
    center_distances = np.linalg.norm(get_centers(candidates) - get_centers(box[None]), axis=1)
    return int(np.lexsort((center_distances, np.linalg.norm(gaps, axis=1)))[0])
