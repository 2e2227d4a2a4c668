"""InternVL, which splits an image into tiles and appends a thumbnail."""

from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from detinfuse.data.images import ImageInfo
from detinfuse.models.families.base import ModelFamily


class InternVl(ModelFamily):
    placeholder = "<IMG_CONTEXT>"
    image_markup = "<img>{image}</img>"
    vision_encoder_path = "model.vision_tower"
    projector_path = "model.multi_modal_projector"

    def supports_shared_prefix(self) -> bool:
        uses_last_layer = self.hf_config.vision_feature_layer == -1
        drops_class_token = self.hf_config.vision_feature_select_strategy == "default"
        return super().supports_shared_prefix() and uses_last_layer and drops_class_token

    def get_vision_cache_key(self) -> dict[str, Any]:
        return self.get_cache_key() | self._tiling_options

    @cached_property
    def _patches_per_side(self) -> int:
        return self.image_processor.size["height"] // self.hf_config.vision_config.patch_size[0]

    @property
    def _tokens_per_tile(self) -> int:
        return int(self._patches_per_side * self.hf_config.downsample_ratio) ** 2

    @cached_property
    def _tiling_options(self) -> dict[str, Any]:
        """Arguments for the image processor, which calls a tile a patch. The thumbnail takes one tile's tokens."""
        max_tiles = max(self.model_config.max_image_tokens // self._tokens_per_tile - 1, 1)
        return {"crop_to_patches": True, "max_patches": min(max_tiles, self.image_processor.max_patches)}

    def count_image_tokens(self, image: ImageInfo) -> int:
        tile_count = self.image_processor.get_number_of_image_patches(image.height, image.width, self._tiling_options)
        return tile_count * self._tokens_per_tile

    def preprocess_image(self, image: Image.Image) -> Tensor:
        return self.image_processor(images=[image], return_tensors="pt", **self._tiling_options)["pixel_values"]

    def build_processor(self, network: Any) -> Any:
        processor = super().build_processor(network)
        processor.image_processor.max_patches = self._tiling_options["max_patches"]
        return processor

    def encode_images(self, vision_encoder: Any, pixels: list[Tensor]) -> list[Tensor]:
        patches = vision_encoder(pixel_values=torch.cat(pixels)).last_hidden_state[:, 1:]
        # InternVL's pixel shuffle: each square of `factor` by `factor` patches is concatenated into one token.
        factor = round(1 / self.hf_config.downsample_ratio)
        side = self._patches_per_side // factor
        tiles = patches.reshape(len(patches), side, factor, side, -1).transpose(2, 3).flatten(3)
        return [image_tiles.flatten(0, 2) for image_tiles in tiles.split(list(map(len, pixels)))]
