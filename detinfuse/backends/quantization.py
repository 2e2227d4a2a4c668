"""Frozen linear layers in bitsandbytes' NF4 and int8 formats. Only weights are quantized, and never activations."""

import importlib.util
import logging
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from detinfuse.backends.cpu_kernels import FrozenLinearFunction
from detinfuse.utils.workarounds import import_without_hub_kernels

NF4_BLOCK_SIZE = 64


class Quantization(NamedTuple):
    """How to quantize a model while it loads.

    Attributes:
        method: "nf4" or "int8".
        device: The device that quantizes the weights. The model is loaded onto it.
    """

    method: str
    device: str


def preload_bitsandbytes() -> None:
    """Import bitsandbytes, if it is installed, without its kernel from the hub. PEFT would import it in any case."""
    if importlib.util.find_spec("bitsandbytes"):
        # It warns about the missing kernel.
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        import_without_hub_kernels("bitsandbytes")


def get_bitsandbytes_options(method: str, layer_pattern: str) -> dict[str, Any]:
    """Return the arguments of the `BitsAndBytesConfig` that quantizes the layers whose paths match `layer_pattern`."""
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} if method == "nf4" else {"load_in_8bit": True}
    # Despite its name, this list of regular expressions applies to both formats.
    return options | {"llm_int8_skip_modules": [f"(?!{layer_pattern}$).*"]}


def get_loading_options(quantization: Quantization, layer_pattern: str) -> dict[str, Any]:
    """Return the arguments with which `from_pretrained` quantizes each weight as soon as it is read."""
    options = get_bitsandbytes_options(quantization.method, layer_pattern)
    return {"quantization_config": transformers.BitsAndBytesConfig(**options), "device_map": quantization.device}


class QuantizedLinear(nn.Linear):
    """Takes over the weight of a bitsandbytes layer, and dequantizes it for each forward and backward pass.

    bitsandbytes' own int8 layer selects outlier features over all tokens of a pass, so that one question would change
    the answers to the others. Its NF4 layer repacks its weight on some CPUs, after which it cannot be trained through.
    """

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.dtype = dtype
        values = layer.weight.data
        scales = layer.weight.SCB if values.dtype == torch.int8 else layer.weight.quant_state.absmax
        # These are parameters, because DDP would broadcast buffers in every step.
        self.values = nn.Parameter(values, requires_grad=False)
        self.scales = nn.Parameter(scales, requires_grad=False)
        self.bias = layer.bias

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The dequantized weight, as a new tensor of shape (output features, input features)."""
        from bitsandbytes import functional

        if self.values.dtype == torch.int8:
            return functional.int8_vectorwise_dequant(self.values, self.scales).to(self.dtype)
        shape = (self.out_features, self.in_features)
        state = functional.QuantState(self.scales, shape, blocksize=NF4_BLOCK_SIZE, quant_type="nf4", dtype=self.dtype)
        return functional.dequantize_4bit(self.values, state)

    def forward(self, inputs: Tensor) -> Tensor:
        return FrozenLinearFunction.apply(inputs, self._apply_weight, self._apply_transposed_weight)

    def _apply_weight(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, self.weight, self.bias)

    def _apply_transposed_weight(self, gradients: Tensor) -> Tensor:
        return gradients @ self.weight


def replace_bitsandbytes_layers(model: Any, dtype: torch.dtype) -> None:
    """Replace each bitsandbytes layer of a transformers model with a `QuantizedLinear` that computes in `dtype`."""
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    for path, module in list(model.named_modules()):
        if isinstance(module, Linear4bit | Linear8bitLt):
            model.set_submodule(path, QuantizedLinear(module, dtype))
    # transformers then treats it as an ordinary model, which can be moved to another device.
    model.hf_quantizer.remove_quantization_config(model)


def copy_dequantized_weights(quantized_model: nn.Module, model: nn.Module) -> None:
    """Copy the weight of each `QuantizedLinear` in `quantized_model` to the layer with the same path in `model`."""
    for path, module in quantized_model.named_modules():
        if isinstance(module, QuantizedLinear):
            model.get_parameter(f"{path}.weight").data.copy_(module.weight)
