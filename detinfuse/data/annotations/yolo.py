"""Reads YOLO annotations: a `data.yaml` with ultralytics' semantics, or a directory with one or more class lists."""

from pathlib import Path

from detinfuse.data.annotations.raw import RawAnnotations, RawBox, convert_center_to_corners, get_dataset_root
from detinfuse.data.annotations.yolo_classes import (
    YAML_SUFFIXES,
    ClassList,
    check_class_ids,
    find_class_list,
    find_class_lists,
    read_class_list,
    select_class_list,
)
from detinfuse.data.annotations.yolo_images import (
    ImageLabelPair,
    find_label_files,
    match_directory_images,
    match_yaml_images,
)
from detinfuse.data.tables import Row
from detinfuse.data.tables.json_files import iter_text_lines
from detinfuse.utils import InputError


def is_yolo(path: Path, recursive: bool = False) -> bool:
    """Return whether `path` is a YOLO dataset. A YAML file in a subdirectory counts only if `recursive`."""
    if path.is_file() and path.suffix.lower() not in (".data", ".names"):
        return path.suffix.lower() in YAML_SUFFIXES
    root = _get_root(path)
    class_lists = find_class_lists(root)
    if recursive or any(class_list.config and class_list.file.parent == root for class_list in class_lists):
        return bool(class_lists)
    # labelImg also writes a classes.txt next to Pascal VOC files.
    return any(not class_list.config for class_list in class_lists) and bool(find_label_files(root))


def _get_root(path: Path) -> Path:
    return path.parent if path.is_file() else get_dataset_root(path, ("labels",))


def _has_visibility_flags(values: list[float]) -> bool:
    """Return whether `values` look like a box followed by (x, y, visibility) keypoints, rather than a polygon."""
    if len(values) % 3 != 1:
        return False
    flags = set(values[6::3])
    # A polygon has an even number of values, none of which is 2.
    return flags <= {0, 1, 2} and (2 in flags or len(values) % 2 == 1)


def _read_corners(row: Row, keypoint_value_count: int) -> list[float]:
    """Return the normalized x1, y1, x2, y2 of a box, pose or polygon row.

    Args:
        keypoint_value_count: The number of keypoint values per row from `data.yaml`, or 0 if it declares none.
    """
    values = row.get_numbers("box", max(len(row.cells["box"]), 4))
    is_pose = len(values) - 4 == keypoint_value_count if keypoint_value_count else _has_visibility_flags(values)
    if len(values) == 4 or is_pose:
        return convert_center_to_corners(*values[:4])
    if len(values) % 2 or keypoint_value_count:
        raise row.make_error(f"the {len(values)} numbers after the class id are not a box, a polygon or a pose")
    return [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]


def _read_boxes(file: Path, class_list: ClassList, annotations: RawAnnotations) -> list[RawBox]:
    """Return the valid boxes of a label file, and append an error to `annotations` for each invalid line."""
    keypoint_value_count = class_list.count_keypoint_values()
    boxes = []
    for line_number, cells in enumerate(map(str.split, iter_text_lines(file)), 1):
        if not cells:
            continue
        with annotations.collect_errors():
            row = Row(file, f"line {line_number}", {"class": cells[0], "box": cells[1:]})
            class_id = str(row.get_integer("class"))
            if not class_list.names.get(class_id):
                raise row.make_error(f"unknown class id {class_id}")
            corners = _read_corners(row, keypoint_value_count)
            boxes.append(RawBox(class_list.names[class_id], corners, row.location, is_normalized=True))
    return boxes


def _read_pairs(pairs: list[ImageLabelPair], class_lists: list[ClassList], annotations: RawAnnotations) -> None:
    lists_by_directory = {}
    for directory in sorted({file.parent for _, file in pairs if file}):
        lists_by_directory[directory] = select_class_list(directory, class_lists)
        check_class_ids(directory, lists_by_directory[directory])
    distinct_lists = {class_list.file: class_list for class_list in lists_by_directory.values()}
    for class_list in distinct_lists.values():
        annotations.categories += filter(None, class_list.names.values())
    for image, file in pairs:
        annotations.images.append(image)
        # An image without a label file has no objects.
        if file:
            image.boxes = _read_boxes(file, lists_by_directory[file.parent], annotations)


def read_yolo(path: Path, image_root: Path | None, annotations: RawAnnotations) -> None:
    """Append the images and boxes of a YOLO dataset to `annotations`. `path` is its directory or a file in that."""
    root = _get_root(path)
    is_yaml = path.is_file() and path.suffix.lower() in YAML_SUFFIXES
    root_list = read_class_list(path) if is_yaml else find_class_list(root)
    if is_yaml and not (root_list and root_list.names):
        raise InputError(f"{path}: the key `names` is missing or empty. It must list the YOLO class names")
    # A YAML file applies to everything below it, as in ultralytics.
    class_lists = [root_list] if root_list and root_list.config else find_class_lists(root)
    export_directories: list[Path] = []
    for class_list in class_lists:
        is_nested = any(map(class_list.file.is_relative_to, export_directories))
        if class_list.has_splits and not image_root and not is_nested:
            export_directories.append(class_list.file.parent)
            _read_pairs(match_yaml_images(class_list), [class_list], annotations)
    if root not in export_directories:
        _read_pairs(match_directory_images(root, image_root, export_directories, annotations), class_lists, annotations)
