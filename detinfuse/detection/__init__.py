"""The built-in detectors, their base class `Detector`, and their result type `Detections`.

Configs refer to these classes as `detinfuse.detection.<Class>`. Importing this package does not import torch: each
detector imports its model library in `load`.
"""

from detinfuse.data.detections import Detections
from detinfuse.detection.coco_results import CocoResults
from detinfuse.detection.detector import Detector, Picture
from detinfuse.detection.dvdet.detector import Dvdet
from detinfuse.detection.grounding_dino import GroundingDino
from detinfuse.detection.owl_vit import OwlVit
from detinfuse.detection.paddle_ocr import PaddleOcr
from detinfuse.detection.transformers_detector import TransformersDetector
from detinfuse.detection.yolo import Yolo

__all__ = [
    "CocoResults",
    "Detections",
    "Detector",
    "Dvdet",
    "GroundingDino",
    "OwlVit",
    "PaddleOcr",
    "Picture",
    "TransformersDetector",
    "Yolo",
]
