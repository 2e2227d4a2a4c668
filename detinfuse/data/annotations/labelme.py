"""Reads LabelMe annotations: one JSON file per image. AnyLabeling and X-AnyLabeling write the same format."""

import math
import os
import re
from functools import cached_property
from pathlib import Path

from detinfuse.data.annotations.coco import read_declared_size
from detinfuse.data.annotations.image_search import (
    ANNOTATION_DIRECTORY_NAMES,
    index_images_by_stem,
    save_base64_image,
    select_image,
)
from detinfuse.data.annotations.raw import (
    RawAnnotations,
    RawBox,
    RawImage,
    get_dataset_root,
    infer_split_from_path,
    read_json_prefix,
    read_list,
)
from detinfuse.data.annotations.shapes import (
    POINTS_OR_LINES,
    enclose_ellipse,
    enclose_points,
    merge_groups,
    parse_points,
)
from detinfuse.data.file_names import PathResolver
from detinfuse.data.tables import Row
from detinfuse.data.tables.json_files import read_json_object
from detinfuse.utils.case_folding import fold_name

# `shapes` alone is insufficient, because CVAT's backups and Lottie animations have that key too.
SIGNATURE = re.compile(rb'\s*\{.*?"(imagePath|imageData|shape_type)"\s*:', re.DOTALL)
POINT_AND_LINE_TYPES = ("point", "points", "line", "linestrip")
# LabelMe's own converters reserve these labels for regions that are not objects.
RESERVED_LABELS = ("__ignore__", "_background_")


def is_labelme(path: Path) -> bool:
    return bool(SIGNATURE.match(read_json_prefix(path)))


class _ImageFinder:
    """Finds the image of each JSON file under `root`. `image_root` overrides the directory in `imagePath`."""

    def __init__(self, root: Path, image_root: Path | None) -> None:
        self._has_image_root = image_root is not None
        self._image_root = image_root or root
        self._resolver = PathResolver()

    @cached_property
    def _images_by_stem(self) -> dict[str, list[Path]]:
        return index_images_by_stem(self._image_root)

    def find_image(self, file: Path, document: Row, split: str) -> Path:
        """Return the file at `imagePath`, or else one with the stem of `file` or `imagePath`, or else `imageData`."""
        file_name = Path(document.get_text("imagepath", file.stem).replace("\\", "/"))
        declared_path = self._resolver.resolve_path(Path(os.path.normpath(file.parent / file_name)))
        has_declared_image = not self._has_image_root and os.path.isfile(declared_path)  # noqa: PTH113
        if has_declared_image and fold_name(declared_path.stem) == fold_name(file.stem):
            return declared_path

        # `imagePath` is stale after files were renamed or moved.
        candidates = self._list_candidates(file.stem, split)
        if has_declared_image and candidates:
            raise document.make_error(
                f"imagePath is {file_name}, but the file has the name of another image, {candidates[0]}. "
                "Correct imagePath, or rename the file"
            )
        if has_declared_image:
            return declared_path
        candidates = candidates or self._list_candidates(file_name.stem, split)
        if document.has_value("imagedata"):
            # The embedded image is the annotated one, whereas a file in another directory may only share its name.
            candidates = [image for image in candidates if self._has_image_root or image.parent == file.parent]
            if not candidates:
                return save_base64_image(document, document.get_text("imagedata"))
        return select_image(candidates, file, file_name, split, self._image_root)

    def _list_candidates(self, stem: str, split: str) -> list[Path]:
        """Return the images with `stem`, except those in the directory of another split."""
        return [
            image
            for image in self._images_by_stem[fold_name(stem)]
            if not split or infer_split_from_path(image.parent.relative_to(self._image_root)) in (split, "")
        ]


def _read_box(shape: Row, shape_type: str) -> RawBox:
    points = parse_points(shape, shape.cells.get("points"))
    # A rectangle's points are two opposite corners, in the order in which they were drawn.
    corners = enclose_points(points)
    if shape_type == "circle":
        if len(points) != 2:
            raise shape.make_error(f"a circle needs 2 points, its center and one on its edge, not {len(points)}")
        center, edge_point = points.tolist()
        radius = math.dist(center, edge_point)
        corners = enclose_ellipse(center[0], center[1], radius, radius, 0)
    elif shape_type == "mask":
        # The points are the indices of the first and the last pixel.
        corners = [corners[0], corners[1], corners[2] + 1, corners[3] + 1]
    return RawBox(shape.get_text("label"), corners, shape.location, is_outline=shape_type != "rectangle")


def _read_boxes(file: Path, document: Row, annotations: RawAnnotations) -> list[RawBox]:
    if "shapes" not in document.cells:
        raise document.make_error("'shapes' is missing")
    grouped_boxes = []
    for shape_number, record in enumerate(read_list(document, "shapes"), 1):
        with annotations.collect_errors():
            shape = Row(file, f"shape {shape_number}", record)
            # The first versions had only polygons, and no `shape_type`.
            shape_type = shape.get_text("shape_type", "polygon").lower()
            if shape_type in POINT_AND_LINE_TYPES:
                annotations.dropped_counts[POINTS_OR_LINES] += 1
            elif shape.get_text("label") in RESERVED_LABELS:
                annotations.dropped_counts[f"shapes have the label {shape.get_text('label')}"] += 1
            else:
                grouped_boxes.append((shape.get_text("group_id", ""), _read_box(shape, shape_type)))
    return merge_groups(grouped_boxes)


def read_labelme(files: list[Path], path: Path, image_root: Path | None, annotations: RawAnnotations) -> None:
    """Append the image and boxes of each of `files` to `annotations`. `path` is their directory, or the only file."""
    root = get_dataset_root(path if path.is_dir() else path.parent, ANNOTATION_DIRECTORY_NAMES)
    image_finder = _ImageFinder(root, image_root)
    for file in files:
        with annotations.collect_errors():
            document = Row(file, "top level", read_json_object(file))
            split = infer_split_from_path(file.parent.relative_to(root))
            size = read_declared_size(document, "imagewidth", "imageheight")
            boxes = _read_boxes(file, document, annotations)
            image_path = image_finder.find_image(file, document, split)
            annotations.images.append(RawImage(image_path, str(file), split, size, boxes))
