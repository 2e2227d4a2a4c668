"""Reads a row's images, which are paths or embedded bytes, and resolves relative image paths."""

import base64
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detinfuse.data.examples import MAX_IMAGES
from detinfuse.data.tables.row import Row

IMAGE_COLUMNS = "image|images|image_path|file_name|image_url|image_paths|image_file|img|img_path"
UNSUPPORTED_MEDIA_COLUMNS = "video|videos|audio|audios"
# A data URL, or the start of JPEG, PNG, GIF or WebP in base64.
_BASE64 = re.compile(r"data:image/[\w.+-]+;base64,|(?=/9j/|iVBORw0|R0lGOD|UklGR)(?=[\w+/]{60})")


def _read_image_source(row: Row, cell: Any) -> str | bytes:
    """Return the path or the decoded bytes in one image cell of `row`."""
    if isinstance(cell, dict):
        cell = next(filter(None, map(cell.get, ("bytes", "path", "url"))), None)
    if isinstance(cell, bytes):
        return cell
    text = Row(row.path, row.position, {"image": cell}).get_text("image")
    if prefix := _BASE64.match(text):
        try:
            return base64.b64decode(text[prefix.end() :])
        except ValueError:
            raise row.make_error("the image is not valid base64") from None
    if re.match(r"(?i)https?://", text):
        raise row.make_error(
            f"the image is the URL {text[:80]}, and URLs are not downloaded. Save the image and give its path"
        )
    return text.removeprefix("file://")


def read_images(row: Row, message_images: Sequence[Any] = ()) -> list[str | bytes]:
    """Return the row's images in order, each as often as the row lists it. A text-only record gives an empty list.

    Args:
        message_images: The image cells inside the row's messages.
    """
    if (media := row.find_column(UNSUPPORTED_MEDIA_COLUMNS)) and row.has_value(media):
        raise row.make_error(f"the record has the field '{media}', but only images are supported")
    # VLMEvalKit's tables have both an embedded image and a file name, so only the first non-empty column is read.
    column = row.find_column(IMAGE_COLUMNS)
    cell = row.cells[column] if column and row.has_value(column) else []
    if column and isinstance(cell, str) and re.match(r"""\s*\[["']""", cell):
        cell = row.get_text_list(column)
    items = cell if isinstance(cell, list) else [cell]
    row_sources = [_read_image_source(row, item) for item in items]
    message_sources = [_read_image_source(row, item) for item in message_images]
    if numbered_column := next(filter(row.has_value, ("image_2", "image2")), None):
        raise row.make_error(f"'{numbered_column}' is not read. List a record's images in the column 'images'")
    sources, other_sources = sorted([row_sources, message_sources], key=len, reverse=True)
    sources_by_key = {_get_source_key(source): source for source in reversed(sources)}
    if not sources_by_key.keys() >= set(map(_get_source_key, other_sources)):
        raise row.make_error(f"the record's messages and its field '{column}' have different images")
    if len(sources_by_key) > MAX_IMAGES:
        raise row.make_error(f"the record has {len(sources_by_key)} images, but the limit is {MAX_IMAGES}")
    if len(message_sources) == len(sources):
        sources = message_sources
    return [sources_by_key[_get_source_key(source)] for source in sources]


def _get_source_key(source: str | bytes) -> str | bytes:
    return posixpath.normpath(source) if isinstance(source, str) else source


class ImageResolver:
    """Joins relative paths to one of `directories`: the first that has an image is used for all later images.

    Splits often reuse file names, so a search for each image could mix two splits.
    """

    def __init__(self, directories: list[Path]) -> None:
        self.directories = directories

    @classmethod
    def from_file(cls, file: Path, image_root: str | Path | None, is_conversation: bool) -> "ImageResolver":
        """Create a resolver that uses `image_root`, or if that is not set, the conventional directories for `file`."""
        if image_root:
            return cls([Path(image_root).expanduser().absolute()])
        # VLMEvalKit keeps a table's images in a directory of the table's name.
        directories = [file.parent, file.parent / "images" / file.stem, file.parent / "images"]
        if is_conversation:
            # ms-swift's paths start from the working directory.
            directories.append(Path.cwd())
        return cls(directories)

    def resolve_path(self, image: str) -> str:
        """Return the absolute path of `image`. A missing image resolves to the first directory."""
        # A file that was saved on Windows has backslashes.
        if "\\" in image and not (self.directories[0] / image).exists():
            image = image.replace("\\", "/")
        if image.startswith("/"):
            return image
        if len(self.directories) > 1:
            for directory in self.directories:
                if (directory / image).exists():
                    self.directories = [directory]
                    break
        return f"{self.directories[0]}/{image}"
