"""Size statistics and pruning of the disk cache."""

import time
from pathlib import Path
from typing import NamedTuple

from detinfuse.utils.cache import get_store_directory, iter_file_stats

SECONDS_PER_DAY = 86_400
# The subdirectories of the store that can be pruned.
CACHE_DESCRIPTIONS = {
    "detections": "unfiltered boxes, by detector and image",
    "features": "outputs of vision encoders and of DVDet's base detectors",
    "files": "hashes and dimensions of validated files",
    "images": "images extracted from tables",
    "answers": "answers of `ask`, from which it resumes",
    "rehearsal": "base models' answers to rehearsal questions",
    "replies": "descriptors that language models generated for DVDet",
    "grades": "replies of MM-Vet's judge, which cost API requests to recompute",
}


class CacheUsage(NamedTuple):
    """The entries that remain in one cache, and the number that were deleted."""

    entry_count: int
    size_bytes: int
    removed_count: int


def scan_cache(kind: str, max_age_days: float | None = None) -> CacheUsage:
    """Measure the cache `kind`, and delete its entries older than `max_age_days` unless that is None."""
    cutoff_time = None if max_age_days is None else time.time() - max_age_days * SECONDS_PER_DAY
    entry_count = 0
    size_bytes = 0
    removed_count = 0
    for path, file_size, modification_time in iter_file_stats(get_store_directory() / kind):
        if cutoff_time is not None and modification_time < cutoff_time:
            Path(path).unlink(missing_ok=True)
            removed_count += 1
        else:
            entry_count += 1
            size_bytes += file_size
    return CacheUsage(entry_count, size_bytes, removed_count)
