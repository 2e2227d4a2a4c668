"""The store: an on-disk cache of detections, features and other results, which all runs share.

Each entry is one checksummed file that is created by an atomic rename. So any number of ranks and machines can write
concurrently without a lock, and a corrupt entry is a cache miss.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from pathlib import Path

import platformdirs
from cachetools import LRUCache

from detinfuse.utils.files import write_atomically

STORE_FORMAT = 1
_CHECKSUM_BYTES = 4
# By kind of entry. It is empty unless `use_memory_store` was called.
_memory_caches: dict[str, MutableMapping[str, bytes]] = {}


def use_memory_store(megabytes: Mapping[str, int]) -> None:
    """Make the store read-only for this process, and keep new entries in LRU caches in memory instead.

    Args:
        megabytes: The capacity for each kind of entry. New entries of other kinds are discarded.
    """
    for kind, capacity in megabytes.items():
        _memory_caches[kind] = LRUCache(maxsize=capacity << 20, getsizeof=len)


def get_store_directory() -> Path:
    """Return the store's directory, under `$DETINFUSE_CACHE` or else the user's cache directory."""
    cache_directory = os.environ.get("DETINFUSE_CACHE") or platformdirs.user_cache_dir("detinfuse")
    return Path(cache_directory).expanduser().absolute() / f"store-v{STORE_FORMAT}"


def compute_fingerprint(content: object) -> str:
    """Return 32 hexadecimal digits of the SHA-256 of `content` as JSON. Other objects are converted with `str`."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:32]


def iter_file_stats(directory: str | Path) -> Iterator[tuple[str, int, float]]:
    """Yield the path, size in bytes and mtime of each file under `directory`. Skip one that is deleted meanwhile."""
    for parent, _, file_names in os.walk(directory):
        for file_name in file_names:
            path = f"{parent}/{file_name}"
            with suppress(OSError):
                status = os.lstat(path)
                yield path, status.st_size, status.st_mtime


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


class DiskCache:
    """A key-value cache in the store for one producer's results, such as the boxes of one detector.

    Args:
        kind: The subdirectory of the store, such as "detections".
        identity: Everything other than the key that determines an entry's content. Each identity has its own entries.
    """

    def __init__(self, kind: str, identity: object = None) -> None:
        # A string, since building a `Path` for each entry would take longer than reading the entry.
        self.directory = str(get_store_directory() / kind / compute_fingerprint(identity)[:16])
        self.kind = kind

    @property
    def is_in_memory(self) -> bool:
        """Whether new entries of this kind are kept in memory. See `use_memory_store`."""
        return self.kind in _memory_caches

    def _get_entry_path(self, key: str) -> str:
        return f"{self.directory}/{key[:2]}/{key}"

    def get(self, key: str) -> bytes | None:
        """Return the entry's content, or None if it is missing, empty or corrupt."""
        path = self._get_entry_path(key)
        if self.is_in_memory and (content := _memory_caches[self.kind].get(path)):
            return content
        try:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                checksum = file.read(_CHECKSUM_BYTES)
                content = file.read()
        except OSError:
            return None
        return content if content and checksum == _compute_checksum(content) else None

    def put(self, key: str, content: bytes) -> bool:
        """Store an entry. Return False if that is impossible, for example on a full or read-only disk."""
        path = self._get_entry_path(key)
        if _memory_caches:
            if self.is_in_memory:
                # `LRUCache` raises ValueError for an entry that exceeds its capacity.
                with suppress(KeyError, ValueError):
                    _memory_caches[self.kind][path] = content
            return self.is_in_memory
        try:
            with write_atomically(Path(path), durable=False) as temporary_path:
                temporary_path.write_bytes(_compute_checksum(content) + content)
        except OSError:
            return False
        return True

    def remove(self, key: str) -> None:
        Path(self._get_entry_path(key)).unlink(missing_ok=True)
