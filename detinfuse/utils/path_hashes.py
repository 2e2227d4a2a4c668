"""Content hashes of the files and directories that the arguments of a user's class name."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from detinfuse.utils.cache import compute_fingerprint, get_store_directory, iter_file_stats
from detinfuse.utils.digests import hash_files


def replace_paths_with_hashes(value: Any, with_string_directories: bool = True) -> Any:
    """Replace each path of a file or directory in `value` by a hash of its content, recursively.

    Args:
        with_string_directories: If false, a directory is replaced only where it is a `Path`.
    """
    replace_item = partial(replace_paths_with_hashes, with_string_directories=with_string_directories)
    if isinstance(value, dict):
        return {name: replace_item(item) for name, item in value.items()}
    # Subclasses such as named tuples cannot be constructed from an iterable.
    if type(value) in (list, tuple):
        return type(value)(map(replace_item, value))
    # Unlike pathlib, `os.path` does not raise for a string that is not a valid path.
    if not (isinstance(value, str | Path) and os.path.exists(os.path.expanduser(value))):  # noqa: PTH110, PTH111
        return value
    path = Path(value).expanduser().absolute()
    if path.is_dir() and (with_string_directories or isinstance(value, Path)):
        return _hash_directory(path)
    return hash_files([path]) if path.is_file() else value


def _hash_directory(directory: Path) -> str:
    """Hash the names and content of the files in `directory`, except hidden files, bytecode and detinfuse's cache."""
    store_directory = str(get_store_directory())
    paths = (Path(path) for path, _, _ in iter_file_stats(directory) if not path.startswith(store_directory))
    names = sorted(str(path.relative_to(directory)) for path in paths if path.is_file())
    names = [name for name in names if not any(part.startswith((".", "__pycache__")) for part in name.split("/"))]
    return compute_fingerprint([names, hash_files(directory / name for name in names)])
