"""Reads a table with one box per row. A row without coordinates declares an image without objects."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from detinfuse.data.annotations.coco import list_image_directories, read_declared_size
from detinfuse.data.annotations.raw import RawAnnotations, RawBox, RawImage, check_unrotated, find_images
from detinfuse.data.tables import Row, read_rows
from detinfuse.data.tables.reading import is_table
from detinfuse.data.tables.splits import assign_splits
from detinfuse.utils import InputError

IMAGE_COLUMNS = "image|filename|file_name|image_path|image_name|file|path"
CLASS_COLUMNS = "class|label|class_name|label_name|category|name"
# The accepted names of the four coordinate columns, for each box format.
XYXY_COLUMNS = ["xmin ymin xmax ymax", "x_min y_min x_max y_max", "x1 y1 x2 y2", "left top right bottom"]
XYWH_COLUMNS = ["left top width height", "xmin ymin width height", "bbox_x bbox_y bbox_width bbox_height"]
CXCYWH_COLUMNS = ["x_center y_center width height", "cx cy w h"]
COORDINATE_COLUMNS = [names.split() for names in XYXY_COLUMNS + XYWH_COLUMNS + CXCYWH_COLUMNS]
# `x` is ambiguous. It is included so that such a table is recognized, and gets a specific error.
X_COLUMNS = "|".join(dict.fromkeys([*(names[0] for names in COORDINATE_COLUMNS), "x"]))
# A table whose coordinates are all below this value has fractions of the image size, not pixels.
MAX_NORMALIZED_COORDINATE = 1.1


def is_box_table(path: Path) -> bool:
    if not is_table(path):
        return False
    try:
        first_row = next(read_rows(path, [IMAGE_COLUMNS, X_COLUMNS]), None)
    except InputError:
        return False
    return bool(first_row and first_row.find_column(X_COLUMNS) and "question" not in first_row.cells)


def _find_coordinate_columns(path: Path, rows: Sequence[Row]) -> list[str]:
    for columns in COORDINATE_COLUMNS:
        if any(row.cells.keys() >= set(columns) for row in rows):
            return columns
    raise InputError(
        f"{path}: the box format is ambiguous, since x and y could be a corner or the center. "
        f"Name the columns {XYXY_COLUMNS[0]}, or {XYWH_COLUMNS[0]}, or {CXCYWH_COLUMNS[0]}"
    )


def _read_box(row: Row, columns: list[str]) -> RawBox:
    check_unrotated(row)
    class_name = row.get_text(row.find_column(CLASS_COLUMNS) or "class")
    values = [row.get_numbers(column, 1)[0] for column in columns]
    if " ".join(columns) in XYXY_COLUMNS:
        return RawBox(class_name, values, row.location)
    x, y, width, height = values
    if " ".join(columns) in CXCYWH_COLUMNS:
        x -= width / 2
        y -= height / 2
    return RawBox(class_name, [x, y, x + width, y + height], row.location)


def read_box_table(path: Path, image_root: Path | None, default_split: str, annotations: RawAnnotations) -> None:
    """Append the images and boxes of one table to `annotations`. A `split` column overrides `default_split`."""
    rows_by_image = defaultdict(list)
    for row in read_rows(path, [IMAGE_COLUMNS, X_COLUMNS]):
        with annotations.collect_errors():
            image_name = row.get_text(row.find_column(IMAGE_COLUMNS) or "image")
            rows_by_image[Path(image_name.replace("\\", "/"))].append(row)
    first_rows = [rows[0] for rows in rows_by_image.values()]
    columns = _find_coordinate_columns(path, first_rows)
    splits = assign_splits({row.get_text("split", default_split) for row in first_rows})
    image_paths = find_images(list(rows_by_image), [image_root] if image_root else list_image_directories(path))
    images = []
    for image_path, rows in zip(image_paths, rows_by_image.values(), strict=True):
        split = splits[rows[0].get_text("split", default_split)] or default_split
        image = RawImage(image_path, rows[0].location, split)
        images.append(image)
        for row in rows:
            with annotations.collect_errors():
                # `width` and `height` are the image's size, unless they are the box's.
                if "width" not in columns:
                    image.size = read_declared_size(row)
                if any(map(row.has_value, columns)):
                    image.boxes.append(_read_box(row, columns))
    if all(max(box.corners) < MAX_NORMALIZED_COORDINATE for image in images for box in image.boxes):
        for image in images:
            image.boxes = [box._replace(is_normalized=True) for box in image.boxes]
    annotations.images += images
