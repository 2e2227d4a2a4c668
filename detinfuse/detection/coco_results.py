"""A detector that replays a COCO results file from another tool, such as DINO or PaddleOCRv2."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic.dataclasses import dataclass

from detinfuse.config.fields import STRICT
from detinfuse.data.annotations.coco import read_category_names
from detinfuse.data.annotations.coco_results import CocoResultsReader
from detinfuse.data.detections import Detections
from detinfuse.data.images import require_images
from detinfuse.detection.detector import Detector, Picture
from detinfuse.utils.digests import hash_files


@dataclass(config=STRICT)
class CocoResults(Detector):
    """Reads precomputed boxes from a file instead of running a model.

    Args:
        results: A list of `image_id`, `bbox` (x, y, width, height in pixels), `score`, and `category_id` or `text`.
        images: A COCO file whose `images` define the image ids, as written by `prepare --list_images`.
        categories: A COCO file whose `categories` define the category ids. null means the `images` file.
    """

    results: str
    images: str
    categories: str | None = None

    def pinned(self) -> dict[str, Any]:
        paths = {"results": self.results, "images": self.images, "categories": self.categories}
        return {name: str(Path(path).expanduser().absolute()) for name, path in paths.items() if path}

    def _get_paths(self) -> list[Path]:
        return [Path(path).expanduser() for path in (self.results, self.images, self.categories or self.images)]

    def identity(self) -> dict[str, Any]:
        return {"files": hash_files(self._get_paths())}

    def list_labels(self) -> list[str]:
        _, _, categories_path = self._get_paths()
        return list(read_category_names(categories_path).values())

    def load(self, device: str) -> None:
        self._reader = CocoResultsReader(*self._get_paths())

    def detect(self, inputs: Sequence[Picture]) -> list[Detections]:
        images = require_images([detector_input.path for detector_input in inputs], report_frames=False)
        return [self._reader.get_detections(image) for image in images]
