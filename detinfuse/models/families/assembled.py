"""A new LLaVA model, assembled from a vision encoder, a random projector and a language model. RBI starts from it."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

from detinfuse.backends.hub import ModelSource
from detinfuse.backends.pretrained import load_hf_config, load_pretrained
from detinfuse.backends.quantization import Quantization
from detinfuse.config.model import ModelConfig
from detinfuse.models.families.llava import Llava

# The prefixes of parameter names in transformers' LLaVA, and in the llava-hf checkpoints on the hub.
HUB_PREFIXES = {
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
    "model.multi_modal_projector.": "multi_modal_projector.",
    "model.vision_tower.": "vision_tower.",
}
# The vision encoders whose parameters are under `vision_model` in those checkpoints.
NESTED_VISION_ENCODERS = ("clip_vision_model", "siglip_vision_model")


class AssembledLlava(Llava):
    """Combines the language model at `source` with the vision encoder at `vision_source`."""

    def __init__(self, source: ModelSource, model_config: ModelConfig, vision_source: ModelSource) -> None:
        super().__init__(source, model_config)
        self.vision_source = vision_source

    @cached_property
    def hf_config(self) -> Any:
        vision_config = load_hf_config(self.vision_source.fetch_directory(with_weights=False))
        text_config = load_hf_config(self._fetch_metadata_directory())
        return transformers.LlavaConfig(
            # CLIP's checkpoint also has a text encoder.
            vision_config=getattr(vision_config, "vision_config", vision_config),
            text_config=text_config,
            tie_word_embeddings=text_config.tie_word_embeddings,
        )

    @cached_property
    def image_processor(self) -> Any:
        directory = self.vision_source.fetch_directory(with_weights=False)
        return transformers.AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)

    @property
    def image_token_id(self) -> int:
        """The first ID outside the vocabulary, since the language model has no image token."""
        return self.hf_config.text_config.vocab_size

    def get_cache_key(self) -> dict[str, Any]:
        return super().get_cache_key() | self.get_vision_cache_key()

    def get_vision_cache_key(self) -> dict[str, Any]:
        return {"vision_tower": self.vision_source.cache_key}

    def load_network(self, dtype: torch.dtype, quantization: Quantization | None = None) -> Any:
        with torch.device("meta"):
            network = transformers.LlavaForConditionalGeneration(self.hf_config)
        directory = self.source.fetch_directory()
        block_pattern = rf"model\.{self.lora_target_pattern}"
        causal_model = load_pretrained(transformers.AutoModelForCausalLM, directory, dtype, quantization, block_pattern)
        vision_encoder_class = type(network.model.vision_tower)
        network.model.vision_tower = load_pretrained(vision_encoder_class, self.vision_source.fetch_directory(), dtype)
        network.model.multi_modal_projector = LlavaMultiModalProjector(self.hf_config)
        network.model.language_model = causal_model.base_model
        network.lm_head = causal_model.lm_head
        network.generation_config = causal_model.generation_config
        return network.eval().requires_grad_(False)

    def save_network(self, network: Any, directory: Path) -> None:
        """Save the model with the parameter names of the hub's LLaVA checkpoints, which vLLM expects."""
        prefixes = dict(HUB_PREFIXES)
        if self.hf_config.vision_config.model_type in NESTED_VISION_ENCODERS:
            prefixes["model.vision_tower."] += "vision_model."
        weights = network.state_dict()
        if network.config.tie_word_embeddings:
            del weights["lm_head.weight"]
        hub_weights = {}
        for name, weight in weights.items():
            prefix = next(filter(name.startswith, prefixes))
            hub_weights[prefixes[prefix] + name.removeprefix(prefix)] = weight
        network.config.image_seq_length = self._patch_count
        network.save_pretrained(directory, state_dict=hub_weights, save_original_format=False)
