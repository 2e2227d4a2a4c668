"""DETR's ResNet backbone in int8. Activations stay in uint8 from the first block to the last."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from detinfuse.backends.int8 import EPSILON, SIGNED_ZERO_POINT, quantize_weight, round_to_uint8
from detinfuse.utils.workarounds import build_onednn_int8_convolution

MAX_UINT8 = 255
# A scale covers this multiple of the largest calibration value, since other images reach larger ones.
RANGE_MARGIN = 1.1
# The weight of a channel's own range in its scale. The rest is that of the largest range of any channel.
CHANNEL_RANGE_EXPONENT = 0.25


class Activation(NamedTuple):
    """The calibration of one activation: each channel's mean, and its largest magnitude."""

    mean: Tensor
    max_magnitude: Tensor

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "Activation":
        rows = tensor.movedim(1, -1).flatten(0, -2)
        return cls(rows.mean(0), torch.maximum(rows.amax(0), -rows.amin(0)).clamp(min=EPSILON))


def _compute_scales(max_magnitudes: Tensor) -> Tensor:
    """Return each channel's uint8 scale, from a weighted geometric mean of its own range and the largest range.

    A channel that is small in the calibration image can be large in another, so its own range would clip it.
    """
    largest = max_magnitudes.max()
    relative_ranges = (max_magnitudes / largest).clamp(min=0.01) ** CHANNEL_RANGE_EXPONENT
    return relative_ranges * largest * RANGE_MARGIN / MAX_UINT8


def _quantize_convolution(conv: nn.Conv2d, input_mean: Tensor, input_scales: Tensor, output_scales: Tensor) -> Any:
    """Return `build_onednn_int8_convolution` of `conv`, with each channel's scales folded into the weight."""
    assert conv.bias is not None, "The batch norms must be folded into the convolutions first"
    weight = conv.weight * input_scales[:, None, None] / output_scales[:, None, None, None]
    quantized_weight, weight_scales = quantize_weight(weight)
    # The bias compensates for the mean error that the rounded weights cause.
    weight_error = weight - quantized_weight * weight_scales[:, None, None, None]
    bias = conv.bias / output_scales + weight_error.sum((2, 3)) @ (input_mean / input_scales)
    geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)
    return build_onednn_int8_convolution(quantized_weight, weight_scales, bias, geometry)


class BlockCalibration(NamedTuple):
    """The activations of one bottleneck block. `shortcut` is None if the shortcut is the identity."""

    block: Any
    inputs: Activation
    reduced: Activation
    filtered: Activation
    shortcut: Activation | None
    outputs: Activation


def _calibrate_block(block: Any, inputs: Tensor) -> tuple[BlockCalibration, Tensor]:
    """Run a timm `Bottleneck` in fp32, and return its calibration and its output."""
    reduced = block.conv1(inputs).relu_()
    filtered = block.conv2(reduced).relu_()
    shortcut = block.downsample(inputs) if block.downsample else inputs
    outputs = block.conv3(filtered).add_(shortcut).relu_()
    measure = Activation.from_tensor
    shortcut_activation = measure(shortcut) if block.downsample else None
    activations = (measure(inputs), measure(reduced), measure(filtered), shortcut_activation, measure(outputs))
    return BlockCalibration(block, *activations), outputs


class Int8Bottleneck:
    """A bottleneck block from uint8 to uint8. It overwrites its input if the shortcut is the identity.

    Args:
        input_scales, output_scales: Each channel's scale. With an identity shortcut, they must be proportional.
    """

    def __init__(self, calibration: BlockCalibration, input_scales: Tensor, output_scales: Tensor) -> None:
        block, inputs, reduced, filtered, shortcut, _ = calibration
        reduced_scales = _compute_scales(reduced.max_magnitude)
        filtered_scales = _compute_scales(filtered.max_magnitude)
        self._reduce = _quantize_convolution(block.conv1, inputs.mean, input_scales, reduced_scales)
        self._filter = _quantize_convolution(block.conv2, reduced.mean, reduced_scales, filtered_scales)
        self._expand = _quantize_convolution(block.conv3, filtered.mean, filtered_scales, output_scales)
        self._project = None
        if shortcut is None:
            self._shortcut_scale = float(input_scales[0] / output_scales[0])
        else:
            self._shortcut_scale = float((shortcut.max_magnitude / output_scales).max()) / SIGNED_ZERO_POINT
            shortcut_scales = output_scales * self._shortcut_scale
            self._project = _quantize_convolution(block.downsample[0], inputs.mean, input_scales, shortcut_scales)

    def __call__(self, inputs: Tensor) -> Tensor:
        filtered = self._filter(self._reduce(inputs, 0), 0)
        if self._project is None:
            return self._expand(filtered, 0, (inputs, self._shortcut_scale, 0))
        shortcut = self._project(inputs, SIGNED_ZERO_POINT)
        return self._expand(filtered, 0, (shortcut, self._shortcut_scale, SIGNED_ZERO_POINT))


def _compute_output_scales(stage: Sequence[BlockCalibration]) -> list[Tensor]:
    """Return the scales of each block's output. They are proportional, since the shortcut has one scale factor."""
    max_magnitudes = torch.stack([calibration.outputs.max_magnitude for calibration in stage])
    relative_magnitudes = (max_magnitudes / max_magnitudes.amax(1, keepdim=True)).amax(0)
    return [_compute_scales(relative_magnitudes) * magnitudes.max() for magnitudes in max_magnitudes]


def can_quantize_resnet(backbone: nn.Module) -> bool:
    """Return whether `backbone` is a timm ResNet-50, -101 or -152, which is what `Int8ResNet` implements."""
    return getattr(backbone, "pretrained_cfg", {}).get("architecture") in ("resnet50", "resnet101", "resnet152")


class Int8ResNet(nn.Module):
    """Replaces a timm ResNet of bottleneck blocks with folded batch norms. It returns only the last feature map.

    Args:
        pixel_values: The calibration input, of shape (1, 3, height, width).
    """

    @torch.no_grad()
    def __init__(self, resnet: Any, pixel_values: Tensor) -> None:
        super().__init__()
        # The stem has only three input channels, which gains nothing from int8.
        self.stem = nn.Sequential(resnet.conv1, resnet.maxpool)
        features = self.stem(pixel_values).relu_()
        scales = _compute_scales(Activation.from_tensor(features).max_magnitude)
        self._input_scales = scales[:, None, None]
        self._blocks = []
        for blocks in (resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4):
            stage = []
            for block in blocks:
                calibration, features = _calibrate_block(block, features)
                stage.append(calibration)
            for calibration, output_scales in zip(stage, _compute_output_scales(stage), strict=True):
                self._blocks.append(Int8Bottleneck(calibration, scales, output_scales))
                scales = output_scales
        self._output_scales = scales[:, None, None]

    def forward(self, pixel_values: Tensor) -> list[Tensor]:
        features = round_to_uint8(self.stem(pixel_values).div_(self._input_scales).clamp_(0, MAX_UINT8))
        for block in self._blocks:
            features = block(features)
        return [features * self._output_scales]
