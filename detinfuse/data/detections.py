"""`Detections`: the labeled boxes of one image. Detectors and annotation readers both return this type."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike


class Detections:
    """The labeled boxes of one image. `Detections()` is the empty result.

    Args:
        labels: The class name of each box, or the text that OCR recognized in it.
        scores: Confidence scores, shape (n,).
        boxes: Shape (n, 4): x1, y1, x2, y2 as fractions of the upright image's width and height. Clipped to [0, 1].
        vectors: Shape (n, vector_size): the detector's output vector for each box, if vectors were requested.
        descriptors: For each box, the DVDet descriptors that contributed to its class score.

    Raises:
        ValueError: If the lengths differ, a value is not finite, or the boxes are inverted or in pixels.
    """

    def __init__(
        self,
        labels: Sequence[str] = (),
        scores: ArrayLike = (),
        boxes: ArrayLike = (),
        vectors: ArrayLike | None = None,
        descriptors: Sequence[Sequence[str]] = (),
    ) -> None:
        self.labels = tuple(labels)
        self.descriptors = [list(box_descriptors) for box_descriptors in descriptors] if any(descriptors) else []
        self.scores = np.asarray(scores, dtype=np.float32).reshape(-1)
        self.boxes = np.asarray(boxes, dtype=np.float32).reshape(-1, 4)
        self.vectors = None if vectors is None else np.asarray(vectors, dtype=np.float16)
        self._validate_fields()
        self.boxes = self.boxes.clip(0, 1)

    def _validate_fields(self) -> None:
        lengths = {"labels": len(self.labels), "scores": len(self.scores), "boxes": len(self.boxes)}
        if self.vectors is not None:
            lengths["vectors"] = len(self.vectors)
        if self.descriptors:
            lengths["descriptors"] = len(self.descriptors)
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The fields of Detections differ in length: {lengths}")
        if not all(isinstance(label, str) for label in self.labels):
            raise ValueError("labels must be strings")
        if not (np.isfinite(self.boxes).all() and np.isfinite(self.scores).all()):
            raise ValueError("scores and boxes must be finite")
        if (self.boxes[:, :2] > self.boxes[:, 2:]).any():
            raise ValueError("boxes must be x1, y1, x2, y2 with x1 <= x2 and y1 <= y2")
        # A predicted box can extend past the image, so only much larger values indicate pixel coordinates.
        if (self.boxes[:, :2] > 2).any() or (self.boxes[:, 2:] > 10).any():
            raise ValueError("boxes must be fractions of the image size. For pixels, use Detections.from_pixels")

    @classmethod
    def from_pixels(
        cls,
        labels: Sequence[str],
        scores: ArrayLike,
        boxes: ArrayLike,
        size: tuple[int, int],
        vectors: ArrayLike | None = None,
    ) -> Self:
        """Create detections from x1, y1, x2, y2 `boxes` in pixels of an image whose `size` is (width, height)."""
        normalized_boxes = np.asarray(boxes, dtype=np.float64).reshape(-1, 4) / (*size, *size)
        return cls(labels, scores, normalized_boxes.clip(0, 1), vectors)

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Detections({self.as_records()})"

    @property
    def centers(self) -> np.ndarray:
        """The (x, y) center of each box as fractions of the image size, shape (n, 2)."""
        return (self.boxes[:, :2].astype(np.float64) + self.boxes[:, 2:]) / 2

    def select_rows(self, indices: Sequence[int] | np.ndarray) -> "Detections":
        """Return the boxes at `indices`, in that order."""
        rows = np.asarray(indices, dtype=np.intp)
        vectors = None if self.vectors is None else self.vectors[rows]
        descriptors = [self.descriptors[row] for row in rows] if self.descriptors else ()
        return Detections([self.labels[row] for row in rows], self.scores[rows], self.boxes[rows], vectors, descriptors)

    def rename_labels(self, new_names: Mapping[str, str]) -> "Detections":
        """Return a copy in which each label that is a key of `new_names` is replaced by its value."""
        labels = [new_names.get(label, label) for label in self.labels]
        return Detections(labels, self.scores, self.boxes, self.vectors, self.descriptors)

    def filter_by_score(self, threshold: float) -> "Detections":
        """Return the boxes whose score is strictly above `threshold`, sorted by descending score."""
        order = np.argsort(-self.scores, kind="stable")
        return self.select_rows(order[self.scores[order] > np.float32(threshold)])

    def as_records(self) -> list[dict[str, Any]]:
        """Return a JSON-serializable `label`, `score` and `box` for each box, rounded to four decimals."""
        return [
            {"label": label, "score": round(score, 4), "box": [round(coordinate, 4) for coordinate in box]}
            for label, score, box in zip(self.labels, self.scores.tolist(), self.boxes.tolist(), strict=True)
        ]

    def as_records_with_descriptors(self) -> list[dict[str, Any]]:
        """Return `as_records()`, with a `descriptors` field for each box that has descriptors."""
        records = self.as_records()
        for record, box_descriptors in zip(records, self.descriptors, strict=False):
            if box_descriptors:
                record["descriptors"] = box_descriptors
        return records

    def to_bytes(self) -> bytes:
        """Serialize to safetensors, the format of the detection cache. Strings are stored as JSON bytes."""
        arrays = {"labels": _encode_json(self.labels), "scores": self.scores, "boxes": self.boxes}
        if self.descriptors:
            arrays["descriptors"] = _encode_json(self.descriptors)
        if self.vectors is not None:
            arrays["vectors"] = self.vectors
        return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Deserialize the output of `to_bytes`."""
        arrays = safetensors.numpy.load(content)
        labels = json.loads(arrays["labels"].tobytes())
        descriptors = json.loads(arrays["descriptors"].tobytes()) if "descriptors" in arrays else ()
        return cls(labels, arrays["scores"], arrays["boxes"], arrays.get("vectors"), descriptors)


def _encode_json(value: object) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), dtype=np.uint8)
