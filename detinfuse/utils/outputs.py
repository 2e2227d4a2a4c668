"""Output files in the user's directories. A command overwrites a file only if detinfuse wrote it and it is unedited."""

import hashlib
import re
from pathlib import Path

from detinfuse.utils.cache import DiskCache, compute_fingerprint
from detinfuse.utils.errors import InputError
from detinfuse.utils.files import write_atomically

MAX_SIGNATURE_BYTES = 8192


def _get_cache_key(path: Path) -> str:
    return compute_fingerprint(str(path.resolve()))


def _as_bytes(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def _is_unedited_output(path: Path, signature: bytes | None) -> bool:
    with path.open("rb") as file:
        if recorded_digest := DiskCache("outputs").get(_get_cache_key(path)):
            return recorded_digest == hashlib.file_digest(file, "sha256").digest()
        return bool(signature and re.match(signature, file.read(MAX_SIGNATURE_BYTES), re.DOTALL))


def check_overwrite_allowed(path: Path, signature: bytes | None = None) -> None:
    """Raise `InputError` if `path` exists and its SHA-256 is not the one that `write_output` recorded in the store.

    Args:
        signature: A regular expression for the start of such an output file. It is used only if the store has no
            record of `path`, for example because the file was moved.
    """
    if path.exists() and not (path.is_file() and _is_unedited_output(path, signature)):
        raise InputError(
            f"Refusing to overwrite {path}: detinfuse did not write it, or it was edited since. "
            "Move or delete it, or choose another output path"
        )


def check_output_writable(path: Path, content: str | bytes, signature: bytes | None = None) -> None:
    """Call `check_overwrite_allowed`, unless `path` already holds exactly `content`."""
    content = _as_bytes(content)
    is_identical = path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
    if not is_identical:
        check_overwrite_allowed(path, signature)


def write_output(path: Path, content: str | bytes, signature: bytes | None = None) -> None:
    """Write `content` atomically if `check_output_writable` allows it, and record its SHA-256 in the store."""
    content = _as_bytes(content)
    check_output_writable(path, content, signature)
    # A symbolic link to a previous output stays a link, and its target is rewritten.
    target_path = path.resolve() if path.exists() else path
    with write_atomically(target_path) as temporary_path:
        temporary_path.write_bytes(content)
    DiskCache("outputs").put(_get_cache_key(path), hashlib.sha256(content).digest())
