"""LLaVA-1.5, with the original implementation's prompt and square padding. transformers' processor would crop."""

import math
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from detinfuse.data.images import ImageInfo
from detinfuse.models.families.base import ModelFamily
from detinfuse.models.prompts.templates import VICUNA_CHAT_TEMPLATE, VICUNA_TEMPLATE

# In pixels. A longer image is downscaled before it is padded, since a padded panorama would take gigabytes.
MAX_PADDED_SIZE = 8192


class Llava(ModelFamily):
    # The chat template on the hub omits the original's system text.
    template = VICUNA_TEMPLATE
    vision_encoder_path = "model.vision_tower"
    projector_path = "model.multi_modal_projector"

    def supports_shared_prefix(self) -> bool:
        """Exclude other models of LLaVA's class: those with another prompt, and Pixtral with its variable size."""
        has_vicuna_prompt = not self.chat_template or "ASSISTANT" in self.chat_template
        is_pixtral = self.hf_config.vision_config.model_type == "pixtral"
        return super().supports_shared_prefix() and has_vicuna_prompt and not is_pixtral

    @property
    def image_size(self) -> int:
        """The vision encoder's input size in pixels. It comes from the processor, since DINOv2's config differs."""
        processor = self.image_processor
        size = processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size
        return size["height"]

    @property
    def _patch_count(self) -> int:
        return (self.image_size // self.hf_config.vision_config.patch_size) ** 2

    def count_image_tokens(self, image: ImageInfo) -> int:
        return self._patch_count

    def preprocess_image(self, image: Image.Image) -> Tensor:
        mean = np.float32(self.image_processor.image_mean)
        std = np.float32(self.image_processor.image_std)
        if max(image.size) > MAX_PADDED_SIZE:
            image = image.reduce(math.ceil(max(image.size) / MAX_PADDED_SIZE))
        padded_size = max(image.size)
        padding_color = tuple(int(255 * channel) for channel in np.ravel(mean))
        square = Image.new("RGB", (padded_size, padded_size), padding_color)
        square.paste(image, ((padded_size - image.width) // 2, (padded_size - image.height) // 2))
        resized = square.resize((self.image_size, self.image_size), Image.Resampling.BICUBIC)
        normalized = (np.asarray(resized, dtype=np.float32) / 255 - mean) / std
        return torch.from_numpy(normalized).permute(2, 0, 1).contiguous()

    def build_processor(self, network: Any) -> Any:
        """Return a padding processor. If the tokenizer has no image token, add one to it and to `network`."""
        # Not `hf_tokenizer`, which must not be modified.
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            self._fetch_metadata_directory(), trust_remote_code=False
        )
        if "<image>" not in tokenizer.get_vocab():
            tokenizer.add_tokens(["<image>"], special_tokens=True)
            if len(tokenizer) > network.get_input_embeddings().num_embeddings:
                network.resize_token_embeddings(len(tokenizer))
            network.config.image_token_id = tokenizer.convert_tokens_to_ids("<image>")
        image_processor = transformers.LlavaImageProcessorPil(
            do_pad=True,
            size={"shortest_edge": self.image_size},
            crop_size={"height": self.image_size, "width": self.image_size},
            image_mean=self.image_processor.image_mean,
            image_std=self.image_processor.image_std,
        )
        return transformers.LlavaProcessor(
            image_processor,
            tokenizer,
            patch_size=self.hf_config.vision_config.patch_size,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            chat_template=VICUNA_CHAT_TEMPLATE,
        )

    def encode_images(self, vision_encoder: Any, pixels: list[Tensor]) -> list[Tensor]:
        hidden_states = vision_encoder(pixel_values=torch.stack(pixels), output_hidden_states=True).hidden_states
        # The class token and any register tokens precede the patches, and are dropped.
        return list(hidden_states[self.hf_config.vision_feature_layer][:, -self._patch_count :])
