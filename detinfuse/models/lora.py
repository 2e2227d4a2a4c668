"""LoRA layers: finding, fusing, disabling and merging those that PEFT has injected into a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

ADAPTER_NAME = "default"


class DoraMagnitude(nn.Module):
    """Replaces PEFT's `DoraLinearLayer`, which builds the whole updated weight in every forward pass.

    Attributes:
        weight: The trained norm of each row of the updated weight.
        squared_base_norms: The squared norm of each row of the base weight.
        frozen_scales: For inference, the result of `compute_dora_scales`. It is None in training.
    """

    squared_base_norms: Tensor
    frozen_scales: Tensor | None

    def __init__(self, weight: nn.Parameter, base_weight: Tensor) -> None:
        super().__init__()
        self.weight = weight
        self.register_buffer("squared_base_norms", base_weight.float().square().sum(1), persistent=False)
        self.register_buffer("frozen_scales", None, persistent=False)


def compute_dora_scales(
    magnitudes: list[DoraMagnitude], base_linear: Callable[[Tensor], Tensor], down_weight: Tensor, up_weight: Tensor
) -> Tensor:
    """Return DoRA's factor for each output feature: its magnitude, divided by the norm of its row of W + BA.

    The squared norm is |W|² + 2 <W, BA> + |BA|², which needs W only as `base_linear`, so W may be packed. As in PEFT,
    the norm has no gradient.

    Args:
        magnitudes: Those of the layers whose outputs `base_linear` concatenates.
        base_linear: Multiplies by W, without a bias.
        down_weight, up_weight: A and the scaled B, as `LoraUpdate.get_factors` returns them.
    """
    down_weight = down_weight.detach()
    up_weight = up_weight.detach()
    products = 2 * base_linear(down_weight).t().float() + up_weight @ (down_weight @ down_weight.t())
    squared_base_norms = torch.cat([magnitude.squared_base_norms for magnitude in magnitudes])
    norms = (squared_base_norms + (up_weight * products).sum(1)).sqrt()
    return torch.cat([magnitude.weight for magnitude in magnitudes]) / norms


class LoraUpdate(nn.Module):
    """The low-rank update of a LoRA layer, without its base layer.

    It shares the modules of `layer` under PEFT's attribute names, so the parameter names in checkpoints are unchanged.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.lora_dropout = layer.lora_dropout
        self.lora_A = layer.lora_A
        self.lora_B = layer.lora_B
        self.lora_magnitude_vector = layer.lora_magnitude_vector
        self.scaling = layer.scaling
        self.disable_adapters: bool = layer.disable_adapters

    def enable_adapters(self, enabled: bool) -> None:
        """Switch the update on or off. Unlike PEFT's method of this name, it does not change `requires_grad`."""
        self.disable_adapters = not enabled

    @property
    def has_dropout(self) -> bool:
        return isinstance(self.lora_dropout[ADAPTER_NAME], nn.Dropout)

    @property
    def uses_dora(self) -> bool:
        return ADAPTER_NAME in self.lora_magnitude_vector

    @property
    def magnitude(self) -> DoraMagnitude:
        """DoRA's parameters, if `uses_dora` is true."""
        return self.lora_magnitude_vector[ADAPTER_NAME]

    def get_factors(self) -> tuple[Tensor, Tensor]:
        """Return A, of shape (rank, input features), and the scaled B, of shape (output features, rank)."""
        return self.lora_A[ADAPTER_NAME].weight, self.lora_B[ADAPTER_NAME].weight * self.scaling[ADAPTER_NAME]


class FusedLoraLinear(LoraUpdate):
    """Replaces PEFT's `lora.Linear`. It adds the update with one `addmm_`, which saves two passes over the output."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.base_layer = layer.base_layer

    @property
    def weight(self) -> Any:
        """The base layer's weight, as in PEFT, for models that read its dtype."""
        return self.base_layer.weight

    @property
    def bias(self) -> Tensor | None:
        return self.base_layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        flat_inputs = inputs.flatten(0, -2)
        outputs = self.base_layer(flat_inputs)
        if not self.disable_adapters:
            self.add_update(outputs, self.lora_dropout[ADAPTER_NAME](flat_inputs))
        return outputs.unflatten(0, inputs.shape[:-1])

    def add_update(self, outputs: Tensor, inputs: Tensor) -> Tensor:
        """Add the update for `inputs` to `outputs` in place, and return `outputs`. Both have one row per token."""
        up_weight = self.lora_B[ADAPTER_NAME].weight.to(outputs.dtype)
        return outputs.addmm_(self.lora_A[ADAPTER_NAME](inputs), up_weight.t(), alpha=self.scaling[ADAPTER_NAME])


