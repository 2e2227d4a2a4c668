"""Converts the shapes of annotation tools, such as polygons and ellipses, to axis-aligned boxes."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from detinfuse.data.annotations.raw import RawBox, convert_center_to_corners
from detinfuse.data.tables import Row

# A key of `RawAnnotations.dropped_counts`.
POINTS_OR_LINES = "shapes are points or lines"


def parse_points(row: Row, points: Any) -> np.ndarray:
    """Return a list of (x, y) pairs as an array of shape (n, 2), or raise an error with the location of `row`."""
    try:
        array = np.array(points, dtype=np.float64)
    except (ValueError, TypeError, OverflowError):
        array = np.empty(0)
    if array.ndim != 2 or array.shape[1] != 2 or not np.isfinite(array).all():
        raise row.make_error(f"'points' must be a list of x, y pairs, not {points!r:.60}")
    return array


def enclose_points(points: np.ndarray) -> list[float]:
    """Return x1, y1, x2, y2 of the smallest box that contains `points`, of shape (n, 2)."""
    return [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()]


def enclose_ellipse(center_x: float, center_y: float, radius_x: float, radius_y: float, angle: float) -> list[float]:
    """Return x1, y1, x2, y2 of the smallest box that contains an ellipse, rotated by `angle` radians."""
    half_width = math.hypot(radius_x * math.cos(angle), radius_y * math.sin(angle))
    half_height = math.hypot(radius_x * math.sin(angle), radius_y * math.cos(angle))
    return convert_center_to_corners(center_x, center_y, 2 * half_width, 2 * half_height)


def merge_groups(grouped_boxes: Iterable[tuple[str, RawBox]]) -> list[RawBox]:
    """Return one box per object, given (group ID, box) for each shape of an image. The ID "" is no group.

    The outlines of one class in one group are the visible parts of one object, unless the group also has rectangles of
    that class. Rectangles are never merged, because people also group separate objects.
    """
    groups = defaultdict(list)
    for index, (group_id, box) in enumerate(grouped_boxes):
        groups[group_id or index, box.class_name].append(box)
    boxes = []
    for members in groups.values():
        rectangles = [box for box in members if not box.is_outline]
        if rectangles:
            boxes += rectangles
        else:
            corners = np.array([box.corners for box in members]).reshape(-1, 2)
            boxes.append(members[0]._replace(corners=enclose_points(corners)))
    return boxes
