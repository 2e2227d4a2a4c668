"""The base class of model families. A new family is a subclass in its own file, listed in `registry.py`."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from detinfuse.backends.hub import ModelSource
from detinfuse.backends.pretrained import load_generation_config, load_hf_config, load_pretrained
from detinfuse.backends.quantization import Quantization
from detinfuse.config.model import ModelConfig
from detinfuse.data.images import ImageInfo
from detinfuse.models.generation_config import get_eos_token_ids
from detinfuse.models.prompts.chat_template import parse_chat_template
from detinfuse.models.prompts.guarded_tokenizer import IMAGE_SLOT, GuardedTokenizer
from detinfuse.models.prompts.templates import PromptTemplate
from detinfuse.utils.errors import InputError

# The model types whose layers mix tokens only by causal or sliding-window attention, as `attention.py` computes it.
SUPPORTED_LANGUAGE_MODELS = ("llama", "mistral", "qwen2", "qwen3", "qwen2_5_vl_text", "qwen3_vl_text", "gemma3_text")


class ModelFamily(ABC):
    """A model's prompt template, preprocessing and module paths. It holds no weights, so loader workers can use it.

    Attributes:
        shares_prefix: Whether the model runs on prefix trees. If not, it takes the plain path.
        placeholder: The text that the chat template writes for an image.
        image_markup: The text that the processor substitutes for `placeholder`, with `{image}` for the image tokens.
        fallback_template: The template for a model that was saved without a chat template.
        has_bidirectional_image_attention: Whether all tokens of an image attend to each other.
        default_short_instruction: The instruction that makes the base model answer briefly. None selects LLaVA's.
        vision_encoder_path, projector_path, language_model_path: Module paths in the transformers model.
            `projector_path` is empty if the projector cannot be run separately.
        lora_target_pattern: A regular expression for the paths, within the language model, of the LoRA targets.
    """

    shares_prefix: ClassVar[bool] = True
    placeholder: str
    image_markup: str = "{image}"
    fallback_template: ClassVar[PromptTemplate | None] = None
    has_bidirectional_image_attention: ClassVar[bool] = False
    default_short_instruction: str | None = None
    vision_encoder_path: ClassVar[str]
    projector_path: ClassVar[str]
    language_model_path: str = "model.language_model"
    lora_target_pattern: str = r"layers\.\d+\..*\.(q|k|v|o|gate|up|down)_proj"

    def __init__(self, source: ModelSource, model_config: ModelConfig) -> None:
        self.source = source
        self.model_config = model_config

    def _fetch_metadata_directory(self) -> Path:
        return self.source.fetch_directory(with_weights=False)

    @cached_property
    def hf_config(self) -> Any:
        return load_hf_config(self._fetch_metadata_directory())

    @cached_property
    def generation_config(self) -> Any:
        return load_generation_config(self._fetch_metadata_directory())

    @property
    def image_token_id(self) -> int:
        """The ID that stands for each image embedding in transformers' `input_ids`."""
        return self.hf_config.image_token_id

    @cached_property
    def stop_token_ids(self) -> list[int]:
        """The last token of the template's `answer_suffix`, then the generation config's `eos_token_id`."""
        answer_suffix = self.tokenizer.mark_special_tokens(self.template.answer_suffix)
        suffix_ids, _ = self.tokenizer.encode_text(answer_suffix, add_special_tokens=False)
        return list(dict.fromkeys([int(suffix_ids[-1]), *get_eos_token_ids(self.generation_config)]))

    @cached_property
    def hf_tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self._fetch_metadata_directory(), trust_remote_code=False)

    @cached_property
    def tokenizer(self) -> GuardedTokenizer:
        return GuardedTokenizer(self.hf_tokenizer)

    @cached_property
    def chat_template(self) -> str | None:
        """The processor's Jinja chat template, or else the tokenizer's."""
        processor_dict, _ = transformers.ProcessorMixin.get_processor_dict(self._fetch_metadata_directory())
        chat_template = processor_dict.get("chat_template") or self.hf_tokenizer.chat_template
        return chat_template.get("default") if isinstance(chat_template, dict) else chat_template

    @cached_property
    def template(self) -> PromptTemplate:
        name = self.model_config.name
        if self.chat_template:
            return parse_chat_template(self.hf_tokenizer, self.chat_template, self.placeholder, self.image_markup, name)
        if not self.fallback_template:
            raise InputError(f"{name} has no chat template. Set model.name to its instruction-tuned variant")
        return self.fallback_template

    @property
    def short_instruction(self) -> str | None:
        """The value of `model.short_instruction`, with "auto" resolved."""
        instruction = self.model_config.short_instruction
        return self.default_short_instruction if instruction == "auto" else instruction

    def supports_shared_prefix(self) -> bool:
        """Return whether this family's code implements this particular model. If not, it takes the plain path."""
        return self.hf_config.get_text_config().model_type in SUPPORTED_LANGUAGE_MODELS

    @cached_property
    def image_processor(self) -> Any:
        directory = self._fetch_metadata_directory()
        return transformers.AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)

    def get_cache_key(self) -> dict[str, Any]:
        """Return a key that identifies the frozen weights."""
        return {"name": self.source.cache_key}

    def get_vision_cache_key(self) -> dict[str, Any]:
        """Return a key of everything that affects the vision encoder's output."""
        return self.get_cache_key()

    @property
    def block_linear_pattern(self) -> str:
        """A regular expression for the full paths of the linear layers in the language model's blocks."""
        return rf"{re.escape(self.language_model_path)}\.{self.lora_target_pattern}"

    def create_meta_network(self) -> Any:
        """Return the transformers model on the meta device, which has its modules but no weights."""
        with torch.device("meta"):
            return transformers.AutoModelForImageTextToText.from_config(copy.deepcopy(self.hf_config))

    def load_network(self, dtype: torch.dtype, quantization: Quantization | None = None) -> Any:
        """Load the transformers model. `quantization` applies to the layers of `block_linear_pattern`."""
        model_class = transformers.AutoModelForImageTextToText
        directory = self.source.fetch_directory()
        return load_pretrained(model_class, directory, dtype, quantization, self.block_linear_pattern)

    def save_network(self, network: Any, directory: Path) -> None:
        """Save the transformers model, with the parameter names of its original checkpoint."""
        network.save_pretrained(directory)

    def build_processor(self, network: Any) -> Any:
        """Return a transformers processor that prepares the same inputs as detinfuse, to be saved with `network`."""
        return transformers.AutoProcessor.from_pretrained(self._fetch_metadata_directory(), trust_remote_code=False)

    @abstractmethod
    def count_image_tokens(self, image: ImageInfo) -> int:
        """Return the length of `get_image_token_ids(image)`."""

    def get_image_token_ids(self, image: ImageInfo) -> np.ndarray:
        """Return the tokens that stand for `image`: an `IMAGE_SLOT` for each embedding, and any separators."""
        return np.full(self.count_image_tokens(image), IMAGE_SLOT)

    def find_image_ranges(self, input_ids: np.ndarray, images: Sequence[ImageInfo]) -> tuple[range, ...]:
        """Return the indices of each image's tokens in `input_ids`, for a family whose images have no separators."""
        token_ranges = []
        stop = 0
        for image in images:
            start = stop + int(np.argmax(input_ids[stop:] == IMAGE_SLOT))
            stop = start + self.count_image_tokens(image)
            token_ranges.append(range(start, stop))
        return tuple(token_ranges)

    @abstractmethod
    def preprocess_image(self, image: Image.Image) -> Tensor:
        """Return the vision encoder's input for one upright RGB image."""

    @abstractmethod
    def encode_images(self, vision_encoder: Any, pixels: list[Tensor]) -> list[Tensor]:
        """Return each image's features, as `project_features` takes them."""

    def project_features(self, projector: Any, features: Tensor) -> Tensor:
        """Map one image's features to embeddings of shape (image slots, hidden size + extra features)."""
        return projector(features)

    def get_extra_inputs(self, extra_features: Tensor, image_mask: Tensor) -> dict[str, Any]:
        """Return additional keyword arguments for the language model.

        Args:
            extra_features: The columns of the projected features beyond the hidden size, for all image slots.
            image_mask: Shape (tokens,): whether each token is an image slot.
        """
        return {}

    def compute_position_ids(self, input_ids: np.ndarray, images: Sequence[ImageInfo] = ()) -> np.ndarray:
        """Return one conversation's position IDs, in shape (axes, tokens)."""
        return np.arange(len(input_ids))[None]
