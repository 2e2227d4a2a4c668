"""Per-head attention for bf16 encoders on a CPU."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from detinfuse.backends.pretrained import suppress_transformers_output
from detinfuse.utils.workarounds import get_attention_implementation

PER_HEAD_ATTENTION = "detinfuse_per_head"


def _compute_per_head_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Compute unmasked bf16 attention one head at a time, and fall back to SDPA for any other input."""
    is_unmasked = attention_mask is None and not getattr(module, "is_causal", True)
    has_grouped_heads = query.shape[1] != key.shape[1]
    is_bf16 = query.dtype == key.dtype == value.dtype == torch.bfloat16
    if has_grouped_heads or not (is_unmasked and is_bf16):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    query = query * scale
    heads = zip(query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), strict=True)
    outputs = torch.stack([(queries @ keys.mT).softmax(-1) @ values for queries, keys, values in heads], 1)
    return outputs.unflatten(1, query.shape[:2]).transpose(0, 1), None


AttentionInterface.register(PER_HEAD_ATTENTION, _compute_per_head_attention)
AttentionMaskInterface.register(PER_HEAD_ATTENTION, sdpa_mask)


# transformers warns about each submodel without attention, such as DETR's convolutional backbone.
@suppress_transformers_output()
def use_per_head_attention(encoder: Any) -> None:
    """Switch a transformers model from SDPA to per-head attention.

    One head's scores fit in the CPU cache, which makes two bf16 matrix multiplications twice as fast as SDPA.
    """
    if get_attention_implementation(encoder.config) == "sdpa":
        encoder.set_attn_implementation(PER_HEAD_ATTENTION)
