"""Llama's decoder layer in fewer, larger operations, for a CPU. It computes the same function.

A small model spends half of each decoding step on the overhead between transformers' many small operations.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from detinfuse.backends.cpu_kernels import build_differentiable_linear, build_packed_linear, pack_in_parallel
from detinfuse.models.attention import AttentionBackend
from detinfuse.models.lora import FusedLoraLinear, LoraUpdate, compute_dora_scales

# A decoder layer's submodules, each with the names of projections that have the same input.
PROJECTION_GROUPS = (
    ("self_attn", ("q_proj", "k_proj", "v_proj")),
    ("self_attn", ("o_proj",)),
    ("mlp", ("gate_proj", "up_proj")),
    ("mlp", ("down_proj",)),
)


class ConcatenatedLinear:
    """Computes several linear layers with the same input, and their LoRA updates, as one layer.

    Args:
        weight: The layers' concatenated base weights.
        updates: One for each layer, or none.
        input_function: Computes the layers' input, such as a norm. The backward pass recomputes it, which is cheap and
            saves about 40% of a decoder layer's activation memory.
    """

    def __init__(
        self, weight: Tensor, updates: Sequence[LoraUpdate], training: bool, input_function: Callable[[Tensor], Tensor]
    ) -> None:
        self._input_function = input_function
        self._updates = updates
        self._linear = build_differentiable_linear(weight, may_pack=True) if training else build_packed_linear(weight)
        self._frozen_factors = self._concatenate_factors() if updates and not training else None
        self._magnitudes = [update.magnitude for update in updates if update.uses_dora]
        frozen_scales = [dora.frozen_scales for dora in self._magnitudes if dora.frozen_scales is not None]
        self._frozen_scales = torch.cat(frozen_scales) if frozen_scales else None

    def _concatenate_factors(self) -> tuple[Tensor, Tensor]:
        down_weights, up_weights = zip(*(update.get_factors() for update in self._updates), strict=True)
        return torch.cat(down_weights), torch.block_diag(*up_weights).t()

    def _project_down(self, states: Tensor, down_weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the layers' input and its low-rank projection. The frozen weights' gradient needs neither."""
        inputs = self._input_function(states)
        return inputs, linear(inputs, down_weight)

    def __call__(self, states: Tensor) -> Tensor:
        if not self._updates or self._updates[0].disable_adapters:
            return self._linear(self._input_function(states))
        down_weight, up_weight = self._frozen_factors or self._concatenate_factors()
        if down_weight.requires_grad:
            inputs, low_rank = checkpoint(
                self._project_down, states, down_weight, use_reentrant=False, preserve_rng_state=False
            )
        else:
            inputs, low_rank = self._project_down(states, down_weight)
        outputs = self._linear(inputs)
        outputs.addmm_(low_rank, up_weight.to(outputs.dtype))
        if self._magnitudes:
            scales = self._frozen_scales
            if scales is None:
                scales = compute_dora_scales(self._magnitudes, self._linear, down_weight, up_weight.t())
            outputs = (outputs * scales).to(outputs.dtype)
        return outputs


