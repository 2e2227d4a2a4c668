"""Running a detector on many images, while a thread or loader workers prepare the next ones."""

import itertools
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import NamedTuple

from detinfuse.backends.loader_workers import map_in_workers
from detinfuse.data.detections import Detections
from detinfuse.data.images import ImageInfo
from detinfuse.data.verified_images import load_verified_image, verify_images
from detinfuse.detection.detector import Detector, Picture
from detinfuse.detection.hub_detector import HubDetector, PreprocessedImage, Preprocessor, preprocess_inputs
from detinfuse.utils.cache import compute_fingerprint


class DetectionRequest(NamedTuple):
    """One cache entry to compute: an image, and the text queries if the detector is open-set."""

    image: ImageInfo
    phrases: tuple[str, ...] | None

    @property
    def key(self) -> str:
        return self.image.digest + (f"-{compute_fingerprint(self.phrases)}" if self.phrases else "")


# The requests of one image.
RequestGroup = list[DetectionRequest]


def iter_batch_detections(
    detector: Detector, batches: Sequence[Sequence[RequestGroup]], worker_count: int, device: str
) -> Generator[list[Detections], None, None]:
    """Yield for each batch the detections of all its requests, in order.

    Args:
        detector: It is already loaded on `device`.
        worker_count: The number of loader workers that decode the images, and preprocess them for a `HubDetector`.
            With 0, one thread decodes the next batch.
    """
    groups = list(itertools.chain(*batches))
    # A subclass that overrides `detect` expects the decoded images.
    if worker_count and isinstance(detector, HubDetector) and type(detector).detect is HubDetector.detect:
        load_group = partial(_load_preprocessed_image, detector.create_preprocessor())
        with closing(map_in_workers(load_group, groups, worker_count, device)) as images:
            for batch in batches:
                yield detector.detect_preprocessed(list(itertools.islice(images, len(batch))))
        return

    if worker_count:
        group_inputs = map_in_workers(_load_inputs, groups, worker_count, device)
    else:
        group_inputs = _load_in_thread(batches)
    with closing(group_inputs):
        for batch in batches:
            inputs = list(itertools.chain(*itertools.islice(group_inputs, len(batch))))
            # A detector can also read the file at `Picture.path`.
            with verify_images(request.image for group in batch for request in group):
                detections = list(detector.detect(inputs))
            yield detections


def _load_in_thread(batches: Sequence[Sequence[RequestGroup]]) -> Generator[list[Picture], None, None]:
    """Yield the inputs of each group. A thread decodes one batch ahead."""

    def load_batch(batch: Iterable[RequestGroup]) -> list[list[Picture]]:
        return [_load_inputs(group) for group in batch]

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(load_batch, batches[0])
        for next_batch in [*batches[1:], []]:
            batch_inputs = future.result()
            future = executor.submit(load_batch, next_batch)
            yield from batch_inputs


def _load_inputs(group: RequestGroup) -> list[Picture]:
    """Decode the group's image once, and return one detector input per request."""
    image = load_verified_image(group[0].image)
    return [Picture(image, request.image.path, request.phrases or ()) for request in group]


def _load_preprocessed_image(preprocess: Preprocessor, group: RequestGroup) -> PreprocessedImage:
    [image] = preprocess_inputs(preprocess, _load_inputs(group))
    return image
