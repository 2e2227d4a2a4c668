"""Faster CPU implementations of frozen layers. Each computes the same function, to within rounding error."""

import itertools
import platform
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh

from detinfuse.utils.device import release_freed_memory
from detinfuse.utils.workarounds import pack_onednn_weight, run_onednn_linear, supports_onednn_bf16

# The largest error of storing a weight in fp16, as a fraction of the largest weight. Weights that were published in
# 16 bits are exact in fp16, except for the smallest.
MAX_FP16_ERROR = 2**-20
# Elements that are checked at a time, so that they stay in the CPU cache.
FP16_CHECK_CHUNK_SIZE = 1 << 19
MAX_PACKING_THREADS = 4
FROZEN_BATCH_NORM_EPSILON = 1e-5

# Maps shape (..., input features) to (..., output features).
LinearFunction = Callable[[Tensor], Tensor]
T = TypeVar("T")


def _has_onednn(dtype: torch.dtype) -> bool:
    is_x86 = platform.machine() in ("x86_64", "AMD64") and torch.backends.mkldnn.is_available()
    return is_x86 and (dtype == torch.float32 or supports_onednn_bf16())


def _can_store_in_fp16(weight: Tensor) -> bool:
    if weight.dtype != torch.float32 or torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return False
    chunks = weight.flatten().split(FP16_CHECK_CHUNK_SIZE)
    return all(chunk.half().float().sub_(chunk).abs_().max() <= MAX_FP16_ERROR * chunk.abs().max() for chunk in chunks)


def _build_fp16_linear(weight: Tensor, bias: Tensor | None = None) -> LinearFunction:
    """Store `weight` in fp16 and compute in fp32, with FBGEMM. Decoding is bound by the time to read the weights."""
    packed_weight = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    linear = torch.ops.quantized.linear_dynamic_fp16
    return lambda inputs: linear(inputs, packed_weight)


def build_packed_linear(weight: Tensor, bias: Tensor | None = None, with_gelu: bool = False) -> LinearFunction:
    """Return a linear function without a gradient, whose weight is packed in the fastest available kernel's layout.

    PyTorch's default kernel, MKL, is up to a sixth slower on AMD processors, and several times slower for a few rows.

    Args:
        with_gelu: Apply GELU's tanh approximation to the output.
    """
    if _can_store_in_fp16(weight):
        linear = _build_fp16_linear(weight, bias)
    elif _has_onednn(weight.dtype):
        return partial(run_onednn_linear, weight=pack_onednn_weight(weight), bias=bias, with_gelu=with_gelu)
    else:
        linear = partial(nn.functional.linear, weight=weight, bias=bias)
    if with_gelu:
        return lambda inputs: nn.functional.gelu(linear(inputs), approximate="tanh")
    return linear


class FrozenLinearFunction(torch.autograd.Function):
    """Applies `linear`, and `transposed_linear` to the gradient. It saves no tensor for the backward pass."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, linear: LinearFunction, transposed_linear: LinearFunction) -> Tensor:
        context.transposed_linear = transposed_linear
        return linear(inputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.transposed_linear(gradients[0]), None, None


def build_differentiable_linear(weight: Tensor, bias: Tensor | None = None, may_pack: bool = False) -> LinearFunction:
    """Return a linear function that has a gradient for its input, and none for `weight` and `bias`.

    Args:
        may_pack: The caller releases `weight`, so two fp16 copies, one of them transposed, take no additional memory.
    """
    if may_pack and _can_store_in_fp16(weight):
        linear = _build_fp16_linear(weight, bias)
        transposed_linear = _build_fp16_linear(weight.t().contiguous())
    elif _has_onednn(weight.dtype):
        linear = partial(run_onednn_linear, weight=weight, bias=bias)
        transposed_linear = partial(run_onednn_linear, weight=weight.t())
    else:
        return partial(nn.functional.linear, weight=weight, bias=bias)
    return lambda inputs: FrozenLinearFunction.apply(inputs, linear, transposed_linear)


class FrozenLinear(nn.Linear):
    """A linear layer that shares the parameters of `layer`, and has a gradient for its input only."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight = layer.weight
        self.bias = layer.bias
        self._linear = build_differentiable_linear(layer.weight, layer.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._linear(inputs)


class WeightInfo(NamedTuple):
    """The metadata of a weight whose values exist only in packed form."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class PackedLinear(nn.Module):
    """An inference-only replacement for `layer` that holds a packed copy of its weight, and not the original.

    Attributes:
        weight: For transformers models that read `weight.dtype` in their forward pass.
    """

    def __init__(self, layer: nn.Linear, with_gelu: bool = False) -> None:
        super().__init__()
        self.weight = WeightInfo(layer.weight.shape, layer.weight.dtype, layer.weight.device)
        self.bias = layer.bias
        self._linear = build_packed_linear(layer.weight.detach(), layer.bias, with_gelu)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._linear(inputs)


def use_fast_linears(model: nn.Module, pack: bool, excluded_weights: Iterable[Tensor] = ()) -> None:
    """Replace each `nn.Linear` inside `model` with a `PackedLinear` if `pack` is set, or else with a `FrozenLinear`.

    Args:
        excluded_weights: The weights of layers to leave unchanged.
    """

    def replace_layer(locations: list[tuple[nn.Module, str]]) -> None:
        parent, name = locations[0]
        layer = getattr(parent, name)
        with_gelu = pack and name == "fc1" and isinstance(getattr(parent, "activation_fn", None), GELUTanh)
        replacement = PackedLinear(layer, with_gelu) if pack else FrozenLinear(layer)
        for parent, name in locations:
            parent.register_module(name, replacement.train(layer.training))
            if with_gelu:
                # As a separate operation, this activation takes 6% of the time of SmolVLM's vision encoder.
                parent.activation_fn = nn.Identity()

    pack_in_parallel(replace_layer, _locate_linear_layers(model, set(excluded_weights)))


def _locate_linear_layers(model: nn.Module, excluded_weights: set[Tensor]) -> list[list[tuple[nn.Module, str]]]:
    """Return each linear layer's (parent, attribute name) pairs. A shared layer has several.

    The result does not reference the layers, so that each weight is freed as soon as its layer is replaced.
    """
    locations = defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        if type(module) is nn.Linear and module.weight not in excluded_weights:
            parent_path, _, name = path.rpartition(".")
            locations[module].append((model.get_submodule(parent_path), name))
    return list(locations.values())


def pack_in_parallel(pack_item: Callable[[T], None], items: Iterable[T]) -> None:
    """Call `pack_item` on each item in a thread pool, since FBGEMM packs a weight on one core, and release memory."""
    with ThreadPoolExecutor(min(torch.get_num_threads(), MAX_PACKING_THREADS)) as pool:
        list(pool.map(pack_item, items))
    release_freed_memory()


def fold_frozen_batch_norms(model: nn.Module) -> None:
    """Fold each of transformers' frozen batch norms into the preceding convolution, which saves two passes."""
    conv: Any
    norm: Any
    for parent in list(model.modules()):
        for (_, conv), (norm_name, norm) in itertools.pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and type(norm).__name__.endswith("FrozenBatchNorm2d"):
                statistics = norm.running_mean, norm.running_var, FROZEN_BATCH_NORM_EPSILON
                conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(
                    conv.weight, conv.bias, *statistics, norm.weight, norm.bias
                )
                parent.register_module(norm_name, nn.Identity())
