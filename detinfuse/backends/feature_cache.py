"""A size-limited disk cache of a frozen image encoder's output, so that each image is encoded once."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import safetensors.torch
from torch import Tensor

from detinfuse.backends.loader_workers import map_in_workers, resolve_worker_count
from detinfuse.data.images import ImageInfo
from detinfuse.data.verified_images import verify_images
from detinfuse.utils import ProgressBar
from detinfuse.utils.cache import DiskCache, get_store_directory, iter_file_stats
from detinfuse.utils.device import select_device
from detinfuse.utils.distributed import DistributedContext

CACHE_KIND = "features"
GPU_BATCH_SIZE = 32

Features = dict[str, Tensor]
EncoderInput = TypeVar("EncoderInput")
T = TypeVar("T")


class FeatureCache:
    """Maps an image's digest to named tensors.

    Args:
        cache_key: Everything that determines the features: weights, preprocessing, precision and projection.
        max_size_gb: The limit on the total size of all feature caches in the store. With 0, nothing is written.
    """

    def __init__(self, cache_key: dict[str, Any], max_size_gb: float) -> None:
        self._cache = DiskCache(CACHE_KIND, cache_key)
        self._max_bytes = max_size_gb * 1e9
        # This rank's budget. None until the first write measures the store.
        self._remaining_bytes: float | None = None

    @property
    def is_full(self) -> bool:
        """Whether new features are discarded, so that some images must be encoded each time that they are needed."""
        return self._max_bytes == 0 or self._remaining_bytes == 0

    def get_features(self, image: ImageInfo) -> Features | None:
        """Return the cached features, also if `max_size_gb` is 0: a trained detector reads those of its training."""
        content = self._cache.get(image.digest)
        return safetensors.torch.load(content) if content else None

    def populate_cache(
        self,
        images: Iterable[ImageInfo],
        encode: Callable[[Sequence[EncoderInput]], Iterable[Features]],
        distributed: DistributedContext,
        load_input: Callable[[ImageInfo], EncoderInput],
        description: str = "Encoding images",
    ) -> None:
        """Encode and store this rank's uncached images, until the size limit is reached. All ranks must call this.

        The model encodes the remaining images each time that it needs them.

        Args:
            encode: Returns the features of each input of a batch.
            load_input: Decodes and preprocesses one image. It may run in a loader worker, so it must be picklable.
            description: The text of the progress bar.
        """
        unique_images = list({image.digest: image for image in images}.values()) if self._max_bytes else []
        rank_images = unique_images[distributed.rank :: distributed.world_size]
        uncached_images = [image for image in rank_images if not self._cache.get(image.digest)]
        uncached_digests = {image.digest for image in uncached_images}
        device = distributed.device or select_device()
        batch_size = 1 if device == "cpu" else GPU_BATCH_SIZE
        worker_count = resolve_worker_count(distributed.worker_count, device, len(uncached_images))
        inputs = map_in_workers(partial(_load_verified_input, load_input), uncached_images, worker_count, device)
        with ProgressBar(description, len(uncached_images)) as progress_bar, closing(inputs):
            for shard in distributed.iter_shards(unique_images):
                pending_images = [image for image in shard if image.digest in uncached_digests]
                batches = self._encode_batches(pending_images, inputs, encode, batch_size, progress_bar)
                write_batch = partial(self._write_batch, writer_count=distributed.world_size)
                if device == "cpu":
                    for batch in batches:
                        write_batch(batch)
                else:
                    _run_in_background(write_batch, batches)

    def _encode_batches(
        self,
        images: Sequence[ImageInfo],
        inputs: Iterator[EncoderInput],
        encode: Callable[[Sequence[EncoderInput]], Iterable[Features]],
        batch_size: int,
        progress_bar: ProgressBar,
    ) -> Iterator[dict[ImageInfo, Features]]:
        """Yield the features of each batch on the CPU, until the cache is full. `inputs` has one item per image."""
        for start in range(0, len(images), batch_size):
            if self._remaining_bytes == 0:
                return
            batch = images[start : start + batch_size]
            batch_features = encode(list(islice(inputs, len(batch))))
            yield {
                image: {name: tensor.cpu().contiguous() for name, tensor in features.items()}
                for image, features in zip(batch, batch_features, strict=True)
            }
            progress_bar.advance(len(batch))

    def _write_batch(self, features_by_image: dict[ImageInfo, Features], writer_count: int) -> None:
        for image, features in features_by_image.items():
            self._write_features(image, features, writer_count)

    def _write_features(self, image: ImageInfo, features: Features, writer_count: int) -> None:
        if self._cache.is_in_memory:
            self._remaining_bytes = math.inf
        elif self._remaining_bytes is None:
            used_bytes = sum(size for _, size, _ in iter_file_stats(get_store_directory() / CACHE_KIND))
            self._remaining_bytes = (self._max_bytes - used_bytes) / writer_count
        byte_count = sum(tensor.nbytes for tensor in features.values())
        content = safetensors.torch.save(features)
        if byte_count <= self._remaining_bytes and self._cache.put(image.digest, content):
            self._remaining_bytes -= byte_count
        else:
            self._remaining_bytes = 0


def _load_verified_input(load_input: Callable[[ImageInfo], EncoderInput], image: ImageInfo) -> EncoderInput:
    with verify_images([image]):
        return load_input(image)


def _run_in_background(function: Callable[[T], None], items: Iterable[T]) -> None:
    """Call `function` on each item in a second thread, while this thread computes the next item."""
    with ThreadPoolExecutor(1) as executor:
        future = None
        for item in items:
            if future:
                future.result()
            future = executor.submit(function, item)
        if future:
            future.result()
