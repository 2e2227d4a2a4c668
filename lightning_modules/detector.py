"""The LightningModule that tests any object detector on box labels."""

from typing import Any

from detinfuse.config.schema import Config
from detinfuse.data.annotations import AnnotatedImage
from detinfuse.datamodules.detection import DetectionDataModule
from detinfuse.detection.cached_detector import CachedDetector
from detinfuse.detection.factory import build_cached_detector
from detinfuse.lightning_modules.base import BaseModule
from detinfuse.models.pinning import pin_config
from detinfuse.utils import InputError


class DetectorModule(BaseModule):
    """Returns the boxes of `detection.objects`, at any score, for the test images of a `DetectionDataModule`.

    The detector runs in `setup`, and the steps read its cache. So a killed test does not detect any image twice.
    """

    datamodule_class = DetectionDataModule
    detector: CachedDetector

    def __init__(self, config: Config) -> None:
        super().__init__(pin_config(config, with_model=False))

    def configure_model(self) -> None:
        """Create the detector. Its weights load at the first cache miss."""
        if hasattr(self, "detector"):
            return
        detection = self.config.detection
        if not detection.objects:
            raise InputError("DetectorModule tests an object detector, but detection.objects is null")
        self.detector = build_cached_detector(detection.objects, "detection.objects", class_names=detection.class_names)

    def setup_model(self, stage: str, datamodule: DetectionDataModule) -> None:
        self.configure_model()
        datamodule.populate_detection_cache(self.detector)

    def test_step(self, batch: list[AnnotatedImage], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return {"detections": [self.detector.get_unfiltered_detections(annotated.image) for annotated in batch]}

    def predict_step(self, batch: list[AnnotatedImage], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        """Return the image `paths` of the batch, and the `detections` of each."""
        return self.test_step(batch, batch_idx) | {"paths": [annotated.image.path for annotated in batch]}
