"""SmolVLM, by default with one tile per image. Its processor's default of up to 17 would cost 17 times as much."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from detinfuse.data.images import ImageInfo
from detinfuse.models.families.base import ModelFamily
from detinfuse.models.prompts.guarded_tokenizer import IMAGE_SLOT
from detinfuse.models.prompts.templates import SMOLVLM_TEMPLATE

TILE_SEPARATOR = "<fake_token_around_image>"


class SmolVlm(ModelFamily):
    placeholder = "<image>"
    image_markup = f"{TILE_SEPARATOR}{{image}}{TILE_SEPARATOR}"
    fallback_template = SMOLVLM_TEMPLATE
    # With LLaVA's instruction, it often repeats a word of a yes/no question.
    default_short_instruction = "Give a very brief answer."
    vision_encoder_path = "model.vision_model"
    projector_path = "model.connector"
    language_model_path = "model.text_model"

    def get_vision_cache_key(self) -> dict[str, Any]:
        key = self.get_cache_key()
        if self.model_config.tiles > 1:
            key["tiles"] = self.model_config.tiles
        return key

    @property
    def _tiling_options(self) -> dict[str, Any]:
        longest_edge = self.model_config.tiles * self.hf_config.vision_config.image_size
        return {"do_image_splitting": self.model_config.tiles > 1, "size": {"longest_edge": longest_edge}}

    @property
    def _patches_per_tile(self) -> int:
        return (self.hf_config.vision_config.image_size // self.hf_config.vision_config.patch_size) ** 2

    @cached_property
    def _token_ids_by_grid_shape(self) -> dict[tuple[int, int], np.ndarray]:
        return {}

    def get_image_token_ids(self, image: ImageInfo) -> np.ndarray:
        """Return the tiles row by row, each after a token with its coordinates, and then the thumbnail."""
        grid_shape = (0, 0)
        if self.model_config.tiles > 1:
            _, row_count, column_count = self.image_processor.get_number_of_image_patches(
                image.height, image.width, self._tiling_options
            )
            grid_shape = (row_count, column_count)
        if grid_shape not in self._token_ids_by_grid_shape:
            self._token_ids_by_grid_shape[grid_shape] = self._tokenize_grid(*grid_shape)
        return self._token_ids_by_grid_shape[grid_shape]

    def _tokenize_grid(self, row_count: int, column_count: int) -> np.ndarray:
        text = ""
        for row in range(1, row_count + 1):
            for column in range(1, column_count + 1):
                text += f"{TILE_SEPARATOR}<row_{row}_col_{column}>{{image}}"
            text += "\n"
        if row_count:
            text += "\n"
        text += f"{TILE_SEPARATOR}<global-img>{{image}}"
        token_ids, _ = self.tokenizer.encode_text(self.tokenizer.mark_special_tokens(text), add_special_tokens=False)
        # The first separator is part of `image_markup`.
        token_ids = token_ids[1:]
        tokens_per_tile = self._patches_per_tile // self.hf_config.scale_factor**2
        return token_ids.repeat(np.where(token_ids == IMAGE_SLOT, tokens_per_tile, 1))

    def count_image_tokens(self, image: ImageInfo) -> int:
        return len(self.get_image_token_ids(image))

    def preprocess_image(self, image: Image.Image) -> Tensor:
        return self.image_processor(images=[[image]], return_tensors="pt", **self._tiling_options)["pixel_values"][0]

    def build_processor(self, network: Any) -> Any:
        processor = super().build_processor(network)
        for name, value in self._tiling_options.items():
            setattr(processor.image_processor, name, value)
        return processor

    def encode_images(self, vision_encoder: Any, pixels: list[Tensor]) -> list[Tensor]:
        # With channels first, the hidden states would be transposed in memory, and each addition ten times as slow.
        pixel_values = torch.cat(pixels).contiguous(memory_format=torch.channels_last)
        tiles = vision_encoder(pixel_values=pixel_values).last_hidden_state
        return [image_tiles.flatten(0, 1) for image_tiles in tiles.split(list(map(len, pixels)))]

    def project_features(self, projector: Any, features: Tensor) -> Tensor:
        return projector(features.unflatten(0, (-1, self._patches_per_tile))).flatten(0, 1)
