"""Gemma 3. Most of its layers use sliding-window attention, and the tokens of an image all attend to each other."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

from detinfuse.data.images import ImageInfo
from detinfuse.models.families.base import ModelFamily


class Gemma3(ModelFamily):
    placeholder = "<start_of_image>"
    image_markup = "\n\n<start_of_image>{image}<end_of_image>\n\n"
    has_bidirectional_image_attention = True
    vision_encoder_path = "model.vision_tower"
    projector_path = "model.multi_modal_projector"

    def supports_shared_prefix(self) -> bool:
        text_config = self.hf_config.text_config
        has_unsupported_attention = text_config.attn_logit_softcapping or text_config.use_bidirectional_attention
        if has_unsupported_attention or self.image_processor.do_pan_and_scan:
            return False
        return super().supports_shared_prefix()

    def count_image_tokens(self, image: ImageInfo) -> int:
        return self.hf_config.mm_tokens_per_image

    def preprocess_image(self, image: Image.Image) -> Tensor:
        return self.image_processor(images=[image], return_tensors="pt")["pixel_values"][0]

    def encode_images(self, vision_encoder: Any, pixels: list[Tensor]) -> list[Tensor]:
        return list(vision_encoder(pixel_values=torch.stack(pixels)).last_hidden_state)

    def project_features(self, projector: Any, features: Tensor) -> Tensor:
        return projector(features[None])[0]
