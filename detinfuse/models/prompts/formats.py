"""The text formats of detections. `detection.format` selects one by name, or a user's subclass by `class_path`."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict

import numpy as np

from detinfuse.data.detections import Detections
from detinfuse.data.inflection import pluralize_name, to_readable_name

PAPER_OBJECTS_PREFIX = "Here are the central coordinates of certain objects in this image: "
PAPER_TEXTS_PREFIX = "Here are the central coordinates of certain texts in this image: "

# Limits of the compact format.
MAX_POSITIONS_PER_CLASS = 3
MAX_CLASSES_WITH_POSITIONS = 12
MAX_TEXTS = 60

MAX_UNCERTAIN_CLASSES = 4


def _normalize_whitespace(text: str) -> str:
    return " ".join(text.split())


def _format_count(class_name: str, count: int) -> str:
    return f"{count} {pluralize_name(class_name) if count > 1 else class_name}"


def _format_point(point: list[float]) -> str:
    return f"[{', '.join(f'{coordinate:.2f}' for coordinate in point)}]"


def _group_centers_by_class(detections: Detections) -> dict[str, list[list[float]]]:
    centers_by_class = defaultdict(list)
    for label, center in zip(detections.labels, detections.centers.tolist(), strict=True):
        centers_by_class[to_readable_name(label)].append(center)
    return centers_by_class


def sort_in_reading_order(detections: Detections) -> Detections:
    """Sort lines from top to bottom, and each from left to right. A line ends at the bottom of its first box."""
    centers = detections.centers
    line_indices = np.zeros(len(detections))
    line_index = 0
    line_bottom = -1.0
    for index in np.argsort(centers[:, 1], kind="stable"):
        if centers[index, 1] > line_bottom:
            line_index += 1
            line_bottom = detections.boxes[index, 3]
        line_indices[index] = line_index
    return detections.select_rows(np.lexsort((centers[:, 0], line_indices)))


def _select_texts(detections: Detections, limit: int | None) -> tuple[Detections, str]:
    """Return the `limit` highest-scoring texts in reading order, and a suffix that counts the omitted ones."""
    selected = sort_in_reading_order(detections.select_rows(range(len(detections))[:limit]))
    omitted_count = len(detections) - len(selected)
    if not omitted_count:
        return selected, ""
    return selected, f" and {omitted_count} more" if selected else f" {omitted_count} more"


def _describe_side(x: float) -> str:
    if x < 0.45:
        return "left"
    return "right" if x > 0.55 else "middle"


def _describe_position(x: float, y: float) -> str:
    side = _describe_side(x)
    if y < 0.25:
        return f"top {side}"
    return f"bottom {side}" if y > 0.75 else side


def format_uncertain_objects(detections: Detections) -> str:
    """List the highest-scoring classes of below-threshold boxes, each with the side of its best box and no count."""
    classes = list(_group_centers_by_class(detections).items())[:MAX_UNCERTAIN_CLASSES]
    entries = [f"{class_name} ({_describe_side(centers[0][0])})" for class_name, centers in classes]
    return f"Maybe: {', '.join(entries)}."


class TextFormat(ABC):
    """Converts one image's detections to the text of its prompt. The constructor's arguments are the `init_args`.

    Each method gets a non-empty `Detections` above the threshold, sorted by descending score, with boxes as (x1, y1,
    x2, y2) from 0 to 1 in `detection.frame`. If the text is too long, the method is called again with a decreasing
    `limit`, down to 0. A text that is still too long is dropped. The built-in formats keep their counts at any `limit`.

    Users' subclasses override the methods by name, so the names are part of the public API.
    """

    @abstractmethod
    def format_objects(self, detections: Detections, limit: int | None = None) -> str:
        """Return the text for the object detector's boxes, with at most `limit` positions for each class."""

    def format_texts(self, detections: Detections, limit: int | None = None) -> str:
        """Return the text for the OCR model's boxes, with at most `limit` texts. The default is the paper's format."""
        selected, suffix = _select_texts(detections, limit)
        entries = [
            f"'{_normalize_whitespace(text)}'{_format_point(center)}"
            for text, center in zip(selected.labels, selected.centers.tolist(), strict=True)
        ]
        return f"{PAPER_TEXTS_PREFIX}{', '.join(entries)}{suffix}."


class PaperFormat(TextFormat):
    """The paper's sentences, with each box's center."""

    def format_objects(self, detections: Detections, limit: int | None = None) -> str:
        entries = []
        for class_name, centers in _group_centers_by_class(detections).items():
            entry = _format_count(class_name, len(centers))
            if limit != 0:
                points = [_format_point(center) for center in centers[:limit]]
                if len(points) < len(centers):
                    points.append("...")
                entry += f":{{{', '.join(points)}}}"
            entries.append(entry)
        return f"{PAPER_OBJECTS_PREFIX}{', '.join(entries)}."


class RawFormat(TextFormat):
    """The detectors' records, with labels, scores and boxes."""

    def format_objects(self, detections: Detections, limit: int | None = None) -> str:
        records = detections.as_records()
        if limit is None or limit >= len(detections):
            listing = str(records)
        else:
            centers_by_class = _group_centers_by_class(detections)
            listing = ", ".join(
                _format_count(class_name, len(centers)) for class_name, centers in centers_by_class.items()
            )
            if limit:
                listing += f", among them {records[:limit]}"
        return f"Here are the objects detected in this image: {listing}."

    def format_texts(self, detections: Detections, limit: int | None = None) -> str:
        selected, suffix = _select_texts(detections, limit)
        return f"Here are the texts detected in this image: {selected.as_records()}{suffix}."


class CompactFormat(TextFormat):
    """Counts and positions in words, and texts without positions."""

    def format_objects(self, detections: Detections, limit: int | None = None) -> str:
        """Describe positions in words, from left to right. A class with many boxes gets a count for each side."""
        entries = []
        for class_index, (class_name, centers) in enumerate(_group_centers_by_class(detections).items()):
            entry = _format_count(class_name, len(centers))
            if class_index < MAX_CLASSES_WITH_POSITIONS and limit != 0:
                if len(centers) <= MAX_POSITIONS_PER_CLASS:
                    positions = [_describe_position(x, y) for x, y in sorted(centers)]
                else:
                    side_counts = Counter(_describe_side(x) for x, _ in sorted(centers))
                    positions = [f"{count} {side}" for side, count in side_counts.items()]
                entry += f" ({', '.join(positions)})"
            entries.append(entry)
        return f"Objects: {', '.join(entries)}."

    def format_texts(self, detections: Detections, limit: int | None = None) -> str:
        selected, suffix = _select_texts(detections, MAX_TEXTS if limit is None else min(limit, MAX_TEXTS))
        entries = [f'"{_normalize_whitespace(text)}"' for text in selected.labels]
        return f"Text: {', '.join(entries)}{suffix}."


# By the value of `detection.format`.
TEXT_FORMATS = {"paper": PaperFormat(), "raw": RawFormat(), "compact": CompactFormat()}
