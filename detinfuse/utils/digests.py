"""File hashes and other metadata, cached until the file's size or timestamps change."""

import hashlib
import json
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from detinfuse.utils.cache import DiskCache, compute_fingerprint
from detinfuse.utils.console import ProgressBar
from detinfuse.utils.errors import InputError
from detinfuse.utils.launcher import get_rank_and_world_size

# Paths are hashed into this many cache entries. One lookup then reads a small entry, and a million open few files.
BUCKET_COUNT = 1024


def hash_file(path: str) -> str:
    """Return the first 32 hexadecimal digits of the file's SHA-256."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def hash_files(paths: Iterable[Path]) -> str:
    """Return one hash of the files' contents, which depends on their order. Each file's hash is cached."""
    absolute_paths = [str(path.absolute()) for path in paths]
    digests = get_cached_file_metadata(absolute_paths, hash_file, "files")
    for digest in digests.values():
        if isinstance(digest, InputError):
            raise digest
    return compute_fingerprint([digests[path] for path in absolute_paths])


def get_file_stamp(path: str) -> list[int]:
    """Return the size, mtime and ctime. The ctime reveals a file that was replaced with its mtime preserved."""
    status = os.stat(path)  # noqa: PTH116
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def get_cached_file_metadata(paths: Iterable[str], read_metadata: Callable[[str], Any], kind: str) -> dict[str, Any]:
    """Return `read_metadata(path)` for each path, from the cache if the file is unchanged.

    Args:
        paths: Absolute paths.
        read_metadata: Returns a JSON-serializable value. It is called from several threads.
        kind: A plural noun that identifies `read_metadata` in the cache, and labels the progress bar.

    Returns:
        By path, the metadata, or the `InputError` that explains why the file could not be read.
    """
    cache = DiskCache("files", kind)
    metadata: dict[str, Any] = {}
    uncached_stamps: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for bucket_key, bucket_paths in _group_by_bucket(paths).items():
        stamps = {}
        for path in bucket_paths:
            try:
                stamps[path] = get_file_stamp(path)
            except (OSError, ValueError) as error:
                metadata[path] = InputError(f"{path}: {getattr(error, 'strerror', error)}")
        metadata.update(_read_valid_entries(cache, bucket_key, stamps))
        for path, stamp in stamps.items():
            if path not in metadata:
                uncached_stamps[bucket_key][path] = stamp

    uncached_count = sum(map(len, uncached_stamps.values()))
    try_read = partial(_try_read_metadata, read_metadata)
    with ProgressBar(f"Checking {kind}", uncached_count, min_logged_total=5000) as bar, ThreadPoolExecutor() as pool:
        for bucket_key in _rotate_by_rank(sorted(uncached_stamps)):
            stamps = uncached_stamps[bucket_key]
            # Another rank may have filled this bucket since the first pass.
            metadata.update(_read_valid_entries(cache, bucket_key, stamps))
            if pending_paths := [path for path in stamps if path not in metadata]:
                metadata.update(zip(pending_paths, pool.map(try_read, pending_paths), strict=True))
                bucket = _read_bucket(cache, bucket_key)
                for path in pending_paths:
                    if not isinstance(metadata[path], InputError):
                        bucket[path] = [stamps[path], metadata[path]]
                cache.put(bucket_key, json.dumps(bucket).encode())
            bar.advance(len(stamps))
    return metadata


def _group_by_bucket(paths: Iterable[str]) -> dict[str, list[str]]:
    paths_by_bucket = defaultdict(list)
    for path in dict.fromkeys(paths):
        bucket_index = zlib.crc32(os.fsencode(path)) % BUCKET_COUNT
        paths_by_bucket[f"{bucket_index:03x}"].append(path)
    return paths_by_bucket


def _rotate_by_rank(bucket_keys: list[str]) -> list[str]:
    """Return the keys from this rank's offset, so that ranks that share a store read different files."""
    rank, world_size = get_rank_and_world_size()
    offset = rank * len(bucket_keys) // world_size
    return bucket_keys[offset:] + bucket_keys[:offset]


def _read_bucket(cache: DiskCache, bucket_key: str) -> dict[str, list[Any]]:
    """Return the bucket's `[stamp, metadata]` pairs by path."""
    return json.loads(cache.get(bucket_key) or "{}")


def _read_valid_entries(cache: DiskCache, bucket_key: str, stamps: dict[str, list[int]]) -> dict[str, Any]:
    """Return the cached metadata of each path in `stamps` whose cached stamp equals its current one."""
    bucket = _read_bucket(cache, bucket_key)
    return {path: bucket[path][1] for path, stamp in stamps.items() if path in bucket and bucket[path][0] == stamp}


def _try_read_metadata(read_metadata: Callable[[str], Any], path: str) -> Any:
    """Return `read_metadata(path)`, or an `InputError` if it fails or the file changes during the call."""
    try:
        # `read_metadata` can read the file twice, and must not combine one version's size with another's hash.
        stamp = get_file_stamp(path)
        metadata = read_metadata(path)
        if get_file_stamp(path) != stamp:
            return InputError(f"{path}: the file was modified while it was being read")
        return metadata
    except OSError as error:
        return InputError(f"{path}: {error.strerror or error}")
    except InputError as error:
        return error
