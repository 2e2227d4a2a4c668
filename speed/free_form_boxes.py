"""COCO boxes and their geometry, for free_form_questions.py. It shares no code with detinfuse, which it tests."""

import itertools
import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MIN_CENTER_DISTANCE = 0.1  # Fraction of the image width or height.
ABSENT_ANSWER = "None was found"
COUNTABLE_NAMES = {"skis": "pair of skis", "scissors": "pair of scissors", "broccoli": "piece of broccoli"}


@dataclass(frozen=True)
class Box:
    """Bounding box in coordinates normalized to [0, 1]."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def center_x(self) -> float:
        return (self.left + self.right) / 2

    @property
    def center_y(self) -> float:
        return (self.top + self.bottom) / 2


# By class name.
Boxes = dict[str, list[Box]]


@dataclass
class Image:
    """Annotations of one image. `boxes` excludes `crowd_classes`; `detections` has the most confident box first."""

    path: Path
    boxes: Boxes
    crowd_classes: set[str]
    detections: Boxes = field(default_factory=dict)


def normalize_name(name: str) -> str:
    """Return a class name as a lower-case, singular, countable noun phrase."""
    name = name.lower().replace("_", " ").replace("-", " ").strip()
    if name in COUNTABLE_NAMES:
        return COUNTABLE_NAMES[name]
    return name[:-1] if name.endswith("s") and not name.endswith(("ss", "us", "is", "es")) else name


def get_side(box: Box) -> str | None:
    """Return Left or Right, or None if the center is within MIN_CENTER_DISTANCE of the middle."""
    if abs(box.center_x - 0.5) < MIN_CENTER_DISTANCE:
        return None
    return "Left" if box.center_x < 0.5 else "Right"


def evaluate_relation(subject: Box, relation: str, reference: Box) -> bool | None:
    """Return whether `subject` is in `relation` to `reference`, or None if the geometry is ambiguous."""
    offset_x, offset_y = subject.center_x - reference.center_x, subject.center_y - reference.center_y
    if relation.endswith(("left of", "right of")):
        return None if abs(offset_x) < MIN_CENTER_DISTANCE else (offset_x < 0) == relation.endswith("left of")
    overlap_x = min(subject.right, reference.right) - max(subject.left, reference.left)
    overlap_y = min(subject.bottom, reference.bottom) - max(subject.top, reference.top)
    if overlap_y <= 0 and abs(offset_y) >= MIN_CENTER_DISTANCE:
        is_satisfied = (offset_y < 0) == (relation == "above")
        # "under" implies horizontal overlap, so a diagonal pair is ambiguous.
        return None if is_satisfied and relation == "under" and overlap_x <= 0 else is_satisfied
    min_height = min(subject.bottom - subject.top, reference.bottom - reference.top)
    is_level = overlap_y >= min_height / 2 and abs(offset_y) < MIN_CENTER_DISTANCE
    return False if is_level and overlap_x <= 0 and abs(offset_x) >= MIN_CENTER_DISTANCE else None


def count_boxes(boxes: Boxes, *names: str) -> int:
    return sum(len(boxes.get(name, [])) for name in names)


def list_sides(boxes: Boxes, name: str) -> list[str]:
    """Return the side of each box of the class `name`, however near to the middle it is."""
    return ["Left" if box.center_x < 0.5 else "Right" for box in boxes.get(name, [])]


def get_first_side(boxes: Boxes, name: str) -> str:
    return next(iter(list_sides(boxes, name)), ABSENT_ANSWER)


def has_relation(boxes: Boxes, subject_name: str, relation: str, reference_name: str) -> bool:
    """Return whether any pair of boxes is in `relation`. The centers decide where the geometry is ambiguous."""

    def evaluate_pair(subject: Box, reference: Box) -> bool:
        if (result := evaluate_relation(subject, relation, reference)) is not None:
            return result
        if relation.endswith(("left of", "right of")):
            return (subject.center_x < reference.center_x) == relation.endswith("left of")
        return (subject.center_y < reference.center_y) == (relation == "above")

    pairs = itertools.product(boxes.get(subject_name, []), boxes.get(reference_name, []))
    return any(itertools.starmap(evaluate_pair, pairs))


def load_instances(
    instances_path: Path, image_directory: Path, results_path: Path | None, threshold: float
) -> tuple[list[Image], list[str]]:
    """Return the images sorted by file name and the names of the classes with at least one annotation.

    Args:
        results_path: A COCO results file, whose boxes above `threshold` become the images' `detections`.
    """
    instances = json.loads(instances_path.read_text(encoding="utf-8"))
    names = {category["id"]: normalize_name(category["name"]) for category in instances["categories"]}
    annotations = defaultdict(list)
    for annotation in instances["annotations"]:
        annotations[annotation["image_id"]].append(annotation)
    results = json.loads(results_path.read_text(encoding="utf-8")) if results_path else []
    detections = defaultdict(list)
    for result in sorted(results, key=lambda item: -item["score"]):
        if result["score"] > threshold:
            detections[result["image_id"]].append(result)

    def group_boxes(items: list[dict[str, Any]], width: int, height: int) -> Boxes:
        boxes: Boxes = {}
        for item in items:
            left, top, box_width, box_height = item["bbox"]
            box = Box(left / width, top / height, (left + box_width) / width, (top + box_height) / height)
            boxes.setdefault(names[item["category_id"]], []).append(box)
        return boxes

    images = []
    for record in sorted(instances["images"], key=lambda item: item["file_name"]):
        width, height = record["width"], record["height"]
        crowd_classes = {names[item["category_id"]] for item in annotations[record["id"]] if item.get("iscrowd")}
        countable = [item for item in annotations[record["id"]] if names[item["category_id"]] not in crowd_classes]
        boxes, detected_boxes = (group_boxes(items, width, height) for items in (countable, detections[record["id"]]))
        images.append(Image(image_directory.absolute() / record["file_name"], boxes, crowd_classes, detected_boxes))
    return images, sorted({names[annotation["category_id"]] for annotation in instances["annotations"]})
