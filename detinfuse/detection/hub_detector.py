"""The base class of the detectors that run through transformers."""

import itertools
import json
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from PIL import Image
from pydantic.dataclasses import dataclass

from detinfuse.backends.hub import ModelSource, find_model
from detinfuse.config.fields import STRICT
from detinfuse.data.detections import Detections
from detinfuse.detection.detector import SCORE_FLOOR, Detector, Picture

if TYPE_CHECKING:
    from torch import Tensor

Preprocessor = Callable[[Image.Image], dict[str, "Tensor"]]


class PreprocessedImage(NamedTuple):
    """One image as the model's input, with all requests for it.

    Args:
        tensors: The image processor's output on the CPU, with a batch dimension of 1.
        phrase_lists: The text queries of each request. They are empty for a closed-set detector.
    """

    tensors: dict[str, "Tensor"]
    phrase_lists: list[tuple[str, ...]]


def preprocess_inputs(preprocess: Preprocessor, inputs: Sequence[Picture]) -> list[PreprocessedImage]:
    """Preprocess each image once. Adjacent inputs with the same `image` object become one item."""
    groups = (list(group) for _, group in itertools.groupby(inputs, lambda detector_input: id(detector_input.image)))
    return [PreprocessedImage(preprocess(group[0].image), [request.phrases for request in group]) for group in groups]


def iter_pixel_batches(images: Sequence[PreprocessedImage], device: Any) -> Iterator[tuple[list[int], "Tensor"]]:
    """Yield the indices and the `pixel_values`, on `device`, of each set of `images` that have one shape.

    Nothing is padded, because padding would make an image's boxes depend on the other images.
    """
    import torch

    indices_by_shape = defaultdict(list)
    for index, image in enumerate(images):
        indices_by_shape[image.tensors["pixel_values"].shape].append(index)
    for indices in indices_by_shape.values():
        pixel_values = [images[index].tensors["pixel_values"].to(device, non_blocking=True) for index in indices]
        yield indices, torch.cat(pixel_values)


def _run_image_processor(image_processor: Any, names: Sequence[str], image: Image.Image) -> dict[str, "Tensor"]:
    outputs = image_processor(images=image, return_tensors="pt")
    return {name: outputs[name] for name in names if name in outputs}


@dataclass(config=STRICT)
class HubDetector(Detector):
    """A detector whose weights are a transformers model.

    Args:
        model: A Hugging Face Hub id or a local directory.
        revision: The Hub commit. A run records the commit that it used.
    """

    model: str
    revision: str | None = None

    score_floor = SCORE_FLOOR
    # The outputs of the image processor that the model reads.
    image_input_names: ClassVar[tuple[str, ...]] = ("pixel_values",)

    @abstractmethod
    def get_image_processor(self) -> Any:
        """Return the transformers image processor, after `load`."""

    @abstractmethod
    def detect_preprocessed(self, images: Sequence[PreprocessedImage]) -> list[Detections]:
        """Return the detections of each phrase list of each image, in that order."""

    def create_preprocessor(self) -> Preprocessor:
        """Return a picklable function that holds no weights, so that it can run in a loader worker."""
        return partial(_run_image_processor, self.get_image_processor(), self.image_input_names)

    def detect(self, inputs: Sequence[Picture]) -> list[Detections]:
        return self.detect_preprocessed(preprocess_inputs(self.create_preprocessor(), inputs))

    @cached_property
    def _source(self) -> ModelSource:
        return find_model(self.model, self.revision)

    def _read_model_config(self) -> dict[str, Any]:
        return json.loads((self._source.fetch_directory(with_weights=False) / "config.json").read_bytes())

    def most_boxes(self) -> int | None:
        model_config = self._read_model_config()
        return model_config.get("num_queries") or model_config.get("num_detection_tokens")

    def pinned(self) -> dict[str, Any]:
        return {"model": self._source.name, "revision": self._source.revision}

    def identity(self) -> dict[str, Any]:
        # The model's key also covers the preprocessor config, which is in the same repository.
        return {"model": self._source.cache_key, "precision": "fp32", "floor": self.score_floor}
