"""A detector with an on-disk cache, so that each image is processed once across all runs."""

import copy
import itertools
import logging
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

from detinfuse.backends.loader_workers import resolve_worker_count
from detinfuse.data.class_names import build_rename_map
from detinfuse.data.detections import Detections
from detinfuse.data.images import ImageInfo
from detinfuse.detection.batch_runner import DetectionRequest, RequestGroup, iter_batch_detections
from detinfuse.detection.detector import ENCODER_PRECISION_KEY, QUANTIZATION_KEY, Detector
from detinfuse.utils import InputError, ProgressBar, format_list
from detinfuse.utils.cache import DiskCache, get_store_directory
from detinfuse.utils.device import release_freed_memory, select_device
from detinfuse.utils.distributed import DistributedContext
from detinfuse.utils.garbage_collection import reduce_garbage_collection
from detinfuse.utils.identity import ANY_VALUE, describe_differences
from detinfuse.utils.timing import measure_stage

logger = logging.getLogger(__name__)

GPU_BATCH_SIZE = 16
# The DETR paper reports that recall starts to drop when the object count reaches half the number of queries.
BOX_LIMIT_WARNING_FRACTION = 0.5
MAX_BOX_LIMIT_WARNINGS = 5


class CachedDetector:
    """Wraps a `Detector` with the detection cache. The weights are loaded on the first cache miss.

    Args:
        threshold: The score threshold for callers to apply. The cache holds unfiltered detections.
        arguments_hash: A hash of the inputs that affect the detections but are not in `detector.identity()`.
        class_names: A map from labels to their replacements, applied after `detector.respelled_labels()`.
    """

    def __init__(
        self,
        detector: Detector,
        threshold: float,
        arguments_hash: str | None = None,
        class_names: Mapping[str, str] | None = None,
    ) -> None:
        self.detector = detector
        self.threshold = threshold
        self.name = type(detector).__name__
        self.display_name = detector.get_display_name()
        user_names = dict(class_names or {})
        detector_names = {label: user_names.get(name, name) for label, name in detector.respelled_labels().items()}
        self.class_names = detector_names | user_names
        self._detector_identity = detector.identity()
        self.cache_key = {"class": self.name, "vectors": detector.wants_vectors, **self._detector_identity}
        if arguments_hash:
            self.cache_key["arguments"] = arguments_hash
        self._cache = DiskCache("detections", self.cache_key)
        # The entries that could not be written to disk.
        self._memory_entries: dict[str, bytes] = {}
        self._loaded_detector: Detector | None = None
        self._max_boxes = detector.most_boxes()
        self._warned_image_paths: set[str] = set()

    @cached_property
    def labels(self) -> frozenset[str]:
        """The detector's `list_labels()`, renamed as in `get_unfiltered_detections`."""
        labels = self.detector.list_labels()
        new_names = build_rename_map(labels, self.class_names)
        return frozenset(new_names.get(label, label) for label in labels)

    def get_portable_cache_key(self) -> dict[str, Any]:
        """Return `cache_key` without its machine-specific fields: the precision, the quantization and local paths.

        The content of each omitted path is still covered by a hash in another field.
        """
        return {
            name: value
            for name, value in self.cache_key.items()
            if name not in (ENCODER_PRECISION_KEY, QUANTIZATION_KEY) and not os.path.exists(str(value))  # noqa: PTH110
        }

    def get_unfiltered_detections(self, image: ImageInfo, question: str = "") -> Detections:
        """Return the cached detections of `image` at any score, with renamed labels. Call `populate_cache` first.

        Args:
            question: Determines the text queries of an open-set detector.
        """
        request = DetectionRequest(image, self.detector.phrases(question))
        if request.phrases == ():
            return Detections()
        content = self._read_entry(request)
        if content is None:
            raise InputError(
                f"The cached detections of {image.path} were removed from {get_store_directory()}. "
                "Run the command again."
            )
        detections = Detections.from_bytes(content)
        self._warn_if_near_box_limit(image, int((detections.scores > self.threshold).sum()))
        if self.class_names:
            return detections.rename_labels(build_rename_map(detections.labels, self.class_names))
        return detections

    def describe_box_limit(self, box_count: int) -> str:
        """Return a warning if `box_count` boxes above the threshold are near the detector's limit, and otherwise ""."""
        if not (self._max_boxes and self.threshold) or box_count < BOX_LIMIT_WARNING_FRACTION * self._max_boxes:
            return ""
        return (
            f"{box_count} objects were detected, and {self.display_name} returns at most {self._max_boxes}. "
            "Object counts may be too low. Split such an image into tiles."
        )

    def _warn_if_near_box_limit(self, image: ImageInfo, box_count: int) -> None:
        warning = self.describe_box_limit(box_count)
        if not warning or image.path in self._warned_image_paths:
            return
        if len(self._warned_image_paths) >= MAX_BOX_LIMIT_WARNINGS:
            return
        self._warned_image_paths.add(image.path)
        message = f"{image.path}: {warning}"
        if len(self._warned_image_paths) == MAX_BOX_LIMIT_WARNINGS:
            message += " Further warnings of this kind are suppressed."
        logger.warning(message)

    def populate_cache(
        self, image_questions: Iterable[tuple[ImageInfo, str]], distributed: DistributedContext | None = None
    ) -> None:
        """Run the detector on each (image, question) pair that is not cached.

        Args:
            distributed: If set, the images are divided among the ranks, and all ranks must call this method.
        """
        distributed = distributed or DistributedContext()
        groups = self._group_requests_by_image(image_questions)
        missing_by_digest = {}
        for group in groups[distributed.rank :: distributed.world_size]:
            if missing_requests := self._find_missing_requests(group):
                missing_by_digest[group[0].image.digest] = missing_requests
        with ProgressBar(f"Detecting with {self.display_name}", len(missing_by_digest)) as progress:
            missing_shards = [
                [missing_by_digest[digest] for group in shard if (digest := group[0].image.digest) in missing_by_digest]
                for shard in distributed.split_into_shards(groups)
            ]
            self._detect_and_cache(missing_shards, distributed, progress)
            if self._has_unshared_entries(distributed):
                missing_groups = list(filter(None, map(self._find_missing_requests, groups)))
                local_context = DistributedContext(distributed.device, worker_count=distributed.worker_count)
                self._detect_and_cache([missing_groups], local_context, progress)

    def _group_requests_by_image(self, image_questions: Iterable[tuple[ImageInfo, str]]) -> list[RequestGroup]:
        """Return the distinct requests of each image, sorted by image size so that equal sizes can share a batch."""
        requests_by_digest: dict[str, dict[DetectionRequest, None]] = {}
        for image, question in image_questions:
            request = DetectionRequest(image, self.detector.phrases(question))
            if request.phrases != ():
                requests_by_digest.setdefault(image.digest, {})[request] = None
        groups = [list(requests) for requests in requests_by_digest.values()]
        return sorted(groups, key=lambda group: (group[0].image.width, group[0].image.height))

    def _has_unshared_entries(self, distributed: DistributedContext) -> bool:
        """Return whether some rank could not write its entries, or wrote them to a cache that others cannot read."""
        if distributed.world_size == 1:
            return False
        return any(distributed.all_gather(bool(self._memory_entries))) or not distributed.has_shared_store()

    def _find_missing_requests(self, requests: Iterable[DetectionRequest]) -> list[DetectionRequest]:
        return [request for request in requests if self._read_entry(request) is None]

    def load(self, device: str) -> Detector:
        """Return a copy of the detector with its weights loaded on `device`. Later calls return the same copy."""
        if self._loaded_detector is None:
            self._check_files_unchanged()
            detector = copy.copy(self.detector)
            with measure_stage("loading"), reduce_garbage_collection():
                detector.load(device)
            self._loaded_detector = detector
        return self._loaded_detector

    def _check_files_unchanged(self) -> None:
        """Check that the files still match the cache key, since weights can load hours after they were hashed."""
        identity = {name: value for name, value in self.detector.identity().items() if name in self._detector_identity}
        # The class's code is already imported, so an edit to its source file has no effect.
        if changes := describe_differences(self._detector_identity | {"code": ANY_VALUE}, identity):
            raise InputError(
                f"The files of {self.display_name} were modified after they were hashed. Run the command again."
                f"{format_list(changes)}"
            )

    def unload_weights(self) -> None:
        """Free the detector's weights, so that the language model can use the memory."""
        self._loaded_detector = None
        release_freed_memory()

    def _detect_and_cache(
        self, shards: Sequence[Sequence[RequestGroup]], distributed: DistributedContext, progress: ProgressBar
    ) -> None:
        """Process this rank's `shards`, with a barrier after each. One set of loader workers serves all of them."""
        if not any(shards):
            for _ in shards:
                distributed.barrier()
            return
        device = distributed.device or select_device()
        detector = self.load(device)
        batch_size = 1 if device == "cpu" else GPU_BATCH_SIZE
        shard_batches = [
            [shard[start : start + batch_size] for start in range(0, len(shard), batch_size)] for shard in shards
        ]
        worker_count = resolve_worker_count(distributed.worker_count, device, sum(map(len, shards)))
        all_batches = list(itertools.chain(*shard_batches))
        with closing(iter_batch_detections(detector, all_batches, worker_count, device)) as batch_detections:
            for batches in shard_batches:
                for batch in batches:
                    start_time = time.perf_counter()
                    for request, detections in zip(itertools.chain(*batch), next(batch_detections), strict=True):
                        self._write_entry(request.key, detections.to_bytes())
                    # The estimate uses the second batch, because the first includes warm-up.
                    is_second_batch = progress.done == batch_size
                    progress.advance(len(batch))
                    seconds_per_image = (time.perf_counter() - start_time) / len(batch)
                    if is_second_batch:
                        remaining_count = progress.total - progress.done
                        self._log_time_estimate(detector.runs_on(device), remaining_count, seconds_per_image)
                distributed.barrier()

    def _log_time_estimate(self, device: str, remaining_count: int, seconds_per_image: float) -> None:
        minutes = seconds_per_image * remaining_count / 60
        if minutes < 1:
            return
        device_name = "a GPU" if device.startswith("cuda") else "the CPU"
        duration = f"{minutes:.0f} min" if minutes < 120 else f"{minutes / 60:.0f} hours"
        logger.info(
            f"{self.display_name} runs on {device_name}. {remaining_count:,} more images will take about {duration}."
        )

    def _read_entry(self, request: DetectionRequest) -> bytes | None:
        return self._memory_entries.get(request.key) or self._cache.get(request.key)

    def _write_entry(self, key: str, content: bytes) -> None:
        if self._cache.put(key, content):
            return
        if not self._memory_entries:
            logger.warning(
                f"{get_store_directory()} is full or read-only. New detections are kept in memory until this command "
                "exits."
            )
        self._memory_entries[key] = content
