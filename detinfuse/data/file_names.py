"""Resolves paths that were written on a case-insensitive file system, as on macOS and Windows."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from detinfuse.utils.case_folding import fold_name


class PathResolver:
    """Matches paths regardless of letter case and Unicode normalization form. Directory listings are cached."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[Path]]] = {}

    def resolve_path(self, path: Path) -> Path:
        """Return `path` if it exists, or else its only equivalent that exists, or else `path`."""
        with suppress(OSError):
            if not path.exists() and path.parent != path:
                return self._find_child(self.resolve_path(path.parent), path.name) or path
        return path

    def _find_child(self, directory: Path, name: str) -> Path | None:
        if (directory / name).exists():
            return directory / name
        if directory not in self._listings:
            self._listings[directory] = defaultdict(list)
            if directory.is_dir():
                for child in directory.iterdir():
                    self._listings[directory][fold_name(child.name)].append(child)
        matches = self._listings[directory].get(fold_name(name), [])
        return matches[0] if len(matches) == 1 else None
