"""The family of any other decoder-only model. It relies only on the model's processor and chat template."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor, nn

from detinfuse.backends.hub import ModelSource
from detinfuse.config.model import ModelConfig
from detinfuse.data.images import ImageInfo
from detinfuse.data.verified_images import load_verified_image
from detinfuse.models.families.base import ModelFamily
from detinfuse.models.prefix_tree import get_common_prefix_length
from detinfuse.utils import InputError

# An image with too many tokens is repeatedly downscaled by this factor.
DOWNSCALE_FACTOR = 0.8
# The range of the longer side of the candidate sizes, in pixels.
MIN_IMAGE_SIZE = 128
MAX_IMAGE_SIZE = 4096


class ResizePlan(NamedTuple):
    """The (width, height) to which an image is resized, and its number of tokens at that size."""

    size: tuple[int, int]
    token_count: int


class PlainFamily(ModelFamily):
    """A model on the plain path.

    Args:
        base_family: The model's dedicated family, if any. It configures the processor as for a shared prefix.
    """

    shares_prefix = False
    projector_path = ""

    def __init__(self, source: ModelSource, model_config: ModelConfig, base_family: ModelFamily | None) -> None:
        super().__init__(source, model_config)
        self.base_family = base_family
        self.default_short_instruction = base_family.default_short_instruction if base_family else None
        # By the original (width, height).
        self._resize_plans: dict[tuple[int, int], ResizePlan] = {}

    @cached_property
    def processor(self) -> Any:
        name = self.model_config.name
        try:
            processor = self.base_family.build_processor(None) if self.base_family else super().build_processor(None)
        except (ImportError, OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            raise InputError(f"{name}: the model's processor cannot be loaded ({cause})") from None
        if not getattr(processor, "image_token", None):
            raise InputError(f"{name}: the model's processor has no image_token")
        return processor

    def build_processor(self, network: Any) -> Any:
        return self.processor

    @cached_property
    def chat_template(self) -> str | None:
        if self.base_family and isinstance(self.processor.chat_template, str):
            return self.processor.chat_template
        return super().chat_template

    @cached_property
    def placeholder(self) -> str:  # type: ignore[override]
        return str(self.processor.image_token)

    @cached_property
    def _decoder_paths(self) -> tuple[str, list[str]]:
        """The decoder's module path, and the paths within it of its linear layers."""
        network = self.create_meta_network()
        decoder = network.get_decoder()
        decoder_path = next(path for path, module in network.named_modules() if module is decoder)
        return decoder_path, [path for path, module in decoder.named_modules() if type(module) is nn.Linear]

    @cached_property
    def language_model_path(self) -> str:  # type: ignore[override]
        return self._decoder_paths[0]

    @cached_property
    def lora_target_pattern(self) -> str:  # type: ignore[override]
        """Matches the linear layers inside the numbered decoder layers, except mixture-of-experts routers."""
        patterns = set()
        for path in self._decoder_paths[1]:
            if re.search(r"\.\d+\.", path) and not path.endswith((".gate", "router")):
                # Each layer index becomes `\d+`.
                patterns.add(re.sub(r"\d+(?=\\\.)", r"\\d+", re.escape(path)))
        return f"({'|'.join(sorted(patterns))})"

    def get_vision_cache_key(self) -> dict[str, Any]:
        key = self.base_family.get_vision_cache_key() if self.base_family else self.get_cache_key()
        return key | {"max_image_tokens": self.model_config.max_image_tokens, "shared_prefix": False}

    def _process_prompt_prefix(self, images: list[Image.Image]) -> tuple[dict[str, Any], np.ndarray]:
        """Process the start of a prompt, up to one word after the images.

        Returns:
            The processor's outputs, and the token IDs of the same text with a single `IMAGE_SLOT` for each image.
        """
        text = f"{self.template.format_image_prefix(len(images))}a"
        inputs = self.processor(
            text=[text.replace("{image}", self.placeholder)],
            images=[images],
            return_tensors="pt",
            add_special_tokens=True,
        )
        unexpanded_ids, _ = self.tokenizer.encode_text(self.tokenizer.mark_special_tokens(text))
        return dict(inputs), unexpanded_ids

    def _plan_resize(self, image: ImageInfo) -> ResizePlan:
        """Return the largest size within `max_image_tokens`, or else the largest of those with the fewest tokens."""
        original_size = (image.width, image.height)
        if original_size in self._resize_plans:
            return self._resize_plans[original_size]
        candidates = []
        scale = min(MAX_IMAGE_SIZE / max(original_size), 1)
        while True:
            size = (max(round(scale * image.width), 1), max(round(scale * image.height), 1))
            try:
                inputs, unexpanded_ids = self._process_prompt_prefix([Image.new("RGB", size)])
            except ValueError as error:
                raise InputError(f"{image.path}: the model's processor rejects the image ({error})") from None
            token_count = inputs["input_ids"].shape[1] - len(unexpanded_ids) + 1
            candidates.append(ResizePlan(size, token_count))
            scale *= DOWNSCALE_FACTOR
            if token_count <= self.model_config.max_image_tokens or scale * max(original_size) < MIN_IMAGE_SIZE:
                break
        self._resize_plans[original_size] = min(candidates, key=lambda candidate: candidate.token_count)
        return self._resize_plans[original_size]

    def count_image_tokens(self, image: ImageInfo) -> int:
        return self._plan_resize(image).token_count

    def prepare_image_inputs(self, images: Sequence[ImageInfo]) -> tuple[np.ndarray, int, dict[str, Any]]:
        """Process a prompt up to the end of `images`.

        Returns:
            Its token IDs, the number of `PromptEncoder`'s tokens that they replace, and all outputs of the processor.
        """
        resized_images = [
            load_verified_image(image).resize(self._plan_resize(image).size, Image.Resampling.BICUBIC)
            for image in images
        ]
        inputs, unexpanded_ids = self._process_prompt_prefix(resized_images)
        input_ids = inputs["input_ids"][0].numpy()
        common_suffix_length = get_common_prefix_length(input_ids[::-1], unexpanded_ids[::-1])
        encoder_length = len(unexpanded_ids) + sum(self.count_image_tokens(image) - 1 for image in images)
        return input_ids[: len(input_ids) - common_suffix_length], encoder_length - common_suffix_length, inputs

    @cached_property
    def text_inputs(self) -> dict[str, Any]:
        """The processor's outputs for a one-word prompt without an image."""
        return dict(self.processor(text=["a"], return_tensors="pt"))

    def preprocess_image(self, image: Image.Image) -> Tensor:
        raise NotImplementedError("On the plain path, use prepare_image_inputs")

    def encode_images(self, vision_encoder: Any, pixels: list[Tensor]) -> list[Tensor]:
        raise NotImplementedError("On the plain path, the model's forward pass runs the vision encoder")
