"""Annotations as the format readers return them, before validation against the images, and helpers for the readers."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from detinfuse.data.file_names import PathResolver
from detinfuse.data.images import has_image_suffix
from detinfuse.data.tables import Row
from detinfuse.data.tables.json_files import open_data_file
from detinfuse.data.tables.reading import get_table_format
from detinfuse.data.tables.splits import match_split_name
from detinfuse.utils import InputError

# A JSON format is recognized by the keys in this many leading bytes.
MAX_PREFIX_BYTES = 1 << 20


class RawBox(NamedTuple):
    """One box of an annotation file.

    Attributes:
        corners: x1, y1, x2, y2 in pixels, or as fractions of the image size if `is_normalized`.
        location: The file and row, for error messages.
        rotation: Radians about the box's center. It applies to pixel coordinates only.
        is_outline: Whether `corners` enclose a shape that is not a rectangle, such as a polygon or an ellipse.
    """

    class_name: str
    corners: Sequence[float]
    location: str
    is_normalized: bool = False
    is_crowd: bool = False
    rotation: float = 0
    is_outline: bool = False

    def get_enclosing_corners(self) -> Sequence[float]:
        """Return the corners of the smallest axis-aligned box that contains the rotated box."""
        if not self.rotation:
            return self.corners
        x1, y1, x2, y2 = self.corners
        cosine = abs(math.cos(self.rotation))
        sine = abs(math.sin(self.rotation))
        width = (x2 - x1) * cosine + (y2 - y1) * sine
        height = (x2 - x1) * sine + (y2 - y1) * cosine
        return [(x1 + x2 - width) / 2, (y1 + y2 - height) / 2, (x1 + x2 + width) / 2, (y1 + y2 + height) / 2]


@dataclass
class RawImage:
    """One image of an annotation file.

    Attributes:
        size: The (width, height) that the file declares, if any.
        allows_resizing: Whether the image only needs the aspect ratio of `size`, because the boxes are normalized.
    """

    path: Path
    location: str
    split: str = ""
    size: tuple[int, int] | None = None
    boxes: list[RawBox] = field(default_factory=list)
    allows_resizing: bool = False


@dataclass
class RawAnnotations:
    """The output that the format readers append to. It also collects their errors, to report them all at once.

    Attributes:
        dropped_counts: The number of dropped boxes and shapes by reason, such as "boxes have no area".
    """

    images: list[RawImage] = field(default_factory=list)
    categories: list[str] = field(default_factory=list)
    supercategories: dict[str, str] = field(default_factory=dict)
    errors: list[InputError] = field(default_factory=list)
    dropped_counts: Counter[str] = field(default_factory=Counter)

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Append an `InputError` that the block raises to `errors`, instead of propagating it."""
        try:
            yield
        except InputError as error:
            self.errors.append(error)


def read_json_prefix(path: Path) -> bytes:
    """Return the start of a JSON file, or no bytes if `path` has another suffix or cannot be read."""
    if get_table_format(path) == ".json":
        with suppress(InputError), open_data_file(path) as file:
            return file.read(MAX_PREFIX_BYTES)
    return b""


def read_list(row: Row, column: str) -> list[Any]:
    """Return a list cell. A missing or null cell is an empty list."""
    cell = row.cells.get(column) or []
    if not isinstance(cell, list):
        raise row.make_error(f"'{column}' must be a list, not {cell!r:.60}")
    return cell


def convert_center_to_corners(center_x: float, center_y: float, width: float, height: float) -> list[float]:
    """Return x1, y1, x2, y2."""
    return [center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2]


def read_cvat_rotation(attributes: Row) -> float:
    """Return the rotation in radians. CVAT exports the unrotated box, and degrees about its center as an attribute."""
    return math.radians(attributes.get_numbers("rotation", 1)[0]) if attributes.has_value("rotation") else 0


def check_unrotated(row: Row) -> None:
    """Reject a nonzero angle in a field whose unit and pivot differ between tools."""
    for column in ("rotation", "angle", "theta"):
        if row.has_value(column) and not re.fullmatch(r"-?0*[.,]?0*", row.get_text(column)):
            raise row.make_error(
                f"'{column}' is {row.get_text(column)}, but its unit and pivot are unknown. "
                f"Give the axis-aligned box that encloses the object, and remove '{column}'"
            )


def count_common_parts(first: Path, second: Path) -> int:
    """Return the depth of the deepest directory that contains both absolute paths."""
    return len(Path(os.path.commonpath([first, second])).parts)


def infer_split_from_path(relative_path: Path) -> str:
    """Return the split in a path such as `valid/a.xml` or `instances_train2017.json`, or "" if it names none."""
    words = re.split("[^A-Za-z]+", str(relative_path))
    return next(filter(None, map(match_split_name, words)), "")


def find_images(names: Sequence[Path], directories: Sequence[Path]) -> list[Path]:
    """Join all `names` to the one directory that contains the largest number of them.

    A search per image could mix splits, which often reuse file names. `names` may be another machine's paths, so their
    base names are tried too, provided that those are still distinct.
    """
    name_variants = [names]
    base_names = [Path(name.name) for name in names]
    if base_names != names and len(set(base_names)) == len(set(names)):
        name_variants.append(base_names)
    directories = [directory for directory in directories if directory.is_dir()] or directories[-1:]
    best_paths = [directories[0] / name for name in names]
    best_count = 0
    resolver = PathResolver()
    for variant in name_variants:
        for directory in directories:
            paths = [directory / name for name in variant]
            existing_count = sum(resolver.resolve_path(path).is_file() for path in paths)
            if existing_count == len(names):
                return paths
            if existing_count > best_count:
                best_paths = paths
                best_count = existing_count
    return best_paths


def get_dataset_root(directory: Path, annotation_directory_names: Sequence[str]) -> Path:
    """Return the parent of a `directory` that has a name such as `labels` and no images, and otherwise `directory`."""
    if directory.name.lower() not in annotation_directory_names:
        return directory
    has_images = any(has_image_suffix(file.name) for file in directory.rglob("*"))
    return directory if has_images else directory.parent
