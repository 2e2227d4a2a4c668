"""Reading and writing a detector's predictions on a box benchmark."""

import json
from collections.abc import Sequence
from pathlib import Path

from detinfuse.data.annotations.coco_results import CocoResultsReader
from detinfuse.data.detections import Detections
from detinfuse.data.images import ImageInfo
from detinfuse.data.tables import Row, read_rows
from detinfuse.utils import InputError, format_list
from detinfuse.utils.files import write_text


def write_box_predictions(path: Path, images: Sequence[ImageInfo], predictions: Sequence[Detections]) -> None:
    """Write one JSON line per image. Values are not rounded, so scoring the file reproduces the test's score."""
    lines = []
    for question_id, (image, detections) in enumerate(zip(images, predictions, strict=True), 1):
        objects = detections.as_records_with_descriptors()
        for record, score, box in zip(objects, detections.scores.tolist(), detections.boxes.tolist(), strict=True):
            record.update(score=score, box=box)
        image_record = {
            "question_id": question_id,
            "image": Path(image.path).name,
            "content_hash": image.digest,
            "objects": objects,
        }
        lines.append(json.dumps(image_record) + "\n")
    write_text(path, "".join(lines))


def read_box_predictions(path: Path, annotations_path: Path, images: Sequence[ImageInfo]) -> list[Detections]:
    """Read the predictions for `images`, in their order.

    Args:
        path: A file from `write_box_predictions`, or a COCO results file.
        annotations_path: The benchmark's annotations. They define the ids of a COCO results file.
    """
    rows = read_rows(path, ["image_id"])
    first_row = next(rows, None)
    if first_row is None or "objects" not in first_row.cells:
        detections_by_digest = _read_coco_results(path.expanduser(), annotations_path.expanduser(), images)
    else:
        detections_by_digest = {row.get_text("content_hash"): _parse_objects(row) for row in (first_row, *rows)}
    missing_paths = [image.path for image in images if image.digest not in detections_by_digest]
    if missing_paths:
        raise InputError(
            f"{path} has no predictions for {len(missing_paths):,} images of {annotations_path}:"
            f"{format_list(missing_paths)}"
        )
    return [detections_by_digest[image.digest] for image in images]


def _read_coco_results(path: Path, annotations_path: Path, images: Sequence[ImageInfo]) -> dict[str, Detections]:
    """Read the boxes by image digest. Duplicate images get the first one's boxes, as in the detection cache."""
    reader = CocoResultsReader(path, annotations_path, annotations_path)
    detections_by_digest = {}
    for image in images:
        if image.digest not in detections_by_digest:
            detections_by_digest[image.digest] = reader.get_detections(image)
    return detections_by_digest


def _parse_objects(row: Row) -> Detections:
    try:
        objects = row.cells["objects"]
        labels, scores, boxes = ([record[key] for record in objects] for key in ("label", "score", "box"))
        return Detections(labels, scores, boxes)
    except (KeyError, TypeError, ValueError) as error:
        raise row.make_error(f"'objects' must be a list of objects with 'label', 'score' and 'box' ({error})") from None
