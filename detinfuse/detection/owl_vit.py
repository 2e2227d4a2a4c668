"""OWL-ViT, an open-set detector whose image features are independent of the text queries."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic.dataclasses import dataclass

from detinfuse.config.fields import STRICT
from detinfuse.data.detections import Detections
from detinfuse.data.inflection import add_article
from detinfuse.detection.hub_detector import PreprocessedImage, iter_pixel_batches
from detinfuse.detection.open_set import OpenSetDetector

if TYPE_CHECKING:
    from torch import Tensor

# OWL-ViT predicts several boxes per object, which would inflate the object counts without non-maximum suppression.
NMS_IOU = 0.5


def format_class_prompt(name: str) -> str:
    """Return the standard CLIP and OWL-ViT text prompt for the class `name`."""
    return f"a photo of {add_article(name)}"


def apply_nms(boxes: "Tensor", scores: "Tensor") -> tuple["Tensor", "Tensor"]:
    """Assign each box to its best class, and apply non-maximum suppression within each class.

    Args:
        boxes: Shape (n, 4), as x1, y1, x2, y2.
        scores: Shape (n, classes).

    Returns:
        The indices of the kept boxes by descending score, and their class ids.
    """
    from torchvision.ops import batched_nms

    best_scores, class_ids = scores.max(-1)
    kept_indices = batched_nms(boxes, best_scores, class_ids, NMS_IOU)
    return kept_indices, class_ids[kept_indices]


@dataclass(config=STRICT)
class OwlVit(OpenSetDetector):
    """An open-set detector that runs an `OwlViTForObjectDetection`."""

    model: str = "google/owlvit-base-patch32"

    default_threshold = 0.1

    def most_boxes(self) -> int:
        vision_config = self._read_model_config()["vision_config"]
        return (vision_config.get("image_size", 768) // vision_config.get("patch_size", 32)) ** 2

    def load(self, device: str) -> None:
        import torch
        from transformers import AutoProcessor, OwlViTForObjectDetection

        from detinfuse.backends.cpu_kernels import use_fast_linears
        from detinfuse.backends.pretrained import load_pretrained

        directory = self._source.fetch_directory()
        self.processor = AutoProcessor.from_pretrained(directory, trust_remote_code=False)
        self.network = load_pretrained(OwlViTForObjectDetection, directory, torch.float32).to(device)
        if device == "cpu":
            use_fast_linears(self.network, pack=True)
        self._phrase_embeddings: dict[str, Tensor] = {}

    def get_image_processor(self) -> Any:
        return self.processor.image_processor

    def encode_images(self, pixel_values: "Tensor") -> tuple["Tensor", "Tensor"]:
        """Run the vision encoder and the box head.

        Returns:
            The feature maps, shape (images, rows, columns, hidden_size), and each patch's box, shape
            (images, rows * columns, 4), as x1, y1, x2, y2 in fractions of the image size.
        """
        from transformers.image_transforms import center_to_corners_format

        feature_maps = self.network.image_embedder(pixel_values.to(self.network.device))[0]
        center_boxes = self.network.box_predictor(feature_maps.flatten(1, 2), feature_maps)
        return feature_maps, center_to_corners_format(center_boxes)

    def _embed_phrase(self, phrase: str) -> "Tensor":
        from detinfuse.backends.pretrained import compute_text_features

        if phrase not in self._phrase_embeddings:
            prompts = [format_class_prompt(phrase)]
            embeddings = compute_text_features(self.network.owlvit, self.processor.tokenizer, prompts)
            self._phrase_embeddings[phrase] = embeddings[0]
        return self._phrase_embeddings[phrase]

    def detect_preprocessed(self, images: Sequence[PreprocessedImage]) -> list[Detections]:
        import torch

        encodings: dict[int, tuple[Tensor, Tensor]] = {}
        with torch.inference_mode():
            for indices, pixel_values in iter_pixel_batches(images, self.network.device):
                feature_maps, boxes = self.encode_images(pixel_values)
                encodings.update(zip(indices, zip(feature_maps.split(1), boxes, strict=True), strict=True))
            return [
                self._classify_boxes(*encodings[index], phrases)
                for index, image in enumerate(images)
                for phrases in image.phrase_lists
            ]

    def _classify_boxes(self, feature_map: "Tensor", boxes: "Tensor", phrases: Sequence[str]) -> Detections:
        import torch

        query_embeddings = torch.stack([self._embed_phrase(phrase) for phrase in phrases])
        scores = self.network.class_predictor(feature_map.flatten(1, 2), query_embeddings[None])[0][0].sigmoid()
        indices, class_ids = apply_nms(boxes, scores)
        labels = [phrases[class_id] for class_id in class_ids.tolist()]
        detections = Detections(labels, scores[indices, class_ids].cpu().numpy(), boxes[indices].cpu().numpy())
        return detections.filter_by_score(self.score_floor)
