"""Reads Pascal VOC annotations: one XML file per image, with splits in `ImageSets/Main` or as subdirectories."""

import functools
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from detinfuse.data.annotations.coco import read_declared_size
from detinfuse.data.annotations.image_search import ANNOTATION_DIRECTORY_NAMES, index_images_by_stem, select_image
from detinfuse.data.annotations.raw import (
    RawAnnotations,
    RawBox,
    RawImage,
    convert_center_to_corners,
    get_dataset_root,
    infer_split_from_path,
    read_cvat_rotation,
)
from detinfuse.data.annotations.xml_files import parse_xml, read_root_tag
from detinfuse.data.images import has_image_suffix
from detinfuse.data.tables import Row
from detinfuse.data.tables.json_files import MAX_ROW_BYTES, iter_text_lines
from detinfuse.data.tables.splits import match_split_name
from detinfuse.utils import InputError
from detinfuse.utils.case_folding import fold_name

# CVAT's annotations, and Label Studio's labeling configuration.
OTHER_ROOT_TAGS = ("annotations", "View")


def _iter_voc_files(path: Path) -> Iterator[Path]:
    """Yield `path` or the XML files under it, skipping hidden ones and those of other annotation tools."""
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.rglob("*.[xX][mM][lL]") if "/." not in f"/{file.relative_to(path)}")
    return (file for file in files if file.suffix.lower() == ".xml" and read_root_tag(file) not in OTHER_ROOT_TAGS)


def is_voc(path: Path) -> bool:
    return any(_iter_voc_files(path))


def _read_split_lists(directory: Path) -> dict[str, str]:
    """Map image stems, exact and case-folded, to splits. Other lists take precedence over `trainval`."""
    splits: dict[str, str] = {}
    for file in sorted((directory / "ImageSets/Main").glob("*.txt"), key=lambda file: file.stem != "trainval"):
        split = "train" if file.stem == "trainval" else match_split_name(file.stem)
        if split:
            paths = (Path(line.strip().replace("\\", "/")) for line in iter_text_lines(file) if line.strip())
            splits |= {path.stem if has_image_suffix(path.name) else path.name: split for path in paths}
    return {fold_name(stem): split for stem, split in splits.items()} | splits


def _build_row(file: Path, position: str, *elements: ElementTree.Element | None) -> Row:
    """Return a row whose cells are the child elements of all `elements`."""
    cells = {child.tag: child.text for element in elements if element is not None for child in element}
    return Row(file, position, cells)


def _read_box(file: Path, position: str, element: ElementTree.Element) -> RawBox:
    rotated_box = element.find("robndbox")
    if rotated_box is not None:
        # roLabelImg's format. The angle is in radians.
        row = _build_row(file, position, element, rotated_box)
        *geometry, angle = (row.get_numbers(name, 1)[0] for name in ("cx", "cy", "w", "h", "angle"))
        return RawBox(row.get_text("name"), convert_center_to_corners(*geometry), row.location, rotation=angle)
    row = _build_row(file, position, element, element.find("bndbox"))
    corners = [row.get_numbers(name, 1)[0] for name in ("xmin", "ymin", "xmax", "ymax")]
    class_name = row.get_text("name")
    attributes = {child.findtext("name"): child.findtext("value") for child in element.iterfind("attributes/attribute")}
    return RawBox(class_name, corners, row.location, rotation=read_cvat_rotation(Row(file, position, attributes)))


def read_voc(path: Path, image_root: Path | None, annotations: RawAnnotations) -> None:
    """Append the images and boxes of one XML file, or of all those under a directory, to `annotations`."""
    directory = path if path.is_dir() else path.parent
    root = get_dataset_root(directory, ANNOTATION_DIRECTORY_NAMES)
    image_root = image_root or root
    images_by_stem = index_images_by_stem(image_root)
    if not images_by_stem:
        raise InputError(f"{image_root}: there are no images in this directory")
    read_split_lists = functools.cache(_read_split_lists)
    for file in _iter_voc_files(path):
        with annotations.collect_errors():
            document = parse_xml(file, MAX_ROW_BYTES)
            if document.tag != "annotation":
                raise InputError(f"{file}: the root element is <{document.tag}>, not Pascal VOC's <annotation>")
            split = infer_split_from_path(file.parent.relative_to(root))
            # <filename> is often stale after files were renamed, so the XML file's stem takes precedence.
            file_name = Path((document.findtext("filename") or file.stem).strip().replace("\\", "/"))
            candidates = images_by_stem[fold_name(file.stem)] or images_by_stem[fold_name(file_name.stem)]
            image_path = select_image(candidates, file, file_name, split, image_root)
            # `root` may contain several exports, so the nearest split lists apply.
            split_lists = (read_split_lists(root / parent) for parent in file.relative_to(root).parents)
            splits: dict[str, str] = next(filter(None, split_lists), {})
            split = splits.get(file.stem) or splits.get(fold_name(file.stem), split)
            size = read_declared_size(_build_row(file, "size", document.find("size")))
            image = RawImage(image_path, str(file), split, size)
            annotations.images.append(image)
            for object_number, element in enumerate(document.findall("object"), 1):
                with annotations.collect_errors():
                    image.boxes.append(_read_box(file, f"object {object_number}", element))
