"""Writes boxes as COCO, YOLO or LabelMe annotations, for correction in an annotation tool."""

import json
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from detinfuse.data.annotations.coco import IMAGE_DIRECTORY_FIELD
from detinfuse.data.annotations.yolo_classes import YAML_SUFFIXES
from detinfuse.data.annotations.yolo_images import IMAGE_SUFFIXES, get_label_directory
from detinfuse.data.detections import Detections
from detinfuse.data.images import ImageInfo
from detinfuse.utils import InputError, format_list
from detinfuse.utils.case_folding import fold_name
from detinfuse.utils.files import create_directory_atomically, write_text
from detinfuse.utils.outputs import check_overwrite_allowed, write_output

PIXEL_DECIMALS = 3
# LabelMe 5 warns about a file of another major version.
LABELME_VERSION = "5.0.0"

BoxesByImage = Mapping[ImageInfo, Detections]


class AnnotationWriter(ABC):
    """Writes the boxes of `images` to `output_path`. Coordinates are those of the upright image.

    The constructor raises `InputError` if the output would overwrite a user's file, so call it before detecting.

    Attributes:
        image_root: The deepest directory that contains all images.
        names: Each image's path relative to `image_root`. Annotation tools match images by that path.
    """

    def __init__(self, output_path: Path, images: Iterable[ImageInfo]) -> None:
        self.output_path = output_path
        # An image that is a symbolic link keeps its own name.
        paths = {image: Path(image.path).parent.resolve() / Path(image.path).name for image in images}
        if not paths:
            raise InputError(f"There is no image to write to {output_path}")
        self.image_root = Path(os.path.commonpath([path.parent for path in paths.values()]))
        images_by_name = {path.relative_to(self.image_root): image for image, path in paths.items()}
        self.names = {image: name for name, image in images_by_name.items()}
        self._check_output()

    @abstractmethod
    def _check_output(self) -> None: ...

    @abstractmethod
    def write_boxes(self, boxes: BoxesByImage) -> None:
        """Write every image, including those without boxes."""

    def _check_distinct_stems(self) -> None:
        """Reject two images whose annotation files would have the same path, such as a.jpg and a.png."""
        names_by_stem: dict[str, Path] = {}
        for name in self.names.values():
            other_name = names_by_stem.setdefault(fold_name(str(name.with_suffix(""))), name)
            if other_name != name:
                raise InputError(
                    f"{self.image_root}: {other_name} and {name} would have the same annotation file. "
                    "Rename one, or write COCO with --out FILE.json"
                )


def _list_classes(boxes: BoxesByImage) -> list[str]:
    return sorted({label for detections in boxes.values() for label in detections.labels})


def _iter_pixel_boxes(image: ImageInfo, detections: Detections) -> Iterator[tuple[str, list[float]]]:
    """Yield each box's class name, and its x1, y1, x2, y2 in pixels."""
    pixel_boxes = detections.boxes.astype(float) * ((image.width, image.height) * 2)
    yield from zip(detections.labels, pixel_boxes.round(PIXEL_DECIMALS).tolist(), strict=True)


def _get_relative_path(path: Path, output_file: Path) -> str:
    return Path(os.path.relpath(path, output_file.parent.resolve())).as_posix()


class CocoWriter(AnnotationWriter):
    """Writes one JSON file, with every field that the importers of CVAT and Label Studio require."""

    def _check_output(self) -> None:
        if self.output_path.suffix.lower() != ".json":
            raise InputError(f"--out {self.output_path}: the name of a COCO file must end in .json")
        check_overwrite_allowed(self.output_path)

    def write_boxes(self, boxes: BoxesByImage) -> None:
        # CVAT reads the category ID 0 as "no class".
        category_ids = {name: category_id for category_id, name in enumerate(_list_classes(boxes), 1)}
        image_directory = _get_relative_path(self.image_root, self.output_path)
        image_records = []
        box_records: list[dict[str, Any]] = []
        for image_id, (image, name) in enumerate(self.names.items(), 1):
            image_records.append(
                {
                    "id": image_id,
                    "file_name": name.as_posix(),
                    "width": image.width,
                    "height": image.height,
                    IMAGE_DIRECTORY_FIELD: image_directory,
                }
            )
            for label, (x1, y1, x2, y2) in _iter_pixel_boxes(image, boxes[image]):
                box_records.append(
                    {
                        "id": len(box_records) + 1,
                        "image_id": image_id,
                        "category_id": category_ids[label],
                        "bbox": [x1, y1, round(x2 - x1, PIXEL_DECIMALS), round(y2 - y1, PIXEL_DECIMALS)],
                        "area": round((x2 - x1) * (y2 - y1), PIXEL_DECIMALS),
                        "iscrowd": 0,
                        "segmentation": [],
                    }
                )
        document = {
            "info": {"description": "Detected by detinfuse"},
            "licenses": [],
            "categories": [{"id": category_id, "name": name} for name, category_id in category_ids.items()],
            "images": image_records,
            "annotations": box_records,
        }
        write_output(self.output_path, json.dumps(document) + "\n")


