"""Reads Label Studio's JSON and JSON-MIN exports: a list of tasks, whose coordinates are percentages."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detinfuse.data.annotations.coco import read_declared_size
from detinfuse.data.annotations.image_search import ANNOTATION_DIRECTORY_NAMES
from detinfuse.data.annotations.label_studio_images import TaskImageFinder, get_image_url
from detinfuse.data.annotations.raw import (
    RawAnnotations,
    RawBox,
    RawImage,
    get_dataset_root,
    read_json_prefix,
    read_list,
)
from detinfuse.data.annotations.shapes import POINTS_OR_LINES, enclose_ellipse, enclose_points, parse_points
from detinfuse.data.tables import Row
from detinfuse.data.tables.json_files import iter_list_rows
from detinfuse.utils import format_list

logger = logging.getLogger(__name__)

SIGNATURE = re.compile(rb'\s*\[.*?"(from_name|lead_time|total_annotations)"\s*:', re.DOTALL)
LABEL_FIELDS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")
GEOMETRY_FIELDS = ("x", "y", "width", "height", "radiusx", "radiusy", "rotation", "points")
UNSUPPORTED_FIELDS = {
    "rle": "a brush mask",
    "imagedataurl": "a bitmask",
    "vertices": "a vector path",
    "sequence": "a video track",
}


class _Annotation(NamedTuple):
    """One person's submission for a task.

    Attributes:
        results: Each has the fields of a result together with those of its `value`.
        rank: Among the annotations of a task, the one with the highest rank is read.
    """

    results: list[Row]
    rank: tuple[bool, str]


class _Task(NamedTuple):
    """`data` has the image's URL. `annotations` excludes drafts, predictions and cancelled annotations."""

    data: Row
    annotations: list[_Annotation]


def is_label_studio(path: Path) -> bool:
    prefix = read_json_prefix(path)
    # Label Studio can also export a question table.
    return bool(SIGNATURE.match(prefix)) and not re.search(rb'"question"\s*:', prefix)


def _get_rank(annotation: Row) -> tuple[bool, str]:
    is_ground_truth = annotation.get_text("ground_truth", "").lower() == "true"
    # ISO 8601 timestamps sort as text.
    return is_ground_truth, annotation.get_text("updated_at", annotation.get_text("created_at", ""))


def _read_task(record: Row) -> _Task:
    annotations = []
    # Before version 1.0, annotations were named completions.
    for cells in read_list(record, record.find_column("annotations|completions") or "annotations"):
        annotation = Row(record.path, record.position, cells)
        if any(annotation.get_text(name, "").lower() == "true" for name in ("was_cancelled", "skipped")):
            continue
        results = [Row(record.path, record.position, result) for result in read_list(annotation, "result")]
        for result in results:
            result.cells |= result.get_nested_row("value").cells
        annotations.append(_Annotation(results, _get_rank(annotation)))
    return _Task(record.get_nested_row("data"), annotations)


def _read_minimal_task(record: Row) -> _Task:
    """Read a JSON-MIN record, which has a task's data and one annotation's results as top-level fields."""
    if not record.has_value("annotation_id"):
        return _Task(record, [])
    lists = (cell for cell in record.cells.values() if isinstance(cell, list))
    results = [Row(record.path, record.position, item) for items in lists for item in items if isinstance(item, dict)]
    return _Task(record, [_Annotation(results, _get_rank(record))])


def _read_tasks(file: Path, annotations: RawAnnotations) -> list[_Task]:
    tasks: dict[object, _Task] = {}
    for record in iter_list_rows(file):
        with annotations.collect_errors():
            if record.has_value("id"):
                record.position = f"task {record.get_text('id')}"
            if isinstance(record.cells.get("data"), dict):
                tasks[record.record_number] = _read_task(record)
                continue
            # JSON-MIN repeats a task for each of its annotations.
            key = record.position, get_image_url(record)
            tasks.setdefault(key, _Task(record, [])).annotations.extend(_read_minimal_task(record).annotations)
    return list(tasks.values())


def _read_size(result: Row) -> tuple[int, int] | None:
    """Return the image's size in the browser, or None for the 1 x 1 of an image that had not loaded."""
    size = read_declared_size(result, "original_width", "original_height")
    return None if size == (1, 1) else size


