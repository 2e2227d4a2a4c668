"""Detects the format of box annotations, reads them, and validates them against their images."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detinfuse.data.annotations.box_table import is_box_table, read_box_table
from detinfuse.data.annotations.coco import check_declared_size, is_coco, read_coco
from detinfuse.data.annotations.cvat import is_cvat, read_cvat
from detinfuse.data.annotations.dataset import AnnotatedImage, BoxDataset
from detinfuse.data.annotations.label_studio import is_label_studio, read_label_studio
from detinfuse.data.annotations.labelme import is_labelme, read_labelme
from detinfuse.data.annotations.raw import RawAnnotations, RawBox, RawImage, infer_split_from_path
from detinfuse.data.annotations.voc import is_voc, read_voc
from detinfuse.data.annotations.yolo import is_yolo, read_yolo
from detinfuse.data.class_names import build_rename_map
from detinfuse.data.detections import Detections
from detinfuse.data.images import ImageInfo, check_images
from detinfuse.data.inflection import pluralize_name, to_readable_name
from detinfuse.utils import InputError, format_list
from detinfuse.utils.case_folding import get_class_key

logger = logging.getLogger(__name__)

# The fraction of the image size by which a box may exceed the image. Annotation tools round, and do not always clip.
MAX_OVERHANG = 0.05

# A class name and normalized x1, y1, x2, y2.
_NormalizedBox = tuple[str, tuple[float, ...]]


class _Reader(NamedTuple):
    """A format that is found at `first_path`. `read_annotations` takes the image root and the output."""

    format_name: str
    first_path: Path
    read_annotations: Callable[[Path | None, RawAnnotations], None]


def _list_nested_files(path: Path) -> list[Path]:
    """Return the file `path`, or the sorted files up to two directories below it that are not hidden."""
    if path.is_file():
        return [path]
    return sorted(file for pattern in ("[!.]*", "[!.]*/[!.]*", "[!.]*/[!.]*/[!.]*") for file in path.glob(pattern))


def _find_annotation_files(path: Path, has_format: Callable[[Path], bool]) -> list[Path]:
    """Return the JSON files and tables that satisfy `has_format`: `path` itself, or those below it."""
    if path.is_file():
        return [path] if has_format(path) else []
    files = [file for file in _list_nested_files(path) if file.suffix.lower() in (".json", ".csv", ".tsv", ".xlsx")]
    # Skip COCO's caption and keypoint files, which are in the same directory as its `instances` files.
    instance_directories = {file.parent for file in files if file.name.startswith("instances")}
    files = [file for file in files if file.name.startswith("instances") or file.parent not in instance_directories]
    return list(filter(has_format, files))


def _select_dataset_reader(path: Path) -> _Reader | None:
    """Return the reader of a YOLO, Pascal VOC, COCO or table dataset at `path`, if there is one."""
    if is_yolo(path):
        return _Reader("YOLO", path, partial(read_yolo, path))
    if is_voc(path):
        return _Reader("Pascal VOC", path, partial(read_voc, path))
    for format_name, has_format, read_file in (("COCO", is_coco, read_coco), ("table", is_box_table, read_box_table)):
        if files := _find_annotation_files(path, has_format):
            return _Reader(format_name, files[0], partial(_read_files, read_file, files, path))
    # Last, because another format's directory may contain a YOLO conversion or training run.
    return _Reader("YOLO", path, partial(read_yolo, path)) if is_yolo(path, recursive=True) else None


def _list_readers(path: Path) -> list[_Reader]:
    """Return a reader for each format that is found at `path`, in order of precedence."""
    dataset_reader = _select_dataset_reader(path)
    if dataset_reader and path.is_file():
        return [dataset_reader]
    readers = [dataset_reader] if dataset_reader else []
    nested_files = _list_nested_files(path)
    for format_name, has_format, read_files in (
        ("CVAT", is_cvat, partial(_read_files, read_cvat)),
        ("Label Studio", is_label_studio, partial(_read_files, read_label_studio)),
        ("LabelMe", is_labelme, read_labelme),
    ):
        if files := list(filter(has_format, nested_files)):
            readers.append(_Reader(format_name, files[0], partial(read_files, files, path)))
    return readers


def _read_files(
    read_file: Callable[[Path, Path | None, str, RawAnnotations], None],
    files: list[Path],
    root: Path,
    image_root: Path | None,
    annotations: RawAnnotations,
) -> None:
    for file in files:
        read_file(file, image_root, infer_split_from_path(file.relative_to(root)), annotations)


def contains_box_annotations(path: Path) -> bool:
    return path.exists() and bool(_list_readers(path.absolute()))


def read_box_dataset(
    path: Path, image_root: Path | None = None, class_names: Mapping[str, str] | None = None
) -> BoxDataset:
    """Read and validate all splits of an annotation file or directory.

    Args:
        image_root: The directory of the images. None uses the format's conventional directories.
        class_names: Maps class names in the annotations to new names.

    Raises:
        InputError: If the format is not recognized or any annotation is invalid. The message lists the invalid rows.
    """
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    readers = _list_readers(path.absolute())
    if not readers:
        raise InputError(
            f"{path}: not a format of box labels that detinfuse reads. Expected COCO, YOLO with its class names in "
            "data.yaml or classes.txt, Pascal VOC, CVAT XML, Label Studio JSON, LabelMe JSON, or a table with the "
            "columns image, class, xmin, ymin, xmax, ymax"
        )
    reader, *unused_readers = readers
    for unused_reader in unused_readers:
        logger.warning(
            f"{path}: reading the {reader.format_name} annotations, and not those of {unused_reader.format_name}, "
            f"such as {unused_reader.first_path}. To read those, pass a file or directory that contains no others."
        )
    annotations = RawAnnotations()
    reader.read_annotations(image_root.absolute() if image_root else None, annotations)
    final_names = _canonicalize_class_names(annotations, class_names or {})
    images = _validate_images(annotations, final_names)
    if annotations.errors:
        # Numbers are zero-padded so that row 9 sorts before row 10.
        errors = sorted(
            annotations.errors, key=lambda error: re.sub(r"\d+", lambda match: match[0].zfill(12), str(error))
        )
        raise InputError(f"{len(errors):,} annotations are invalid:{format_list(errors, 50)}")
    for reason, count in annotations.dropped_counts.items():
        logger.warning(f"{path}: {count:,} {reason}, and are dropped.")
    dataset = BoxDataset(images, sorted(set(final_names.values())))
    classes = dataset.classes
    if not classes:
        raise InputError(f"{path}: the annotations contain no boxes")
    _check_distinct_plurals(classes, path)
    unassigned_paths = [annotated.image.path for annotated in images if not annotated.split]
    if unassigned_paths and any(annotated.split == "train" for annotated in images):
        logger.warning(
            f"{path}: {len(unassigned_paths):,} images are in no split, and are unused:{format_list(unassigned_paths)}"
        )
    return dataset._replace(class_groups=_find_class_groups(annotations.supercategories, final_names, classes))


def _find_class_groups(
    supercategories: Mapping[str, str], final_names: Mapping[str, str], classes: Sequence[str]
) -> dict[str, list[str]]:
    """Return the supercategories that have several of `classes`. `final_names` maps raw class names to those."""
    groups = defaultdict(set)
    for raw_name, supercategory in supercategories.items():
        # Roboflow writes "none" for a class without a supercategory.
        if final_names[raw_name] in classes and get_class_key(supercategory) not in ("", "none"):
            groups[supercategory].add(final_names[raw_name])
    return {name: sorted(members) for name, members in sorted(groups.items()) if len(members) > 1}


def _canonicalize_class_names(annotations: RawAnnotations, class_names: Mapping[str, str]) -> dict[str, str]:
    """Map each raw class name to its final name, after applying `class_names`.

    Variants such as `Dog` and `dog` are merged into one spelling: preferably NFC, and then the most frequent.
    """
    name_counts = Counter(annotations.categories)
    name_counts.update(box.class_name for image in annotations.images for box in image.boxes)
    new_names = build_rename_map(name_counts, class_names)
    ranked_names = sorted(
        name_counts, key=lambda name: (not unicodedata.is_normalized("NFC", name), -name_counts[name], name)
    )
    spellings_by_key: dict[str, str] = {}
    final_names = {}
    for raw_name in ranked_names:
        new_name = new_names.get(raw_name, raw_name)
        key = get_class_key(new_name.replace("_", " ").replace("-", " "))
        final_names[raw_name] = spellings_by_key.setdefault(key, new_name)
    return final_names


def _check_distinct_plurals(classes: Iterable[str], path: Path) -> None:
    names_by_plural: dict[str, str] = {}
    for name in classes:
        plural = pluralize_name(to_readable_name(name))
        other_name = names_by_plural.setdefault(get_class_key(plural), name)
        if other_name != name:
            raise InputError(
                f"{path}: the classes {other_name} and {name} both have the plural '{plural}', so questions cannot "
                f"distinguish them. Rename one: --detection.class_names '{{{name}: NEW NAME}}'"
            )


def _validate_images(annotations: RawAnnotations, final_names: Mapping[str, str]) -> list[AnnotatedImage]:
    """Return the valid images in a format-independent order, and append every error to `annotations.errors`."""
    image_infos = check_images(str(raw_image.path) for raw_image in annotations.images)
    images: dict[tuple[str, str], AnnotatedImage] = {}
    for raw_image in annotations.images:
        with annotations.collect_errors():
            image = image_infos[str(raw_image.path)]
            if isinstance(image, InputError):
                raise InputError(f"{raw_image.location}: {image}")
            annotated = _validate_boxes(raw_image, image, final_names, annotations)
            previous = images.setdefault((image.path, raw_image.split), annotated)
            if previous is not annotated and previous.boxes.as_records() != annotated.boxes.as_records():
                raise InputError(f"{raw_image.location}: {image.path} is listed twice, with different boxes")
    return sorted(images.values(), key=lambda annotated: (Path(annotated.image.path).name, annotated.image.digest))


def _has_aspect_ratio(image: ImageInfo, size: tuple[int, int] | None) -> bool:
    """Return whether `size`, a (width, height), is that of `image` times one factor, with each side rounded."""
    if not size:
        return False
    return abs(size[0] * image.height - size[1] * image.width) <= max(*size, image.width, image.height)


def _validate_boxes(
    raw_image: RawImage, image: ImageInfo, final_names: Mapping[str, str], annotations: RawAnnotations
) -> AnnotatedImage:
    """Normalize the boxes of one image, dropping those with zero area and exact duplicates."""
    if not (raw_image.allows_resizing and _has_aspect_ratio(image, raw_image.size)):
        check_declared_size(raw_image.size, raw_image.location, image.path, (image.width, image.height))
    # Dicts serve as ordered sets.
    objects: dict[_NormalizedBox, None] = {}
    crowds: dict[_NormalizedBox, None] = {}
    for box in raw_image.boxes:
        with annotations.collect_errors():
            corners = _normalize_corners(box, image)
            x1, y1, x2, y2 = corners
            normalized_box = final_names[box.class_name], corners
            target = crowds if box.is_crowd else objects
            if not box.is_crowd and (x1 == x2 or y1 == y2):
                annotations.dropped_counts["boxes have no area"] += 1
            elif normalized_box in target:
                annotations.dropped_counts["boxes are duplicates"] += 1
            else:
                target[normalized_box] = None
    return AnnotatedImage(image, _build_detections(objects), _build_detections(crowds), raw_image.split)


def _normalize_corners(box: RawBox, image: ImageInfo) -> tuple[float, ...]:
    """Return the axis-aligned x1, y1, x2, y2 of `box` as fractions of the image size, clipped to [0, 1]."""
    if not box.is_normalized and max(box.corners) <= 2 and any(value % 1 for value in box.corners):
        raise InputError(f"{box.location}: the box coordinates are between 0 and 1, but this format requires pixels")
    width, height = (1, 1) if box.is_normalized else (image.width, image.height)
    left, top, right, bottom = box.get_enclosing_corners()
    corners = left / width, top / height, right / width, bottom / height
    x1, y1, x2, y2 = corners
    # A rotated box or an ellipse may extend far outside the image while its object is inside. Its center is checked.
    checked_values = ((x1 + x2) / 2, (y1 + y2) / 2) if box.rotation or box.is_outline else corners
    is_outside = min(checked_values) < -MAX_OVERHANG or max(checked_values) > 1 + MAX_OVERHANG
    if not box.is_crowd and (is_outside or x1 > x2 or y1 > y2):
        raise InputError(
            f"{box.location}: the box lies outside its image, or has a negative size. "
            f"Its normalized x1, y1, x2, y2 are {[round(value, 2) for value in corners]}"
        )
    return tuple(min(max(value, 0), 1) for value in corners)


def _build_detections(boxes: Collection[_NormalizedBox]) -> Detections:
    return Detections([name for name, _ in boxes], np.ones(len(boxes)), [corners for _, corners in boxes])
