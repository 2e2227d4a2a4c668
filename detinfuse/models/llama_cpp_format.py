"""A prompt as llama.cpp takes it: text with a marker for each image, and images that it does not resize again."""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from detinfuse.data.images import ImageInfo
from detinfuse.data.verified_images import load_verified_image
from detinfuse.models.families.base import ModelFamily
from detinfuse.models.families.qwen import Qwen
from detinfuse.models.families.smolvlm import SmolVlm
from detinfuse.models.generation_config import get_logits_settings
from detinfuse.models.prompts.guarded_tokenizer import IMAGE_SLOT
from detinfuse.utils import InputError


class PromptText(NamedTuple):
    """The text of a prompt.

    Attributes:
        token_count: The number of tokens that llama.cpp should count, with the images. None if text was escaped.
    """

    text: str
    token_count: int | None


class LlamaCppFormat(ABC):
    """What llama.cpp's multimodal library does for one family. It writes the token before and after each image.

    Attributes:
        extra_token_count: The number of tokens that llama.cpp adds to each image, and that transformers does not.
    """

    extra_token_count = 0

    def __init__(self, family: ModelFamily) -> None:
        self.family = family
        self._added_tokens = {token_id: text for text, token_id in family.hf_tokenizer.get_added_vocab().items()}

    def get_processor_overrides(self) -> dict[str, Any]:
        """Return the settings of the image processor that the converter must read in place of the model's."""
        return {}

    @abstractmethod
    def render_image(self, image: ImageInfo) -> Image.Image:
        """Return `image` at the size that the vision encoder receives in detinfuse."""

    def build_text(self, input_ids: np.ndarray, images: Sequence[ImageInfo], media_marker: str) -> PromptText:
        """Return the text that llama.cpp tokenizes to `input_ids`, with `media_marker` in place of each image."""
        token_count = len(input_ids) + len(images) * self.extra_token_count
        segments = []
        for image in images:
            image_ids = self.family.get_image_token_ids(image)
            start = int(np.argmax(input_ids == IMAGE_SLOT) - np.argmax(image_ids == IMAGE_SLOT))
            segments.append(input_ids[: start - 1].tolist())
            input_ids = input_ids[start + len(image_ids) + 1 :]
        segments.append(input_ids.tolist())
        texts, escape_counts = zip(*(self._decode_segment(segment, media_marker) for segment in segments), strict=True)
        return PromptText(media_marker.join(texts), None if any(escape_counts) else token_count)

    def _decode_segment(self, token_ids: list[int], media_marker: str) -> tuple[str, int]:
        """Return the text of `token_ids`, and the number of escapes in it.

        llama.cpp parses special tokens anywhere in a prompt, and ends it at a NUL character. Where ordinary tokens
        spell either, a zero-width space is inserted or substituted.
        """
        special_texts = "|".join(map(re.escape, [media_marker, *self._added_tokens.values()]))
        text = ""
        escape_count = 0
        for is_added, group in itertools.groupby(token_ids, self._added_tokens.__contains__):
            part = self.family.hf_tokenizer.backend_tokenizer.decode(list(group), skip_special_tokens=False)
            if not is_added:
                part, count = re.subn(f"(?={special_texts})(.)|\0", "\\1\u200b", part)
                escape_count += count
            text += part
        return text, escape_count


class SmolVlmFormat(LlamaCppFormat):
    def __init__(self, family: ModelFamily) -> None:
        super().__init__(family)
        # llama.cpp writes the "\n\n" that follows the last tile even if there is no tile.
        self.extra_token_count = int(family.model_config.tiles == 1)

    def get_processor_overrides(self) -> dict[str, Any]:
        # With any positive size, llama.cpp encodes a one-tile image twice: as a tile and as the thumbnail.
        return {"size": {"longest_edge": 0}} if self.family.model_config.tiles == 1 else {}

    def render_image(self, image: ImageInfo) -> Image.Image:
        """Return the tiles joined into one image. llama.cpp cuts it again, and scales it down for the thumbnail."""
        pixels = self.family.preprocess_image(load_verified_image(image))
        if len(pixels) == 1:
            return self._denormalize_pixels(pixels[0])
        max_tiles = self.family.model_config.tiles
        tiles = pixels[:-1].unflatten(0, (-1, max_tiles) if image.width >= image.height else (max_tiles, -1))
        # From (rows, columns, channels, tile height, tile width) to (channels, height, width).
        return self._denormalize_pixels(tiles.permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2))

    def _denormalize_pixels(self, pixels: Tensor) -> Image.Image:
        processor = self.family.image_processor
        mean, std = (pixels.new_tensor(values).view(-1, 1, 1) for values in (processor.image_mean, processor.image_std))
        return to_pil_image(((pixels * std + mean) * 255).round().byte())


class QwenFormat(LlamaCppFormat):
    def render_image(self, image: ImageInfo) -> Image.Image:
        original = load_verified_image(image)
        row_count, column_count, _ = self.family.preprocess_image(original).shape
        patch_size = self.family.hf_config.vision_config.patch_size
        return original.resize((column_count * patch_size, row_count * patch_size), Image.Resampling.BICUBIC)


def create_llama_cpp_format(family: ModelFamily) -> LlamaCppFormat:
    """Return the format of `family`, or raise `InputError` if llama.cpp cannot give it the prompts of its training."""
    name = family.model_config.name
    unsupported_settings = sorted(get_logits_settings(family.generation_config).keys() - {"repetition_penalty"})
    if unsupported_settings:
        raise InputError(f"{name}: llama.cpp cannot apply {', '.join(unsupported_settings)} in generation_config.json")
    if isinstance(family, SmolVlm):
        return SmolVlmFormat(family)
    if isinstance(family, Qwen):
        return QwenFormat(family)
    raise InputError(
        f"GGUF is supported for SmolVLM, Qwen2.5-VL and Qwen3-VL with model.shared_prefix true, but {name} is a "
        f"{family.hf_config.model_type} model with model.shared_prefix {str(family.model_config.shared_prefix).lower()}"
    )
