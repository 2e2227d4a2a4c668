"""Validated box annotations, and their split into training and test images."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from detinfuse.data.class_names import build_class_matcher
from detinfuse.data.detections import Detections
from detinfuse.data.images import ImageInfo
from detinfuse.utils import InputError
from detinfuse.utils.cache import compute_fingerprint

logger = logging.getLogger(__name__)

DEFAULT_TEST_FRACTION = 0.2


class AnnotatedImage(NamedTuple):
    """An image and its ground-truth boxes.

    Attributes:
        crowds: COCO's `iscrowd` regions. The objects of their classes cannot be counted in this image.
        split: "train", "val", "test", or "" if the annotations assign none.
    """

    image: ImageInfo
    boxes: Detections
    crowds: Detections = Detections()
    split: str = ""

    def rename_classes(self, new_names: Mapping[str, str]) -> "AnnotatedImage":
        return self._replace(boxes=self.boxes.rename_labels(new_names), crowds=self.crowds.rename_labels(new_names))


def count_boxes_by_class(images: Iterable[AnnotatedImage]) -> Counter[str]:
    return Counter(name for annotated in images for name in annotated.boxes.labels)


def get_duplicate_keys(image: ImageInfo) -> list[str]:
    """Return the keys that `image` shares with its duplicates.

    These are its digest and, for Roboflow's augmented copies, the file name up to `.rf.`.
    """
    original_name, separator, _ = Path(image.path).name.partition(".rf.")
    if separator:
        return [image.digest, original_name + separator]
    return [image.digest]


def _group_duplicates(images: Sequence[AnnotatedImage]) -> list[str]:
    """Return a group ID for each image, using union-find to join the images that share a duplicate key."""
    parents: dict[str, str] = {}

    def find_root(key: str) -> str:
        while key in parents:
            key = parents[key]
        return key

    for annotated in images:
        root, *other_roots = sorted({find_root(key) for key in get_duplicate_keys(annotated.image)})
        parents |= dict.fromkeys(other_roots, root)
    return [find_root(annotated.image.digest) for annotated in images]


class BoxDataset(NamedTuple):
    """Annotated images of all splits.

    Attributes:
        categories: Every class that the annotations declare, including those without boxes.
        class_groups: Maps each supercategory to its classes.
    """

    images: list[AnnotatedImage]
    categories: list[str]
    class_groups: Mapping[str, list[str]] = {}

    def count_boxes(self) -> Counter[str]:
        return count_boxes_by_class(self.images)

    @property
    def classes(self) -> list[str]:
        """The sorted classes that have at least one box."""
        return sorted(self.count_boxes())

    @property
    def has_splits(self) -> bool:
        """Whether the annotations define both a training split and a usable test split."""
        return bool(self._get_split_images("train") and self._get_declared_test_images())

    def _get_split_images(self, split: str) -> list[AnnotatedImage]:
        return [annotated for annotated in self.images if annotated.split == split]

    def _get_declared_test_images(self) -> list[AnnotatedImage]:
        """Return the `test` split, or else `val`. A split is skipped if it has no boxes or only repeats `train`."""
        train_digests = {annotated.image.digest for annotated in self._get_split_images("train")}
        for split in ("test", "val"):
            images = self._get_split_images(split)
            if any(annotated.boxes and annotated.image.digest not in train_digests for annotated in images):
                return images
        return []

    def get_test_split(self) -> "BoxDataset":
        """Return the declared test split, or the training split if there is none."""
        return self._replace(images=self._get_declared_test_images() or self.get_train_split().images)

    def get_train_split(self) -> "BoxDataset":
        """Return the `train` split without duplicates of test images, or all images if there is no such split."""
        train_images = self._get_split_images("train")
        if not self.has_splits:
            return self._replace(images=train_images or self.images)
        group_ids = _group_duplicates(train_images + self._get_declared_test_images())
        test_group_ids = set(group_ids[len(train_images) :])
        remaining_images = [image for index, image in enumerate(train_images) if group_ids[index] not in test_group_ids]
        if not remaining_images:
            raise InputError(
                f"All {len(train_images):,} images of the training split have a duplicate in the test split"
            )
        if duplicate_count := len(train_images) - len(remaining_images):
            logger.warning(f"Excluding {duplicate_count:,} training images that are duplicates of test images.")
        return self._replace(images=remaining_images)

    def with_test_set(self, test_dataset: "BoxDataset") -> "BoxDataset":
        """Combine this training split with the test split of `test_dataset`, whose classes get this spelling."""
        match_class = build_class_matcher(self.categories)
        new_names = {name: match_class(name) or name for name in test_dataset.categories}
        images = [annotated._replace(split="train") for annotated in self.get_train_split().images]
        for annotated in test_dataset.get_test_split().images:
            images.append(annotated.rename_classes(new_names)._replace(split="test"))
        return BoxDataset(images, sorted({*self.categories, *new_names.values()}))

    def split_by_fraction(
        self, test_fraction: float = DEFAULT_TEST_FRACTION, seed: int = 0
    ) -> tuple["BoxDataset", "BoxDataset"]:
        """Split into non-empty (train, test) by a hash of `seed` and each image. Duplicates stay in one split."""
        group_ids = _group_duplicates(self.images)
        shuffled_ids = sorted(set(group_ids), key=lambda group_id: compute_fingerprint([seed, group_id]))
        group_count = len(shuffled_ids)
        if group_count < 2:
            raise InputError(f"A train/test split needs at least two different images, but there is {group_count}")
        test_count = min(max(round(test_fraction * group_count), 1), group_count - 1)
        test_group_ids = set(shuffled_ids[:test_count])
        train_images = []
        test_images = []
        for annotated, group_id in zip(self.images, group_ids, strict=True):
            if group_id in test_group_ids:
                test_images.append(annotated)
            else:
                train_images.append(annotated)
        return self._replace(images=train_images), self._replace(images=test_images)

    def split_train_test(
        self, test_fraction: float = DEFAULT_TEST_FRACTION, seed: int = 0
    ) -> tuple["BoxDataset", "BoxDataset"]:
        """Return the declared (train, test) splits, or else hold out `test_fraction` of the training images."""
        if self.has_splits:
            return self.get_train_split(), self.get_test_split()
        return self.get_train_split().split_by_fraction(test_fraction, seed)