class FusedLlamaLayer(GradientCheckpointingLayer):
    """Replaces a `LlamaDecoderLayer`. The parameters of its norms and of LoRA keep their names.

    Args:
        layer: Its projections are removed one group at a time, so that each weight is freed once it is packed.
    """

    def __init__(self, layer: Any, training: bool) -> None:
        super().__init__()
        attention = layer.self_attn
        self.layer_index = attention.layer_idx
        self.head_size = attention.head_dim
        self.key_head_count = attention.config.num_key_value_heads
        self.scale = attention.scaling
        # These two only register the LoRA updates.
        self.self_attn = nn.ModuleDict()
        self.mlp = nn.ModuleDict()
        self.input_layernorm = layer.input_layernorm
        self.post_attention_layernorm = layer.post_attention_layernorm
        self._projections = []
        input_functions: list[Callable[[Tensor], Tensor]] = [
            partial(_apply_rms_norm, self.input_layernorm),
            _flatten_heads,
            partial(_apply_rms_norm, self.post_attention_layernorm),
            partial(_apply_gate, layer.mlp.act_fn),
        ]
        for (parent_name, names), input_function in zip(PROJECTION_GROUPS, input_functions, strict=True):
            weight, updates = _pop_projections(getattr(layer, parent_name), names)
            getattr(self, parent_name).update(updates)
            self._projections.append(ConcatenatedLinear(weight, list(updates.values()), training, input_function))
            del weight

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_backend: AttentionBackend,
        **unused_options: Any,
    ) -> Tensor:
        """Map shape (1, tokens, hidden size) to the same shape. The sine comes from `_negate_half_of_sine`."""
        qkv_projection, output_projection, gate_up_projection, down_projection = self._projections
        cos, signed_sin = position_embeddings
        states = hidden_states[0]
        token_count = len(states)

        heads = qkv_projection(states)
        heads = heads.view(1, token_count, -1, self.head_size).transpose(1, 2)
        query_key, value = heads.split([heads.shape[1] - self.key_head_count, self.key_head_count], 1)
        query_key = torch.addcmul(query_key * cos, query_key.roll(self.head_size // 2, -1), signed_sin)
        query, key = query_key.split([query_key.shape[1] - self.key_head_count, self.key_head_count], 1)
        attention_output = attention_backend.compute_attention(self.layer_index, query, key, value, self.scale, None)
        states = states + output_projection(attention_output)
        return (states + down_projection(gate_up_projection(states)))[None]


def _pop_projections(parent: nn.Module, names: Sequence[str]) -> tuple[Tensor, dict[str, LoraUpdate]]:
    """Remove linear layers from `parent`, and return their concatenated base weights and their LoRA updates."""
    weights = []
    updates = {}
    for name in names:
        projection = getattr(parent, name)
        delattr(parent, name)
        weights.append(projection.weight.detach())
        if isinstance(projection, FusedLoraLinear):
            updates[name] = LoraUpdate(projection)
    return torch.cat(weights), updates


def _apply_rms_norm(norm: Any, states: Tensor) -> Tensor:
    return rms_norm(states, states.shape[1:], norm.weight, norm.variance_epsilon)


def _flatten_heads(attention_output: Tensor) -> Tensor:
    """Map shape (1, heads, tokens, head size) to (tokens, hidden size)."""
    return attention_output[0].transpose(0, 1).flatten(1)


def _apply_gate(activation: Callable[[Tensor], Tensor], gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return activation(gate) * up


def _negate_half_of_sine(module: nn.Module, inputs: Any, outputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Apply the sign change of the rotary embedding's `rotate_half` to its sine, once for all layers."""
    cos, sin = outputs
    first_half, second_half = sin.chunk(2, -1)
    return cos, torch.cat([-first_half, second_half], -1)


def _can_concatenate(projections: Sequence[Any], training: bool) -> bool:
    if all(type(projection) is nn.Linear for projection in projections):
        return all(projection.bias is None for projection in projections)
    if not all(isinstance(projection, FusedLoraLinear) for projection in projections):
        return False
    # With dropout, each LoRA update has a different input.
    if training and any(projection.has_dropout for projection in projections):
        return False
    return all(type(projection.base_layer) is nn.Linear and projection.bias is None for projection in projections)


def _can_fuse(layer: nn.Module, training: bool) -> bool:
    return type(layer) is LlamaDecoderLayer and all(
        _can_concatenate([layer.get_submodule(f"{parent_name}.{name}") for name in names], training)
        for parent_name, names in PROJECTION_GROUPS
    )


def fuse_llama_layers(language_model: Any, training: bool) -> None:
    """Replace all decoder layers with `FusedLlamaLayer`, or none if any of them cannot be fused."""
    layers = language_model.layers

    def replace_layer(index: int) -> None:
        layers[index] = FusedLlamaLayer(layers[index], training).train(layers[index].training)

    if all(_can_fuse(layer, training) for layer in layers):
        language_model.rotary_emb.register_forward_hook(_negate_half_of_sine)
        pack_in_parallel(replace_layer, range(len(layers)))
