"""The base class of all detectors. A config selects a subclass by its `class_path`."""

import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from PIL import Image

from detinfuse.data.detections import Detections
from detinfuse.utils.cache import compute_fingerprint
from detinfuse.utils.digests import hash_files

# Boxes are cached down to this score, so that any higher threshold can be applied without detecting again.
SCORE_FLOOR = 0.05
# The fields of a cache key that separate cache entries by precision. They do not make the detector a different one.
ENCODER_PRECISION_KEY = "encoder_precision"
QUANTIZATION_KEY = "backbone_quantization"


class Picture(NamedTuple):
    """One input of `Detector.detect`.

    Args:
        image: The upright RGB image.
        path: The file from which `image` was decoded.
        phrases: The text queries for an open-set detector.
    """

    image: Image.Image
    path: str = ""
    phrases: tuple[str, ...] = ()


class Detector(ABC):
    """An object detector or an OCR engine.

    The constructor must only store its arguments. Weights are loaded in `load`, which is called only on a cache miss.
    Users' subclasses override the methods and attributes by name, so the names are part of the public API.
    """

    default_threshold: ClassVar[float] = 0.5
    # The lowest score that `detect` returns, and therefore the lowest valid threshold.
    score_floor: ClassVar[float] = 0.0
    # Whether `detect` can return `Detections.vectors`.
    has_vectors: ClassVar[bool] = False
    # Whether `detect` must return `Detections.vectors`. Set before `load` if `detection.feeding` is not text.
    wants_vectors = False

    @abstractmethod
    def detect(self, inputs: Sequence[Picture]) -> list[Detections]:
        """Return the detections of each input, including those with low scores. The caller applies the threshold.

        Inputs that differ only in `phrases` are adjacent, and share one `image` object.
        """

    def load(self, device: str) -> None:  # noqa: B027
        """Load the weights onto `device`. Called once, before the first `detect`."""

    def runs_on(self, device: str) -> str:
        """Return the device in use after `load(device)`. Override this if the detector can fall back to the CPU."""
        return device

    def phrases(self, question: str) -> tuple[str, ...] | None:
        """Return the text queries for `question`, or None if this is a closed-set detector."""
        return None

    def pinned(self) -> dict[str, Any]:
        """Return the constructor arguments that a run saves for reproducibility: revisions and absolute paths."""
        return {}

    def identity(self) -> dict[str, Any]:
        """Return the cache key: every value that affects the detections.

        The default covers the class's source code, its public attributes, and the content of files that they name.
        """
        try:
            code_hash = compute_fingerprint(inspect.getsource(type(self)))
        except (OSError, TypeError):
            code_hash = ""
        attributes = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        paths = [Path(value) for value in attributes.values() if is_existing_file(value)]
        return {"code": code_hash, "files": hash_files(paths), **attributes}

    def get_display_name(self) -> str:
        """Return the detector's name in progress bars and warnings."""
        return type(self).__name__

    def most_boxes(self) -> int | None:
        """Return the maximum number of boxes per image, or None if there is no limit."""
        return None

    def list_labels(self) -> Sequence[str]:
        """Return the classes that are searched for in every image, if they are known before `load`."""
        return self.phrases("") or ()

    def respelled_labels(self) -> dict[str, str]:
        """Return a map from raw labels to their replacements. It is applied when detections are read from the cache."""
        return {}

    def vector_size(self) -> int:
        """Return the width of `Detections.vectors`. Required if `has_vectors` is true."""
        raise NotImplementedError


def is_existing_file(value: object) -> bool:
    """Return whether `value`, which can be any constructor argument, is the path of a regular file."""
    # Unlike `Path.is_file`, `os.path.isfile` does not raise for a string that is too long to be a path.
    return isinstance(value, str | Path) and os.path.isfile(value)  # noqa: PTH113
