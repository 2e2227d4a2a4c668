"""The hashes of the images that a detector was trained on, which keep those images out of its tests."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from detinfuse.config.detection import DetectionConfig
from detinfuse.config.schema import DVDET_CLASS_PATH
from detinfuse.data.annotations.dataset import AnnotatedImage, get_duplicate_keys
from detinfuse.data.images import ImageInfo
from detinfuse.data.tables.json_files import read_json_object
from detinfuse.utils import InputError
from detinfuse.utils.cache import compute_fingerprint
from detinfuse.utils.files import write_json

logger = logging.getLogger(__name__)

# Maps split names to image hashes. The path is relative to a detector's run or export.
IMAGE_HASHES_FILE = "adapter/photos.json"
# The split in that file that was excluded from training. All other splits influenced the weights or the threshold.
TEST_SPLIT = "test"


def get_image_hashes(image: ImageInfo) -> set[str]:
    """Return the hashes that `image` shares with its duplicates. They reveal neither its path nor its content."""
    return {compute_fingerprint(key)[:16] for key in get_duplicate_keys(image)}


def collect_hashes(images: Iterable[ImageInfo]) -> set[str]:
    return {image_hash for image in images for image_hash in get_image_hashes(image)}


def exclude_images(images: Sequence[AnnotatedImage], hashes: set[str]) -> list[AnnotatedImage]:
    """Return the `images` that have none of `hashes`."""
    return [annotated for annotated in images if hashes.isdisjoint(get_image_hashes(annotated.image))]


def save_image_hashes(run_directory: Path, hashes_by_split: Mapping[str, Collection[str]]) -> None:
    write_json(run_directory / IMAGE_HASHES_FILE, {split: sorted(hashes) for split, hashes in hashes_by_split.items()})


def read_image_hashes(run_directory: Path) -> dict[str, list[str]]:
    """Return the image hashes of a detector's run or export by split, or an empty dict if it has no record."""
    path = run_directory / IMAGE_HASHES_FILE
    return read_json_object(path) if path.is_file() else {}


def exclude_detector_images(
    images: list[AnnotatedImage], detection: DetectionConfig, splits: Sequence[str], annotation_path: Path
) -> list[AnnotatedImage]:
    """Remove the images that the object detector was trained on and their duplicates, which would inflate its score.

    Args:
        splits: The keys in the detector's `IMAGE_HASHES_FILE` whose images to remove.
        annotation_path: The source of `images`, for messages.
    """
    detector = detection.objects
    if not detector or detector.class_path != DVDET_CLASS_PATH or not detector.init_args.get("run"):
        return images
    hashes_by_split = read_image_hashes(Path(detector.init_args["run"]).expanduser())
    train_hashes = {image_hash for split in splits for image_hash in hashes_by_split.get(split, ())}
    if not train_hashes:
        return images
    unseen_images = exclude_images(images, train_hashes)
    if not any(annotated.boxes for annotated in unseen_images):
        raise InputError(
            f"{annotation_path}: the detector was trained on all its images with boxes. "
            "Pass annotations of other images"
        )
    if excluded_count := len(images) - len(unseen_images):
        logger.warning(f"{annotation_path}: excluding {excluded_count:,} images that the detector was trained on.")
    return unseen_images
