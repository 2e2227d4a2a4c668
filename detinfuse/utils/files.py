"""Atomic writes: if the process is killed, the path holds either its old content or the complete new content."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def _copy_permissions(source: Path, target: Path) -> None:
    """Copy the group, owner, mode and ACL, as far as this user and the file system allow."""
    with suppress(OSError):
        status = source.stat()
        os.chown(target, -1, status.st_gid)
        os.chown(target, status.st_uid, -1)
    with suppress(OSError):
        # `copystat` covers the ACL, which `copymode` does not, but it also copies the timestamps.
        shutil.copystat(source, target)
        os.utime(target)


def _make_temporary_path(path: Path) -> Path:
    """Return a unique path in the directory of `path`, since a rename is atomic only within one file system."""
    return path.with_name(f".{uuid.uuid4().hex}.partial")


@contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds.

    An existing file keeps its permissions, and only the owner can read its new content until the rename.

    Args:
        durable: Call fsync before the rename, so that a power failure cannot leave a truncated file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = _make_temporary_path(path)
    is_rewrite = path.is_file()
    try:
        if is_rewrite:
            temporary_path.touch(0o600)
        yield temporary_path
        if durable:
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
        if is_rewrite:
            _copy_permissions(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary directory, and rename it to `path` if the block succeeds. `path` must be absent or empty."""
    temporary_directory = _make_temporary_path(path.resolve())
    temporary_directory.mkdir(parents=True)
    try:
        if path.is_dir():
            _copy_permissions(path, temporary_directory)
        yield temporary_directory
        temporary_directory.replace(path.resolve())
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, in UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: object) -> None:
    """Write `content` atomically, as indented JSON."""
    write_text(path, json.dumps(content, indent=2) + "\n")
