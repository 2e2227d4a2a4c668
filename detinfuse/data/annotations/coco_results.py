"""Reading predicted boxes from a COCO results file."""

from collections import defaultdict
from pathlib import Path

from detinfuse.data.annotations.coco import (
    check_declared_size,
    list_image_directories,
    read_bbox_corners,
    read_category_names,
    read_declared_size,
    read_file_name,
)
from detinfuse.data.detections import Detections
from detinfuse.data.images import ImageInfo
from detinfuse.data.tables import Row, read_rows
from detinfuse.data.tables.json_files import iter_list_rows
from detinfuse.utils import InputError
from detinfuse.utils.digests import hash_file


class CocoResultsReader:
    """Loads a COCO results file, and looks up its boxes by image.

    Args:
        results_path: A list of `image_id`, `bbox` (x, y, width, height in pixels), `score`, and `category_id` or
            `text`.
        images_path: A COCO file whose `images` define the image ids.
        categories_path: A COCO file whose `categories` define the category ids.
    """

    def __init__(self, results_path: Path, images_path: Path, categories_path: Path) -> None:
        self._results_path = results_path
        self._images_path = images_path
        # Keyed by the entry's `content_hash`, or by its base file name if it has no hash.
        self._image_entries: dict[str, list[Row]] = defaultdict(list)
        self._boxes_by_image_id: dict[str, list[tuple[str, float, list[float]]]] = {}
        self._matched_image_by_id: dict[str, ImageInfo] = {}
        self._read_image_entries()
        self._read_boxes(categories_path)

    def _read_image_entries(self) -> None:
        for entry in iter_list_rows(self._images_path, "images"):
            self._image_entries[entry.get_text("content_hash", "") or read_file_name(entry).name].append(entry)
            image_id = entry.get_text("id")
            if image_id in self._boxes_by_image_id:
                raise entry.make_error(f"duplicate image id {image_id}")
            self._boxes_by_image_id[image_id] = []

    def _read_boxes(self, categories_path: Path) -> None:
        category_names = read_category_names(categories_path)
        for row in read_rows(self._results_path, ["image_id", "bbox"]):
            image_id = row.get_text("image_id")
            if image_id not in self._boxes_by_image_id:
                raise row.make_error(f"{self._images_path.name} has no image with the id {image_id}")
            label = row.get_text("text", "") if "text" in row.cells else category_names.get(row.get_text("category_id"))
            if label is None:
                category_id = row.get_text("category_id")
                raise row.make_error(f"{categories_path.name} has no category with the id {category_id}")
            if label:
                score = row.get_numbers("score", 1)[0]
                self._boxes_by_image_id[image_id].append((label, score, read_bbox_corners(row)))

    def get_detections(self, image: ImageInfo) -> Detections:
        """Return the boxes of `image`.

        Raises:
            InputError: If `image` does not match exactly one entry of the image list, or has another size than it.
        """
        entry = self._find_entry(image)
        size = (image.width, image.height)
        check_declared_size(read_declared_size(entry), entry.location, image.path, size)
        rows = self._boxes_by_image_id[entry.get_text("id")]
        if not rows:
            return Detections()
        labels, scores, boxes = zip(*rows, strict=True)
        return Detections.from_pixels(labels, scores, boxes, size)

    def _find_entry(self, image: ImageInfo) -> Row:
        file_hash = hash_file(image.path)
        entries = (
            self._image_entries.get(image.digest)
            or self._image_entries.get(file_hash)
            or self._find_entries_by_name(Path(image.path), file_hash)
        )
        if len(entries) != 1:
            raise InputError(
                f"{image.path} matches {len(entries)} entries of `images` in {self._images_path}, but must match "
                f"exactly one. Its boxes cannot be read from {self._results_path}"
            )
        [entry] = entries
        matched_image = self._matched_image_by_id.setdefault(entry.get_text("id"), image)
        if matched_image.digest != image.digest:
            raise entry.make_error(
                f"'file_name' matches both {matched_image.path} and {image.path}. Include the directory in 'file_name'"
            )
        return entry

    def _find_entries_by_name(self, path: Path, file_hash: str) -> list[Row]:
        """Match the entries that have the base name of `path`: by content if their file exists, else by path suffix."""
        directories = list_image_directories(self._images_path)
        suffix_matches = []
        for entry in self._image_entries.get(path.name, []):
            file_name = read_file_name(entry)
            entry_path = next(filter(Path.is_file, (directory / file_name for directory in directories)), None)
            if entry_path and hash_file(str(entry_path)) == file_hash:
                return [entry]
            if not entry_path and path.parts[-len(file_name.parts) :] == file_name.parts:
                suffix_matches.append(entry)
        return suffix_matches
