"""YOLO through ultralytics, which is an optional dependency because of its AGPL license."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from detinfuse.config.fields import STRICT
from detinfuse.data.detections import Detections
from detinfuse.detection.detector import SCORE_FLOOR, Detector, Picture
from detinfuse.utils import InputError, require_extra
from detinfuse.utils.digests import hash_files

RELEASES_URL = "https://github.com/ultralytics/assets/releases"


@dataclass(config=STRICT)
class Yolo(Detector):
    """A closed-set detector that runs any ultralytics YOLO model.

    Args:
        weights: A local .pt file. Weights are never downloaded, because loading a pickle can execute code.
        size: The longer side of the model's input in pixels. null means the size at which it was trained.
        max_boxes: The maximum number of boxes per image. 300 is ultralytics' default.
    """

    weights: str
    size: PositiveInt | None = None
    max_boxes: PositiveInt = 300

    default_threshold = 0.25
    score_floor = SCORE_FLOOR

    def _find_weights_file(self) -> Path:
        require_extra("ultralytics", "yolo")
        path = Path(self.weights).expanduser().absolute()
        if not path.is_file():
            raise InputError(f"The YOLO weights file {self.weights} does not exist. Download one from {RELEASES_URL}")
        return path

    def pinned(self) -> dict[str, Any]:
        return {"weights": str(self._find_weights_file())}

    def identity(self) -> dict[str, Any]:
        identity = {"weights": hash_files([self._find_weights_file()]), "size": self.size, "floor": self.score_floor}
        # The default is omitted, so that cache keys without this field stay valid.
        if self.max_boxes != Yolo.max_boxes:
            identity["max_boxes"] = self.max_boxes
        return identity

    def most_boxes(self) -> int:
        return self.max_boxes

    def load(self, device: str) -> None:
        import torch

        self._device = device
        self._thread_count = torch.get_num_threads()
        from ultralytics import YOLO

        try:
            self._model = YOLO(self._find_weights_file())
        except Exception as error:  # ultralytics propagates any exception from the unpickler.
            reason = str(error).partition("\n")[0]
            raise InputError(f"ultralytics cannot load {self.weights} ({type(error).__name__}: {reason})") from None

    def detect(self, inputs: Sequence[Picture]) -> list[Detections]:
        import torch

        options = {
            "conf": self.score_floor,
            "device": torch.device(self._device),
            "verbose": False,
            "max_det": self.max_boxes,
        }
        if self.size:
            options["imgsz"] = self.size
        images = [detector_input.image for detector_input in inputs]
        results: list[Detections] = []
        # ultralytics pads a batch of mixed sizes to a square, which would change the boxes.
        for _, batch in itertools.groupby(images, key=lambda image: image.size):
            results.extend(map(self._convert_result, self._model.predict(list(batch), **options)))
            # `predict` changes the thread count of the whole process.
            torch.set_num_threads(self._thread_count)
        return results

    def _convert_result(self, result: Any) -> Detections:
        if result.boxes is None and result.obb is None:
            raise InputError(f"{self.weights} is a model for the task '{self._model.task}', which predicts no boxes")
        # For an oriented box, `xyxy` is its axis-aligned bounding box.
        boxes = (result.obb if result.boxes is None else result.boxes).cpu()
        labels = [result.names[class_id] for class_id in boxes.cls.int().tolist()]
        return Detections.from_pixels(labels, boxes.conf, boxes.xyxy, result.orig_shape[::-1])
