"""The vision encoder, the projector and the language model, run on prefix trees."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from detinfuse.backends.feature_cache import FeatureCache, Features
from detinfuse.backends.tensor_buffer import map_nested
from detinfuse.data.images import ImageInfo, load_image
from detinfuse.models.attention import (
    TREE_ATTENTION,
    AttentionBackend,
    FlexTreeAttention,
    SdpaTreeAttention,
    disable_cudnn_attention,
)
from detinfuse.models.families.base import ModelFamily
from detinfuse.models.lora import disable_lora_layers
from detinfuse.models.micro_batches import TokenInputs, concatenate_tokens
from detinfuse.models.packing import PackedSequence
from detinfuse.models.prompts.guarded_tokenizer import IMAGE_SLOT
from detinfuse.models.tree_mask import build_tree_mask, get_sliding_window
from detinfuse.utils.device import release_freed_memory
from detinfuse.utils.distributed import DistributedContext
from detinfuse.utils.timing import measure_stage

T = TypeVar("T")

# The loss keeps the logits of at most this many tokens in memory.
LOSS_CHUNK_SIZE = 1024


class ReleasedModule(nn.Module):
    """The placeholder for a module whose weights were freed."""


class Vlm(nn.Module):
    """Runs the components of a transformers vision-language model separately.

    Args:
        network: The transformers model.
        tunes_projector: Whether the projector has or will get trained weights. If not, its output is cached.
        detection_projectors: By kind of detection, the modules that map detection vectors to embeddings.

    Attributes:
        load_vision_encoder: Returns a new copy of the vision encoder. None if the encoder cannot be released.
    """

    def __init__(
        self, family: ModelFamily, network: Any, tunes_projector: bool, detection_projectors: dict[str, nn.Module]
    ) -> None:
        super().__init__()
        self.family = family
        self.tunes_projector = tunes_projector
        self.network = network
        self.detection_projectors = nn.ModuleDict(detection_projectors)
        self.dtype: torch.dtype = network.get_input_embeddings().weight.dtype
        self.load_vision_encoder: Callable[[], nn.Module] | None = None
        if family.shares_prefix:
            self.language_model.set_attn_implementation(TREE_ATTENTION)

    @property
    def language_model(self) -> Any:
        return self.network.get_submodule(self.family.language_model_path)

    @property
    def vision_encoder(self) -> nn.Module:
        return self.network.get_submodule(self.family.vision_encoder_path)

    @property
    def projector(self) -> nn.Module:
        return self.network.get_submodule(self.family.projector_path) if self.family.projector_path else nn.Identity()

    @property
    def device(self) -> torch.device:
        return self.language_model.get_input_embeddings().weight.device

    def train(self, mode: bool = True) -> Self:
        """Set the training mode. The frozen vision encoder stays in eval mode."""
        super().train(mode)
        self.vision_encoder.eval()
        return self

    def disable_adapter(self) -> AbstractContextManager[None]:
        """Return a context in which LoRA is switched off."""
        return disable_lora_layers(self)

    def enable_autocast(self) -> torch.autocast:
        """Return the autocast context of a bf16 model, whose trained weights are in fp32. It is a no-op in fp32."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def forward(self, sequences: Sequence[PackedSequence], attention_backend: AttentionBackend) -> Tensor:
        """Return the last hidden states at all `logit_indices` of `sequences`, in shape (indices, hidden size)."""
        return self._run_trees(sequences, self._copy_to_device(concatenate_tokens(sequences)), attention_backend)

    def _run_trees(
        self, sequences: Sequence[PackedSequence], tokens: TokenInputs, attention_backend: AttentionBackend
    ) -> Tensor:
        embeddings, extra_inputs = self._embed_sequences(sequences, tokens)
        hidden_states = self.compute_hidden_states(embeddings, tokens.position_ids, attention_backend, **extra_inputs)
        return hidden_states[tokens.logit_indices]

    def _copy_to_device(self, tensors: T) -> T:
        return map_nested(tensors, Tensor, lambda tensor: tensor.to(self.device))

    def create_attention_backend(self, sequences: Sequence[PackedSequence]) -> AttentionBackend:
        """Return the backend that `model.attention` selects, for `sequences` without padding."""
        if self.family.model_config.attention == "sdpa":
            return SdpaTreeAttention(sequences, self.device, self.dtype)
        mask = self._copy_to_device(build_tree_mask(sequences, get_sliding_window(self.family)))
        return FlexTreeAttention(mask, sum(len(sequence.input_ids) for sequence in sequences))

    def compute_hidden_states(
        self, embeddings: Tensor, position_ids: Tensor, attention_backend: AttentionBackend, **extra_inputs: Any
    ) -> Tensor:
        """Run the language model, and return its last hidden states in the shape of `embeddings`.

        Args:
            embeddings: Shape (tokens, hidden size).
            position_ids: Shape (axes, tokens).
        """
        if len(position_ids) > 1:
            # Multi-axis positions have the shape (axes, batch, tokens).
            position_ids = position_ids[:, None]
        outputs = self.language_model(
            inputs_embeds=embeddings[None],
            position_ids=position_ids.to(self.device),
            use_cache=False,
            attention_backend=attention_backend,
            **extra_inputs,
        )
        return outputs.last_hidden_state[0]

    def compute_loss(self, sequences: Sequence[PackedSequence]) -> Tensor:
        """Return the cross-entropy, summed over all labels of `sequences`."""
        tokens = self._copy_to_device(concatenate_tokens(sequences))
        return self.compute_tree_loss(sequences, tokens, self.create_attention_backend(sequences))

    def compute_tree_loss(
        self, sequences: Sequence[PackedSequence], tokens: TokenInputs, attention_backend: AttentionBackend
    ) -> Tensor:
        """Return `compute_loss(sequences)`, given their `tokens` on the model's device, which may be padded."""
        labels = tokens.labels
        with self.enable_autocast():
            hidden_states = self._run_trees(sequences, tokens, attention_backend)
            if len(labels) <= LOSS_CHUNK_SIZE:
                return self._compute_cross_entropy(hidden_states, labels)
            chunks = zip(hidden_states.split(LOSS_CHUNK_SIZE), labels.split(LOSS_CHUNK_SIZE), strict=True)
            losses = [checkpoint(self._compute_cross_entropy, *chunk, use_reentrant=False) for chunk in chunks]
            return torch.stack(losses).sum()

    def _compute_cross_entropy(self, hidden_states: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.network.lm_head(hidden_states).float(), labels, reduction="sum")

    def _embed_sequences(
        self, sequences: Sequence[PackedSequence], tokens: TokenInputs
    ) -> tuple[Tensor, dict[str, Any]]:
        """Return the embeddings, of shape (tokens, hidden size), and the family's extra language model inputs."""
        embeddings = self.language_model.get_input_embeddings()(tokens.input_ids.clamp(min=0))
        image_embeddings = self._embed_images(sequences)
        vector_embeddings = [
            self.detection_projectors[kind](vectors.to(self.device))
            for sequence in sequences
            for kind, vectors in sequence.vectors.items()
        ]
        if vector_embeddings:
            embeddings = embeddings.index_copy(
                0, tokens.vector_indices, torch.cat(vector_embeddings).to(embeddings.dtype)
            )
        if not image_embeddings:
            return embeddings, {}
        hidden_size = embeddings.shape[1]
        image_mask = tokens.input_ids == IMAGE_SLOT
        image_features = torch.cat(image_embeddings).to(embeddings.dtype)
        # Indexing with `image_mask` would wait for the GPU.
        embeddings = embeddings.index_copy(0, tokens.image_indices, image_features[:, :hidden_size])
        return embeddings, self.family.get_extra_inputs(image_features[:, hidden_size:], image_mask)

    def _embed_images(self, sequences: Sequence[PackedSequence]) -> list[Tensor]:
        """Return the projected features of each image of each sequence, and encode those that are not cached."""
        new_features = iter(self.encode_images([pixels for sequence in sequences for pixels in sequence.pixels]))
        image_features = [
            (next(new_features) if features is None else features).to(self.device)
            for sequence in sequences
            for features in sequence.features
        ]
        if self.tunes_projector:
            return [self.family.project_features(self.projector, features) for features in image_features]
        return image_features

    @torch.no_grad()
    def encode_images(self, pixels: Sequence[Tensor]) -> list[Tensor]:
        """Run the frozen components on each image: the vision encoder, and the projector unless it is tuned."""
        if not pixels:
            return []
        if self.load_vision_encoder and isinstance(self.vision_encoder, ReleasedModule):
            self.network.set_submodule(self.family.vision_encoder_path, self.load_vision_encoder())
        device = next(self.vision_encoder.parameters()).device
        # A CPU is fastest on one image at a time.
        batch_size = 1 if device.type == "cpu" else len(pixels)
        all_features = []
        # Without autocast, so that training and testing get the same features.
        with measure_stage("vision tower"), torch.autocast(device.type, enabled=False), disable_cudnn_attention(device):
            for start in range(0, len(pixels), batch_size):
                batch = [
                    image.to(device, non_blocking=True).to(self.dtype) for image in pixels[start : start + batch_size]
                ]
                all_features += self.family.encode_images(self.vision_encoder, batch)
            if self.tunes_projector:
                return all_features
            return [self.family.project_features(self.projector, features) for features in all_features]

    def release_vision_encoder(self) -> None:
        """Free the vision encoder's weights, if `encode_images` can load them again."""
        if self.load_vision_encoder:
            self.network.set_submodule(self.family.vision_encoder_path, ReleasedModule())
            release_freed_memory()

    def cache_image_features(
        self, images: Iterable[ImageInfo], feature_cache: FeatureCache, distributed: DistributedContext
    ) -> None:
        """Store the output of `encode_images` for uncached `images`. This moves the frozen components to the device."""

        def encode_batch(pixels: Sequence[Tensor]) -> list[Features]:
            return [{"features": features} for features in self.encode_images(pixels)]

        self.vision_encoder.to(distributed.device)
        self.projector.to(distributed.device)
        feature_cache.populate_cache(images, encode_batch, distributed, partial(_load_pixels, self.family))


def _load_pixels(family: ModelFamily, image: ImageInfo) -> Tensor:
    return family.preprocess_image(load_image(image.path))
