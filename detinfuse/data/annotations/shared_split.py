"""One train/test split of a box dataset, shared by `prepare`, detector training and `calibrate`.

The split depends on the images' content alone. The commands can still differ in their test fraction, or the dataset
can grow between them, so each also registers its images in the store and respects the others' registrations.
"""

import json
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from detinfuse.data.annotations.dataset import AnnotatedImage, BoxDataset
from detinfuse.data.annotations.image_hashes import collect_hashes, exclude_images
from detinfuse.utils import InputError
from detinfuse.utils.cache import DiskCache, compute_fingerprint, iter_file_stats

logger = logging.getLogger(__name__)

# The roles under which images are registered.
TEST_TABLE = "test table"
DETECTOR_RUN = "detector run"


def register_images(role: str, path: Path, images: Iterable[AnnotatedImage]) -> None:
    """Record in the store that the table or run at `path` uses `images`. The entry applies while `path` exists."""
    absolute_path = str(path.resolve())
    entry = {"path": absolute_path, "digests": sorted({annotated.image.digest for annotated in images})}
    DiskCache("splits", role).put(compute_fingerprint(absolute_path), json.dumps(entry).encode())


def _find_registered_hashes(role: str, images: Sequence[AnnotatedImage]) -> dict[str, set[str]]:
    """Map each existing table or run that uses some of `images` to the hashes of the images that it uses."""
    cache = DiskCache("splits", role)
    hashes_by_path = {}
    for file, _, _ in sorted(iter_file_stats(cache.directory)):
        content = cache.get(Path(file).name)
        if not content:
            continue
        entry = json.loads(content)
        # Matched by digest only, since unrelated datasets can share the file name of a Roboflow original.
        digests = set(entry["digests"])
        hashes = collect_hashes(annotated.image for annotated in images if annotated.image.digest in digests)
        if hashes and Path(entry["path"]).exists():
            hashes_by_path[entry["path"]] = hashes
    return hashes_by_path


def _get_test_images(dataset: BoxDataset, test_fraction: float) -> list[AnnotatedImage]:
    """Return the declared test split, or else `test_fraction` of the images. A single image cannot be split."""
    if dataset.has_splits:
        return dataset.get_test_split().images
    if test_fraction:
        with suppress(InputError):
            return dataset.split_train_test(test_fraction)[1].images
    return []


def find_test_hashes(datasets: Sequence[BoxDataset], test_fraction: float, with_registered: bool = True) -> set[str]:
    """Return the hashes of the images that must not influence a detector's weights or threshold.

    These are the test images of each dataset. `with_registered` adds those of the tables from `prepare`, unless
    `test_fraction` is 0.
    """
    test_images = [image for dataset in datasets for image in _get_test_images(dataset, test_fraction)]
    hashes = collect_hashes(annotated.image for annotated in test_images)
    if not (test_fraction and with_registered):
        return hashes
    train_images = exclude_images([image for dataset in datasets for image in dataset.images], hashes)
    for path, table_hashes in _find_registered_hashes(TEST_TABLE, train_images).items():
        remaining_images = exclude_images(train_images, table_hashes)
        if not remaining_images:
            raise InputError(
                f"All {len(train_images):,} training images are test images of {path}. "
                "Pass annotations of other images, or delete that table."
            )
        if excluded_count := len(train_images) - len(remaining_images):
            logger.info(f"Excluding {excluded_count:,} more images, because {path} tests on them.")
        train_images = remaining_images
        hashes |= table_hashes
    return hashes


def split_for_questions(dataset: BoxDataset, test_fraction: float) -> tuple[BoxDataset, BoxDataset]:
    """Return the train and test splits for `prepare`.

    Unless `dataset` declares its splits, images that a registered detector was trained on move to the training split.
    """
    train, test = dataset.split_train_test(test_fraction)
    if dataset.has_splits:
        return train, test
    test_images = test.images
    for path, detector_hashes in _find_registered_hashes(DETECTOR_RUN, test_images).items():
        unseen_images = exclude_images(test_images, detector_hashes)
        if not unseen_images:
            logger.warning(
                f"The detector {path} was trained on every test image, so it cannot be tested on these questions."
            )
        elif len(unseen_images) < len(test_images):
            logger.warning(
                f"Moving {len(test_images) - len(unseen_images):,} test images to the training split, because the "
                f"detector {path} was trained on them. To test on them, delete that run, repeat this command, and "
                "then fit the detector again."
            )
            test_images = unseen_images
    test_hashes = collect_hashes(annotated.image for annotated in test_images)
    train_images = exclude_images(dataset.get_train_split().images, test_hashes)
    return train._replace(images=train_images), test._replace(images=test_images)