class FusedDoraLinear(FusedLoraLinear):
    """Replaces PEFT's `lora.Linear` with `use_dora`. It takes over the base layer's bias, which DoRA does not scale."""

    def __init__(self, layer: Any, training: bool) -> None:
        super().__init__(layer)
        self.unscaled_bias = self.base_layer.bias
        self.base_layer.bias = None
        base_weight = self.base_layer.weight.detach().float()
        self.lora_magnitude_vector[ADAPTER_NAME] = DoraMagnitude(self.magnitude.weight, base_weight)
        if not training:
            scales = compute_dora_scales([self.magnitude], lambda inputs: inputs @ base_weight.t(), *self.get_factors())
            self.magnitude.frozen_scales = scales.detach()

    @property
    def bias(self) -> Tensor | None:
        return self.unscaled_bias

    def forward(self, inputs: Tensor) -> Tensor:
        flat_inputs = inputs.flatten(0, -2)
        outputs = self.base_layer(flat_inputs) if self.disable_adapters else self._compute_dora_outputs(flat_inputs)
        if self.bias is not None:
            outputs = outputs + self.bias
        return outputs.unflatten(0, inputs.shape[:-1])

    def _compute_dora_outputs(self, inputs: Tensor) -> Tensor:
        scales = self.magnitude.frozen_scales
        if scales is None:
            scales = compute_dora_scales([self.magnitude], self.base_layer, *self.get_factors())
        dropout = self.lora_dropout[ADAPTER_NAME]
        kept_inputs = dropout(inputs)
        outputs = self.add_update(self.base_layer(kept_inputs), kept_inputs)
        outputs = (outputs * scales).to(outputs.dtype)
        if self.has_dropout and dropout.training:
            # As in PEFT, dropout applies only to the difference from the base layer's output.
            outputs = outputs + self.base_layer(inputs - kept_inputs)
        return outputs


def find_lora_layers(model: nn.Module) -> dict[str, Any]:
    """Return PEFT's LoRA layers and their fused replacements, by module path. All have `enable_adapters`."""
    from peft.tuners.lora import LoraLayer

    return {path: module for path, module in model.named_modules() if isinstance(module, LoraLayer | LoraUpdate)}


def reset_dora_magnitudes(model: nn.Module) -> None:
    """Set the magnitudes of new DoRA layers to the base weights' norms in fp32. PEFT rounds them to their dtype."""
    for layer in find_lora_layers(model).values():
        for magnitude in layer.lora_magnitude_vector.values():
            magnitude.weight.data = layer.base_layer.weight.detach().float().norm(dim=1)


def fuse_lora_layers(model: nn.Module, training: bool) -> None:
    """Replace PEFT's linear LoRA and DoRA layers with their fused forms. Other LoRA variants remain PEFT's."""
    from peft.tuners import lora

    for path, layer in find_lora_layers(model).items():
        if type(layer) is not lora.Linear or layer.lora_bias[ADAPTER_NAME]:
            continue
        if layer.use_dora[ADAPTER_NAME]:
            model.set_submodule(path, FusedDoraLinear(layer, training))
        elif not layer.lora_variant:
            model.set_submodule(path, FusedLoraLinear(layer))


def merge_lora_layers(model: nn.Module) -> None:
    """Add the update of each of PEFT's LoRA layers to its base weight, and replace the layer with its base layer."""
    for path, layer in find_lora_layers(model).items():
        layer.merge()
        model.set_submodule(path, layer.base_layer)


@contextmanager
def disable_lora_layers(model: nn.Module) -> Iterator[None]:
    """Compute the base model's outputs within the block."""
    enabled_layers = [layer for layer in find_lora_layers(model).values() if not layer.disable_adapters]
    # PEFT's `enable_adapters` also sets `requires_grad`.
    gradient_flags = [
        (parameter, parameter.requires_grad)
        for layer in enabled_layers
        if not isinstance(layer, LoraUpdate)
        for parameter in layer.parameters()
    ]
    for layer in enabled_layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in enabled_layers:
            layer.enable_adapters(True)
        for parameter, requires_grad in gradient_flags:
            parameter.requires_grad_(requires_grad)
