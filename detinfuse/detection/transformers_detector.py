"""Closed-set detectors from transformers, such as DETR, D-FINE, RT-DETR or a fine-tuned checkpoint."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from detinfuse.config.fields import STRICT
from detinfuse.data.class_names import map_voc_to_coco_names
from detinfuse.data.detections import Detections
from detinfuse.detection.detector import ENCODER_PRECISION_KEY, QUANTIZATION_KEY
from detinfuse.detection.hub_detector import HubDetector, PreprocessedImage, iter_pixel_batches
from detinfuse.utils import InputError
from detinfuse.utils.device import choose_precision, has_int8_kernels, select_device

# DETR's label for the unused ids among COCO's 91 category ids.
UNUSED_LABEL = "N/A"
# COCO's original 91 categories include these, which were never annotated. DETR's config still names them.
UNANNOTATED_COCO_LABELS = frozenset(
    ("street sign", "hat", "shoe", "eye glasses", "plate", "mirror", "window", "desk", "door", "blender")
)


@dataclass(config=STRICT)
class TransformersDetector(HubDetector):
    """A closed-set detector that runs an `AutoModelForObjectDetection`.

    Args:
        size: The `size` argument of the model's image processor. null means the model's default.
        precision: auto runs the backbone and the encoder in bf16, if there is no GPU and the CPU supports bf16.
        quantization: int8 runs DETR's ResNet backbone in 8 bits and the rest in fp32, on an x86 CPU without a GPU.
    """

    model: str = "facebook/detr-resnet-50"
    size: dict[str, PositiveInt] | None = None
    precision: Literal["auto", "fp32"] = "fp32"
    quantization: Literal["int8"] | None = None

    has_vectors = True

    @cached_property
    def _uses_int8(self) -> bool:
        return bool(self.quantization) and has_int8_kernels(select_device())

    @cached_property
    def _uses_bf16(self) -> bool:
        if self._uses_int8:
            return False
        if self.wants_vectors:
            # A projector that was trained on the vectors needs the same vectors on every machine.
            return False
        return choose_precision(self.precision, "cpu", "detector") == "bf16" and select_device() == "cpu"

    def identity(self) -> dict[str, Any]:
        identity = super().identity() | {"size": self.size}
        if self._uses_bf16:
            identity[ENCODER_PRECISION_KEY] = "bf16"
        if self._uses_int8:
            identity[QUANTIZATION_KEY] = self.quantization
        return identity

    def list_labels(self) -> list[str]:
        labels = list(self._read_model_config().get("id2label", {}).values())
        has_coco_91_ids = len(labels) == 91 and UNANNOTATED_COCO_LABELS.issubset(labels)
        unused_labels = UNANNOTATED_COCO_LABELS if has_coco_91_ids else ()
        return [label for label in labels if label != UNUSED_LABEL and label not in unused_labels]

    def respelled_labels(self) -> dict[str, str]:
        return map_voc_to_coco_names(self.list_labels())

    def vector_size(self) -> int:
        model_config = self._read_model_config()
        return model_config.get("d_model") or model_config["hidden_size"]

    def load(self, device: str) -> None:
        import torch
        from transformers import AutoImageProcessor, AutoModelForObjectDetection

        from detinfuse.backends.cpu_attention import use_per_head_attention
        from detinfuse.backends.cpu_kernels import fold_frozen_batch_norms, use_fast_linears
        from detinfuse.backends.pretrained import load_pretrained

        directory = self._source.fetch_directory()
        options = {"size": self.size} if self.size else {}
        self._processor = AutoImageProcessor.from_pretrained(directory, trust_remote_code=False, **options)
        self._model = load_pretrained(AutoModelForObjectDetection, directory, torch.float32)
        fold_frozen_batch_norms(self._model)
        self._model.to(device, memory_format=torch.channels_last)
        if self._uses_int8:
            self._quantize_backbone()
        if self._uses_bf16:
            # The decoder and the heads stay in fp32: bf16 rounding could move a box by 1/256 of the image size.
            for name, module in self._model.base_model.named_children():
                module.to(torch.bfloat16 if name in ("backbone", "encoder") else torch.float32)
            use_per_head_attention(self._model)
        if device == "cpu":
            # The weights are not packed, because some backbones read `Linear.weight` directly.
            use_fast_linears(self._model, pack=False)

    def _quantize_backbone(self) -> None:
        import torch

        from detinfuse.backends.int8 import create_calibration_image
        from detinfuse.backends.int8_resnet import Int8ResNet, can_quantize_resnet

        # Other detectors also read the feature maps of earlier stages.
        if self._model.config.model_type != "detr" or not can_quantize_resnet(self._model.model.backbone.model):
            raise InputError(
                f"quantization is {self.quantization}, but {self.model} is not a DETR with a timm ResNet-50, -101 or "
                "-152 backbone. Set quantization to null"
            )
        pixel_values = self.create_preprocessor()(create_calibration_image())["pixel_values"]
        backbone = self._model.model.backbone
        backbone.model = Int8ResNet(backbone.model, pixel_values.to(memory_format=torch.channels_last))

    def get_image_processor(self) -> Any:
        return self._processor

    def detect_preprocessed(self, images: Sequence[PreprocessedImage]) -> list[Detections]:
        import torch

        detections_by_index: dict[int, Detections] = {}
        with torch.inference_mode():
            for indices, pixel_values in iter_pixel_batches(images, self._model.device):
                with torch.autocast("cpu", enabled=self._uses_bf16):
                    outputs = self._model(pixel_values=pixel_values.to(memory_format=torch.channels_last))
                detections_by_index.update(zip(indices, self._postprocess_outputs(outputs), strict=True))
        return [detections_by_index[index] for index, image in enumerate(images) for _ in image.phrase_lists]

    def _postprocess_outputs(self, outputs: Any) -> list[Detections]:
        import torch
        from transformers.image_transforms import center_to_corners_format

        # On a GPU, post-processing would synchronize several times per image.
        outputs.logits = outputs.logits.cpu()
        outputs.pred_boxes = outputs.pred_boxes.cpu()
        hidden_states = outputs.last_hidden_state.cpu() if self.wants_vectors else None
        batch_detections = []
        results = self._processor.post_process_object_detection(outputs, threshold=self.score_floor)
        for batch_index, result in enumerate(results):
            labels = [self._model.config.id2label[class_id] for class_id in result["labels"].tolist()]
            vectors = None
            if hidden_states is not None:
                # Post-processing does not return each box's query index, so it is recovered from the coordinates.
                query_boxes = center_to_corners_format(outputs.pred_boxes[batch_index])
                query_indices = torch.cdist(result["boxes"], query_boxes, p=1).argmin(dim=1)
                vectors = hidden_states[batch_index, -len(query_boxes) :][query_indices].numpy()
            boxes = result["boxes"].clamp(0, 1).numpy()
            detections = Detections(labels, result["scores"].numpy(), boxes, vectors)
            rows = [row for row, label in enumerate(labels) if label != UNUSED_LABEL]
            batch_detections.append(detections.select_rows(rows))
        return batch_detections