class YoloWriter(AnnotationWriter):
    """Writes a YAML file and, next to it, `train` with `classes.txt`, `labels` and a copy of the images in `images`.

    CVAT imports the YAML file's directory in this layout, and Label Studio imports `train`.
    """

    @property
    def _yaml_path(self) -> Path:
        is_yaml = self.output_path.suffix.lower() in YAML_SUFFIXES
        return self.output_path if is_yaml else self.output_path / "data.yaml"

    def _check_output(self) -> None:
        # Class IDs depend on the detected classes, so even an earlier output's label files must not be mixed in.
        for path in (self._yaml_path, self._yaml_path.with_name("train")):
            if os.path.lexists(path):
                raise InputError(f"Refusing to overwrite {path}. Move or delete it, or choose another directory")
        self._check_distinct_stems()
        unsupported_paths = [image.path for image in self.names if not image.path.lower().endswith(IMAGE_SUFFIXES)]
        if unsupported_paths:
            raise InputError(
                f"YOLO does not support the file type of {len(unsupported_paths):,} images. Convert them, or write "
                f"COCO with --out FILE.json:{format_list(unsupported_paths)}"
            )

    def write_boxes(self, boxes: BoxesByImage) -> None:
        class_ids = {name: class_id for class_id, name in enumerate(_list_classes(boxes))}
        with create_directory_atomically(self._yaml_path.with_name("train")) as directory:
            write_text(directory / "classes.txt", "".join(f"{name}\n" for name in class_ids))
            for image, name in self.names.items():
                image_path = directory / "images" / name
                image_path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(image.path, image_path)
                lines = [
                    f"{class_ids[label]} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}\n"
                    for label, (x1, y1, x2, y2) in zip(boxes[image].labels, boxes[image].boxes.tolist(), strict=True)
                ]
                write_text(get_label_directory(image_path) / f"{name.stem}.txt", "".join(lines))
        # There is no `val`, because CVAT would import the boxes once for each split that lists the images.
        config = {"train": "train/images", "names": dict(enumerate(class_ids))}
        write_output(self._yaml_path, yaml.safe_dump(config, allow_unicode=True, sort_keys=False))


class LabelMeWriter(AnnotationWriter):
    """Writes one JSON file per image into a directory. LabelMe imports no other format."""

    def _get_file(self, name: Path) -> Path:
        return self.output_path / name.with_suffix(".json")

    def _check_output(self) -> None:
        self._check_distinct_stems()
        for name in self.names.values():
            check_overwrite_allowed(self._get_file(name))

    def write_boxes(self, boxes: BoxesByImage) -> None:
        for image, name in self.names.items():
            file = self._get_file(name)
            shapes: list[dict[str, Any]] = [
                {"label": label, "points": [box[:2], box[2:]], "group_id": None, "shape_type": "rectangle", "flags": {}}
                for label, box in _iter_pixel_boxes(image, boxes[image])
            ]
            document: dict[str, Any] = {
                "version": LABELME_VERSION,
                "flags": {},
                "shapes": shapes,
                "imagePath": _get_relative_path(self.image_root / name, file),
                "imageData": None,
                "imageHeight": image.height,
                "imageWidth": image.width,
            }
            write_output(file, json.dumps(document, indent=2) + "\n")


WRITERS: dict[str, type[AnnotationWriter]] = {"coco": CocoWriter, "yolo": YoloWriter, "labelme": LabelMeWriter}


def select_writer(output_path: Path, format_name: str | None) -> type[AnnotationWriter]:
    """Return the writer of `format_name`. None selects COCO for a .json file, and otherwise YOLO."""
    suffix = output_path.suffix.lower()
    format_name = format_name or ("coco" if suffix == ".json" else "yolo")
    is_file_output = format_name == "coco" or (format_name == "yolo" and suffix in YAML_SUFFIXES)
    looks_like_file = output_path.is_file() or (suffix[1:].isalpha() and not output_path.is_dir())
    if looks_like_file and not is_file_output:
        raise InputError(
            f"--out {output_path}: expected FILE.json for COCO, FILE.yaml or a directory for YOLO, "
            "or a directory with --format labelme"
        )
    return WRITERS[format_name]
