"""Reads COCO annotations, in the directory layouts of COCO, Roboflow, CVAT and Label Studio."""

from pathlib import Path

from detinfuse.data.annotations.raw import (
    RawAnnotations,
    RawBox,
    RawImage,
    check_unrotated,
    find_images,
    read_cvat_rotation,
)
from detinfuse.data.tables.json_files import detect_json_layout, iter_list_rows
from detinfuse.data.tables.reading import get_table_format
from detinfuse.data.tables.row import Row
from detinfuse.utils import InputError

# `detect --out` adds this field to each image: the directory of `file_name`, relative to the COCO file.
IMAGE_DIRECTORY_FIELD = "detinfuse_directory"


def read_category_names(path: Path) -> dict[str, str]:
    """Map the category IDs of a COCO file to class names."""
    names: dict[str, str] = {}
    for row in iter_list_rows(path, "categories"):
        category_id = row.get_text("id")
        name = row.get_text("name")
        if names.setdefault(category_id, name) != name:
            raise row.make_error(f"the class id {category_id} is already used by {names[category_id]}")
    return names


def read_bbox_corners(row: Row) -> list[float]:
    """Convert the row's `bbox` from x, y, width, height to x1, y1, x2, y2."""
    x, y, width, height = row.get_numbers("bbox", 4)
    if width < 0 or height < 0:
        raise row.make_error(f"'bbox' must be x, y, width, height, but its size {width:g} x {height:g} is negative")
    return [x, y, x + width, y + height]


def read_file_name(image_row: Row) -> Path:
    """Return the row's `file_name`, with Windows separators converted."""
    return Path(image_row.get_text("file_name").replace("\\", "/"))


def list_image_directories(annotation_file: Path) -> list[Path]:
    """Return the directories that may contain the images of `annotation_file`, in order of precedence.

    `annotations/instances_SPLIT.json` corresponds to `images/SPLIT` or `SPLIT`.
    """
    split_name = annotation_file.name.partition(".")[0].rpartition("_")[2]
    roots = [annotation_file.parent]
    if annotation_file.parent.name.lower() == "annotations":
        roots.append(annotation_file.parent.parent)
    return [root / name for name in (f"images/{split_name}", split_name, "images", "data", "") for root in roots]


def read_declared_size(
    image_row: Row, width_column: str = "width", height_column: str = "height"
) -> tuple[int, int] | None:
    """Return the row's (width, height), or None if it is empty or 0, as tools write for an image they cannot read."""
    if not image_row.has_value(width_column):
        return None
    size = image_row.get_integer(width_column), image_row.get_integer(height_column)
    return size if all(size) else None


def check_declared_size(
    declared_size: tuple[int, int] | None, location: str, image_path: str, size: tuple[int, int]
) -> None:
    """Reject pixel coordinates that refer to another size or orientation than the image's upright `size`."""
    if declared_size is not None and declared_size != size:
        raise InputError(
            f"{location}: the declared size is {declared_size[0]} x {declared_size[1]}, "
            f"not the {size[0]} x {size[1]} of {image_path} after applying its EXIF orientation"
        )


def is_coco(path: Path) -> bool:
    is_object = get_table_format(path) == ".json" and detect_json_layout(path) == "object"
    return is_object and all(next(iter_list_rows(path, field), None) for field in ("images", "categories"))


def _read_box(row: Row, class_name: str) -> RawBox:
    is_crowd = row.get_text("iscrowd", "0") in ("1", "True")
    # A crowd may have only a mask.
    corners = (0, 0, 0, 0) if is_crowd and not row.has_value("bbox") else read_bbox_corners(row)
    rotation = 0.0
    # The bbox of a polygon or a mask already encloses the rotated shape.
    if not row.has_value("segmentation"):
        check_unrotated(row)
        if isinstance(row.cells.get("attributes"), dict):
            rotation = read_cvat_rotation(row.get_nested_row("attributes"))
    return RawBox(class_name, corners, row.location, is_crowd=is_crowd, rotation=rotation)


def read_coco(path: Path, image_root: Path | None, split: str, annotations: RawAnnotations) -> None:
    """Append the images and boxes of one COCO file to `annotations`, assigning them to `split`."""
    class_names = read_category_names(path)
    image_rows = list(iter_list_rows(path, "images"))
    annotations.categories += class_names.values()
    for row in iter_list_rows(path, "categories"):
        annotations.supercategories[row.get_text("name")] = row.get_text("supercategory", "")
    directories = [image_root] if image_root else list_image_directories(path)
    if not image_root and image_rows[0].has_value(IMAGE_DIRECTORY_FIELD):
        directories.insert(0, (path.parent / image_rows[0].get_text(IMAGE_DIRECTORY_FIELD)).resolve())
    image_paths = find_images([read_file_name(row) for row in image_rows], directories)
    images: dict[str, RawImage] = {}
    for row, image_path in zip(image_rows, image_paths, strict=True):
        with annotations.collect_errors():
            image_id = row.get_text("id")
            image = images.setdefault(image_id, RawImage(image_path, row.location, split, read_declared_size(row)))
            if image.path != image_path:
                raise row.make_error(f"the image id {image_id} is already used by {image.path.name}")
    annotations.images += images.values()
    for row in iter_list_rows(path, "annotations"):
        with annotations.collect_errors():
            image_id = row.get_text("image_id")
            category_id = row.get_text("category_id")
            if image_id not in images:
                raise row.make_error(f"unknown image id {image_id}")
            if category_id not in class_names:
                raise row.make_error(f"unknown class id {category_id}")
            images[image_id].boxes.append(_read_box(row, class_names[category_id]))
    boxes = [box for image in images.values() for box in image.boxes]
    if boxes and all(box.is_crowd for box in boxes):
        raise InputError(
            f"{path}: all {len(boxes):,} annotations have iscrowd 1, which marks a region of many objects that cannot "
            "be counted. CVAT sets it on every mask. Export boxes or polygons, or set iscrowd to 0"
        )
