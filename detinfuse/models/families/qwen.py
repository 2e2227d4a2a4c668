"""Qwen2.5-VL, which replaces the paper's original Qwen-VL, and Qwen3-VL. Their image tokens have 2D positions."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from detinfuse.data.images import ImageInfo
from detinfuse.models.families.base import ModelFamily
from detinfuse.models.prompts.templates import QWEN_TEMPLATE, PromptTemplate
from detinfuse.utils import InputError

MAX_ASPECT_RATIO = 200


class Qwen(ModelFamily):
    placeholder = "<|image_pad|>"
    fallback_template: ClassVar[PromptTemplate | None] = QWEN_TEMPLATE
    vision_encoder_path = "model.visual"
    # The projector is inside the vision encoder, which reorders its output, so it runs there and is never trained.
    projector_path = ""

    def get_vision_cache_key(self) -> dict[str, Any]:
        return self.get_cache_key() | {"max_image_tokens": self.model_config.max_image_tokens}

    @property
    def _token_size(self) -> int:
        """The side, in pixels, of the square that one image token covers."""
        return self.hf_config.vision_config.patch_size * self.hf_config.vision_config.spatial_merge_size

    @property
    def _area_limits(self) -> dict[str, int]:
        """The minimum and maximum number of pixels, under the keys of the image processor's `size`."""
        max_pixels = self.model_config.max_image_tokens * self._token_size**2
        min_pixels = min(self.image_processor.size["shortest_edge"], max_pixels)
        return {"shortest_edge": min_pixels, "longest_edge": max_pixels}

    def _compute_grid_shape(self, image: ImageInfo) -> tuple[int, int]:
        """Return the number of rows and columns of image tokens."""
        if max(image.width, image.height) > MAX_ASPECT_RATIO * min(image.width, image.height):
            raise InputError(
                f"{image.path}: Qwen takes no image over {MAX_ASPECT_RATIO} times as long as it is wide, "
                f"and this one is {image.width}x{image.height} pixels"
            )
        height, width = smart_resize(image.height, image.width, self._token_size, *self._area_limits.values())
        return height // self._token_size, width // self._token_size

    def count_image_tokens(self, image: ImageInfo) -> int:
        row_count, column_count = self._compute_grid_shape(image)
        return row_count * column_count

    def preprocess_image(self, image: Image.Image) -> Tensor:
        """Return the flattened patches in shape (rows, columns, values), so that the tensor also records the grid."""
        inputs = self.image_processor(images=[image], size=self._area_limits, return_tensors="pt")
        return inputs["pixel_values"].unflatten(0, inputs["image_grid_thw"][0, 1:].tolist())

    def build_processor(self, network: Any) -> Any:
        processor = super().build_processor(network)
        processor.image_processor.size = self._area_limits
        return processor

    def encode_images(self, vision_encoder: Any, pixels: list[Tensor]) -> list[Tensor]:
        grid_shapes = torch.tensor([[1, *patches.shape[:2]] for patches in pixels], device=pixels[0].device)
        outputs = vision_encoder(torch.cat([patches.flatten(0, 1) for patches in pixels]), grid_thw=grid_shapes)
        features = torch.cat([outputs.pooler_output, *outputs.get("deepstack_features", [])], 1)
        token_counts = grid_shapes.prod(1) // self.hf_config.vision_config.spatial_merge_size**2
        return list(features.split(token_counts.tolist()))

    def project_features(self, projector: Any, features: Tensor) -> Tensor:
        return features

    def compute_position_ids(self, input_ids: np.ndarray, images: Sequence[ImageInfo] = ()) -> np.ndarray:
        """Return time, row and column positions. Text advances on all three, and an image by its longer side."""
        position_ids = np.tile(np.arange(len(input_ids)), (3, 1))
        for image, token_range in zip(images, self.find_image_ranges(input_ids, images), strict=True):
            row_count, column_count = self._compute_grid_shape(image)
            grid_positions = np.indices((1, row_count, column_count)).reshape(3, -1)
            position_ids[:, token_range] = position_ids[0, token_range.start] + grid_positions
            position_ids[:, token_range.stop :] += max(row_count, column_count) - len(token_range)
        return position_ids


class Qwen3(Qwen):
    """Its vision encoder also outputs DeepStack features, which the first decoder layers add to the image tokens."""

    fallback_template = None

    def get_extra_inputs(self, extra_features: Tensor, image_mask: Tensor) -> dict[str, Any]:
        layer_features = []
        if extra_features.shape[1]:
            layer_features = list(extra_features.split(self.hf_config.text_config.hidden_size, 1))
        return {"visual_pos_masks": image_mask[None], "deepstack_visual_embeds": layer_features}