def _read_corners(region: Row) -> list[float]:
    """Return the normalized x1, y1, x2, y2. `image_rotation` only rotates the view, and not the coordinates."""
    if region.has_value("points"):
        return enclose_points(parse_points(region, region.cells["points"]) / 100)
    angle = math.radians(region.get_numbers("rotation", 1)[0]) if region.has_value("rotation") else 0
    size = _read_size(region)
    if angle and not size:
        raise region.make_error("a rotated region needs original_width and original_height")
    # A rotation preserves lengths in pixels, and not in percentages of two different sides.
    scales = np.array((size or (1, 1)) * 2)
    is_ellipse = region.has_value("radiusx")
    names = ("x", "y", "radiusx", "radiusy") if is_ellipse else ("x", "y", "width", "height")
    x, y, extent_x, extent_y = np.array([region.get_numbers(name, 1)[0] for name in names]) / 100 * scales
    if is_ellipse:
        corners = enclose_ellipse(x, y, extent_x, extent_y, angle)
    else:
        # A rectangle rotates clockwise about its corner at x, y.
        rotation = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
        offsets = np.array([[0, 0], [extent_x, 0], [0, extent_y], [extent_x, extent_y]])
        corners = enclose_points(offsets @ rotation + (x, y))
    return (corners / scales).tolist()


def _group_regions(results: list[Row]) -> list[list[Row]]:
    """Group the results that have a geometry by region. A separate <Labels> tag adds a result to each region."""
    regions = defaultdict(list)
    for result in results:
        for name, description in UNSUPPORTED_FIELDS.items():
            if result.has_value(name):
                raise result.make_error(f"a region is {description}. Only rectangles, polygons and ellipses are read")
        if "x" in result.cells or "points" in result.cells:
            regions[str([result.cells.get(name) for name in GEOMETRY_FIELDS])].append(result)
    return list(regions.values())


def _iter_boxes(regions: list[list[Row]], annotations: RawAnnotations) -> Iterator[RawBox]:
    """Yield a box for each label of each region."""
    for region_number, results in enumerate(regions, 1):
        region = Row(results[0].path, f"{results[0].position}, region {region_number}", results[0].cells)
        # A keypoint has a width, which is the size of its marker.
        is_keypoint = "keypointlabels" in region.cells or region.get_text("type", "") == "keypoint"
        if is_keypoint:
            annotations.dropped_counts[POINTS_OR_LINES] += 1
            continue
        with annotations.collect_errors():
            class_names = [name for row in results for field in LABEL_FIELDS for name in row.get_text_list(field)]
            if not class_names or not all(class_names):
                raise region.make_error("the region has no label")
            corners = _read_corners(region)
            is_outline = not region.has_value("height") or bool(region.cells.get("rotation"))
            for class_name in class_names:
                yield RawBox(class_name, corners, region.location, is_normalized=True, is_outline=is_outline)


def _read_image(task: _Task, image_finder: TaskImageFinder, split: str, annotations: RawAnnotations) -> RawImage:
    annotation = max(reversed(task.annotations), key=lambda candidate: candidate.rank)
    regions = _group_regions(annotation.results)
    first_results = [results[0] for results in regions]
    if len({(row.get_text("to_name", ""), row.get_text("item_index", "")) for row in first_results}) > 1:
        raise task.data.make_error("the task has regions on several images. Only tasks with one image are read")
    boxes = list(_iter_boxes(regions, annotations))
    size = next(filter(None, map(_read_size, first_results)), None)
    image_path = image_finder.find_image(task.data, get_image_url(task.data))
    return RawImage(image_path, task.data.location, split, size, boxes, allows_resizing=True)


def read_label_studio(file: Path, image_root: Path | None, split: str, annotations: RawAnnotations) -> None:
    """Append the annotated tasks of one export to `annotations`, assigning them to `split`."""
    image_finder = TaskImageFinder(image_root or get_dataset_root(file.parent, ANNOTATION_DIRECTORY_NAMES))
    skipped_tasks = []
    ambiguous_tasks = []
    for task in _read_tasks(file, annotations):
        if not task.annotations:
            skipped_tasks.append(task.data.position)
            continue
        ground_truth_count = sum(annotation.rank[0] for annotation in task.annotations)
        if len(task.annotations) > 1 and ground_truth_count != 1:
            ambiguous_tasks.append(task.data.position)
        with annotations.collect_errors():
            annotations.images.append(_read_image(task, image_finder, split, annotations))
    if skipped_tasks:
        logger.warning(
            f"{file}: {len(skipped_tasks):,} tasks have no submitted annotation, and are skipped. Drafts, predictions "
            f"and cancelled annotations are not read:{format_list(skipped_tasks)}"
        )
    if ambiguous_tasks:
        logger.warning(
            f"{file}: {len(ambiguous_tasks):,} tasks have several annotations, so the last updated one is read. "
            f"To select another, mark it as ground truth:{format_list(ambiguous_tasks)}"
        )
