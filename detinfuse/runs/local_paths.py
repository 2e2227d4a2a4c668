"""Redaction of absolute paths in exports, which would otherwise disclose the user's directories and data.

An export holds a placeholder for each path. The path stays in the user's store, so only that user can resolve it.
"""

import re
from pathlib import Path

from detinfuse.utils.cache import DiskCache, compute_fingerprint

PATH_PLACEHOLDER = re.compile(r"local:(?P<name>[^/]*)#(?P<key>[0-9a-f]{32})")
# Marks a path that is relative to the export's directory.
EXPORT_RELATIVE_PREFIX = "inside:"


def redact_path(text: str) -> str:
    """Return a placeholder with only the last component of `text` if it is an absolute path, or else `text`."""
    # A lone slash is a separator among a class's arguments, and discloses nothing.
    if not text.startswith(("/", "~/")) or text.strip() == "/":
        return text
    key = compute_fingerprint(text)
    DiskCache("paths").put(key, text.encode())
    return f"local:{Path(text).name}#{key}"


def restore_path(text: str, export_directory: Path) -> str:
    """Resolve `text` if it is an export-relative path or a placeholder in this user's store, or else return it."""
    if text.startswith(EXPORT_RELATIVE_PREFIX):
        return str(export_directory / text.removeprefix(EXPORT_RELATIVE_PREFIX))
    placeholder = PATH_PLACEHOLDER.fullmatch(text)
    encoded_path = DiskCache("paths").get(placeholder["key"]) if placeholder else None
    return encoded_path.decode() if encoded_path else text
