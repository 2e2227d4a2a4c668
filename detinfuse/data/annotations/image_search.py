"""Finds the images of annotation formats that give no reliable path: Pascal VOC, LabelMe, Label Studio and CVAT."""

import base64
from collections import defaultdict
from pathlib import Path

from detinfuse.data.annotations.raw import count_common_parts, infer_split_from_path
from detinfuse.data.images import list_image_files, save_embedded_image
from detinfuse.data.tables import Row
from detinfuse.utils import InputError
from detinfuse.utils.case_folding import fold_name

# The images of annotations in such a directory are searched in its parent.
ANNOTATION_DIRECTORY_NAMES = ("annotations", "labels", "json", "jsons", "labelme")


def list_images(image_root: Path) -> list[Path]:
    """Return the images under `image_root`. The list is empty if it has none, or is no directory."""
    try:
        return list(map(Path, list_image_files(str(image_root)))) if image_root.is_dir() else []
    except InputError:
        return []


def index_images_by_stem(image_root: Path) -> dict[str, list[Path]]:
    """Group images by case-folded stem, without VOC's masks and LabelMe's drawings, which have the same stems."""
    images = defaultdict(list)
    for image in list_images(image_root):
        directories = (*image.relative_to(image_root).parts[:-1], image.parent.name)
        if not (image.parent.name.startswith("Segmentation") or "AnnotationsVisualization" in directories):
            images[fold_name(image.stem)].append(image)
    return images


def select_image(candidates: list[Path], file: Path, file_name: Path, split: str, image_root: Path) -> Path:
    """Select the image of the annotation `file`, which declares `file_name`, among images with an equivalent stem."""
    if not candidates:
        raise InputError(f"{file}: no image under {image_root} is named {file.stem}")
    if len(candidates) == 1:
        return candidates[0]

    def rank_image(image: Path) -> tuple[int, ...]:
        directory = image.parent.relative_to(image_root)
        return (
            image.parent == file.parent,
            count_common_parts(image, file),
            infer_split_from_path(directory) == split,
            any(part.lower() in ("jpegimages", "images") for part in directory.parts),
            image.stem == file.stem,
            image.name == file_name.name,
        )

    best_rank = max(map(rank_image, candidates))
    best_images = [image for image in candidates if rank_image(image) == best_rank]
    if len(best_images) > 1:
        raise InputError(
            f"{file}: {len(best_images)} images under {image_root} are named {file.stem}: "
            f"{best_images[0]} and {best_images[1]}. Pass the correct directory with --images"
        )
    return best_images[0]


def save_base64_image(row: Row, text: str) -> Path:
    """Write an image that `row` embeds as base64 or as a data URL to the store, and return its path."""
    try:
        return save_embedded_image(base64.b64decode(text.rpartition(",")[2]))
    except ValueError as error:
        raise row.make_error(f"the embedded image is not valid base64 ({error})") from None
