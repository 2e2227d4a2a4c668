"""Decoding and preprocessing images in data loader workers, so that a GPU does not wait for one Python thread."""

import gc
import math
import os
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, TypeVar

from detinfuse.utils import InputError

# By default, fewer images are loaded without workers, since forking a process that holds a model is slow.
MIN_IMAGES_FOR_WORKERS = 256
MAX_DEFAULT_WORKERS = 8
# The number of images that all workers together load ahead. It covers the largest batch.
PREFETCHED_IMAGES = 32

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")


def resolve_worker_count(requested_count: int | None, device: str, image_count: int) -> int:
    """Return `requested_count`, or if it is None, the default: a GPU's share of the cores, and 0 on a CPU."""
    if requested_count is not None:
        return min(requested_count, image_count)
    if device == "cpu" or image_count < MIN_IMAGES_FOR_WORKERS:
        return 0
    import torch

    return min(MAX_DEFAULT_WORKERS, (os.cpu_count() or 1) // max(torch.cuda.device_count(), 1))


def map_in_workers(
    load: Callable[[Item], Loaded], items: Sequence[Item], worker_count: int, device: str
) -> Generator[Loaded, None, None]:
    """Yield `load(item)` for each item, in order. The workers start at the first `next`, and stop at `close`.

    Args:
        load: It must be picklable, because workers are spawned on macOS and from Python 3.14.
        worker_count: With 0, `load` runs in the calling thread.
        device: For a GPU, workers' tensors are returned in pinned memory.

    Raises:
        InputError: The one that `load` raised for the next item, without a worker's traceback in its message.
    """
    if not worker_count:
        yield from map(load, items)
        return
    import torch
    from torch.utils.data import DataLoader

    dataset: Any = items
    loader = DataLoader(
        dataset,
        batch_size=None,
        collate_fn=partial(_load_or_return_error, load),
        num_workers=worker_count,
        prefetch_factor=math.ceil(PREFETCHED_IMAGES / worker_count),
        pin_memory=device != "cpu",
        worker_init_fn=_freeze_garbage_collector,
        # Otherwise the loader advances the global generator, and a run would depend on which images were cached.
        generator=torch.Generator(),
    )
    for result in loader:
        if isinstance(result, InputError):
            raise result
        yield result


def _freeze_garbage_collector(_worker_id: int) -> None:
    """Keep the collector from writing to every inherited object, which would copy the pages shared by `fork`."""
    gc.freeze()


def _load_or_return_error(load: Callable[[Item], Loaded], item: Item) -> Loaded | InputError:
    try:
        return load(item)
    except InputError as error:
        return error
