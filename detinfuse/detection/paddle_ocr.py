"""Text detection and recognition with PaddleOCR."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from pydantic.dataclasses import dataclass

from detinfuse.backends.hub import ModelSource, find_model
from detinfuse.config.fields import STRICT, Proportion
from detinfuse.data.detections import Detections
from detinfuse.detection.detector import Detector, Picture
from detinfuse.utils import require_extra
from detinfuse.utils.workarounds import register_ocr_recognition_hook

logger = logging.getLogger(__name__)

VECTOR_SIZE = 1024
CUDA_PROVIDER = "CUDAExecutionProvider"


@dataclass(config=STRICT)
class PaddleOcr(Detector):
    """PaddleOCR on ONNX Runtime. Each model is a Hub id, or a directory with `inference.onnx` and `inference.yml`.

    Args:
        detection_model: The model that locates lines of text.
        recognition_model: The model that transcribes each line.
        box_threshold: The minimum detection score of a region that is passed to the recognition model.
    """

    detection_model: str = "PaddlePaddle/PP-OCRv6_medium_det_onnx"
    recognition_model: str = "PaddlePaddle/PP-OCRv6_medium_rec_onnx"
    detection_revision: str | None = None
    recognition_revision: str | None = None
    box_threshold: Proportion = 0.6

    # The paper applies a threshold to the regions only, and none to the recognition score.
    default_threshold = 0.0
    has_vectors = True

    @cached_property
    def _sources(self) -> dict[str, ModelSource]:
        require_extra("paddleocr", "ocr")
        return {
            "detection": find_model(self.detection_model, self.detection_revision),
            "recognition": find_model(self.recognition_model, self.recognition_revision),
        }

    def pinned(self) -> dict[str, Any]:
        names = {f"{stage}_model": source.name for stage, source in self._sources.items()}
        revisions = {f"{stage}_revision": source.revision for stage, source in self._sources.items()}
        return names | revisions

    def identity(self) -> dict[str, Any]:
        model_keys = {stage: source.cache_key for stage, source in self._sources.items()}
        return {"box_threshold": self.box_threshold, **model_keys}

    def vector_size(self) -> int:
        return VECTOR_SIZE

    def load(self, device: str) -> None:
        from paddleocr import PaddleOCR

        # With local model directories, PaddleOCR does not contact its download servers.
        model_options = {}
        for stage, source in self._sources.items():
            directory = source.fetch_directory()
            model_config = yaml.load((directory / "inference.yml").read_bytes(), yaml.CSafeLoader)
            model_options[f"text_{stage}_model_dir"] = str(directory)
            model_options[f"text_{stage}_model_name"] = model_config["Global"]["model_name"]
        self._device = self._select_device(device)
        self._ocr = PaddleOCR(
            engine="onnxruntime",
            device=self._device.replace("cuda", "gpu"),
            text_det_box_thresh=self.box_threshold,
            # These steps rotate or warp the image, so the boxes would not align with the image that the VLM receives.
            use_doc_orientation_classify=False,
            use_doc_unwarping=False,
            use_textline_orientation=False,
            **model_options,
        )
        # Keyed by a line's text and score.
        self._line_vectors: dict[tuple[str, float], np.ndarray] = {}
        if self.wants_vectors:
            register_ocr_recognition_hook(self._ocr, self._record_line_vectors)

    def _select_device(self, requested_device: str) -> str:
        if not requested_device.startswith("cuda"):
            return "cpu"
        if _can_run_on_gpu(self._sources["detection"].fetch_directory(), requested_device):
            return requested_device
        logger.warning(
            f"OCR runs on the CPU, because ONNX Runtime cannot use {requested_device}. To use the GPU, uninstall "
            "onnxruntime and install the onnxruntime-gpu build that matches PyTorch's CUDA version."
        )
        return "cpu"

    def runs_on(self, device: str) -> str:
        return self._device

    def _record_line_vectors(self, texts: Sequence[str], scores: Sequence[float], probabilities: np.ndarray) -> None:
        """Record each line's peak probability of every character, max-pooled from about 18,000 to `VECTOR_SIZE`."""
        for text, score, line_probabilities in zip(texts, scores, probabilities, strict=True):
            peaks = line_probabilities.max(axis=0)
            padded_peaks = np.pad(peaks, (0, -len(peaks) % VECTOR_SIZE))
            self._line_vectors[text, float(score)] = padded_peaks.reshape(-1, VECTOR_SIZE).max(axis=0)

    def detect(self, inputs: Sequence[Picture]) -> list[Detections]:
        images = [detector_input.image for detector_input in inputs]
        bgr_arrays = [np.ascontiguousarray(np.asarray(image)[:, :, ::-1]) for image in images]
        results = []
        for image, output in zip(images, self._ocr.predict(bgr_arrays), strict=True):
            texts = output["rec_texts"]
            scores = output["rec_scores"]
            vectors = None
            if self.wants_vectors:
                line_vectors = [self._line_vectors[key] for key in zip(texts, scores, strict=True)]
                vectors = np.reshape(line_vectors, (-1, VECTOR_SIZE))
            detections = Detections.from_pixels(texts, scores, output["rec_boxes"], image.size, vectors)
            results.append(detections.select_rows([index for index, text in enumerate(texts) if text.strip()]))
        self._line_vectors.clear()
        return results


def _can_run_on_gpu(model_directory: Path, device: str) -> bool:
    """Return whether a real session starts on `device`.

    ONNX Runtime lists the CUDA provider even if its libraries fail to load, and then falls back to the CPU.
    """
    import onnxruntime

    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        return False
    # Load the CUDA and cuDNN libraries from PyTorch's wheels.
    onnxruntime.preload_dlls()
    providers = [(CUDA_PROVIDER, {"device_id": int(device.partition(":")[2] or 0)}), "CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(model_directory / "inference.onnx", providers=providers)
    return CUDA_PROVIDER in session.get_providers()
