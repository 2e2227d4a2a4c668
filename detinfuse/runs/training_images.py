"""The hashes of the images that a model was trained on, and their overlap with a benchmark."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from detinfuse.data.annotations.image_hashes import get_image_hashes
from detinfuse.data.images import ImageInfo
from detinfuse.data.tables.json_files import read_json_object
from detinfuse.utils import InputError
from detinfuse.utils.files import write_json

# In the directory of a vision-language model's trained weights, in a run or an export.
TRAINING_IMAGES_FILE = "training_images.json"

Key = TypeVar("Key")


class TrainingImages(NamedTuple):
    """A set of training images.

    Args:
        hashes: The images' hashes from `get_image_hashes`. They disclose no paths.
        is_complete: False if some weights have no record of their images, and their data has changed or is missing.
    """

    hashes: frozenset[str] = frozenset()
    is_complete: bool = True

    def merge_with(self, *others: "TrainingImages") -> "TrainingImages":
        """Return the union, which is complete only if every set is."""
        hashes = self.hashes.union(*(other.hashes for other in others))
        return TrainingImages(hashes, self.is_complete and all(other.is_complete for other in others))

    def find_overlap(self, images: Mapping[Key, ImageInfo]) -> list[Key]:
        """Return the keys of the `images` that are training images or duplicates of one."""
        return [key for key, image in images.items() if not self.hashes.isdisjoint(get_image_hashes(image))]

    def describe_overlap(self, image_count: int) -> dict[str, Any]:
        """Return the fields of a test result that has `image_count` training images."""
        fields: dict[str, Any] = {}
        if image_count:
            fields["training_images"] = image_count
        if not self.is_complete:
            fields["training_images_unknown"] = True
        return fields

    def save_to(self, directory: Path) -> None:
        write_json(directory / TRAINING_IMAGES_FILE, {"hashes": sorted(self.hashes), "is_complete": self.is_complete})

    @classmethod
    def load(cls, directory: Path) -> "TrainingImages":
        record = read_json_object(directory / TRAINING_IMAGES_FILE)
        try:
            return cls(frozenset(record["hashes"]), record["is_complete"])
        except (KeyError, TypeError):
            raise InputError(
                f"{directory / TRAINING_IMAGES_FILE}: expected the list 'hashes' and the flag 'is_complete'"
            ) from None


def format_overlap_notes(result: Mapping[str, Any]) -> list[str]:
    """Return the notes to show next to a test result's score about its overlap with the training images."""
    notes = []
    if "training_images" in result:
        notes.append(f"overlap: {result['training_images']:,} images were used in training")
    if "training_images_excluded" in result:
        notes.append(f"{result['training_images_excluded']:,} training images excluded")
    if "training_images_unknown" in result:
        notes.append("overlap with the training images is unknown")
    return notes
