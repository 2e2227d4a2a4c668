"""Calibrated int8 layers for frozen image encoders on an x86 CPU. Unlike `cpu_kernels`, they change the output."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial, reduce
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from detinfuse.backends.cpu_kernels import WeightInfo
from detinfuse.utils.device import release_freed_memory
from detinfuse.utils.workarounds import build_onednn_int8_linear

# Color photographs in scikit-image's wheel, so that calibration needs no download and none of the user's data.
CALIBRATION_FILE_NAMES = ("astronaut.png", "coffee.png", "chelsea.png", "motorcycle_left.png")
CALIBRATION_IMAGE_SIZE = 1024
MAX_INT8 = 127
SIGNED_ZERO_POINT = 128
EPSILON = 1e-8
# Tokens that are quantized at a time, so that the intermediate tensors stay in the CPU cache.
TOKEN_CHUNK_SIZE = 512
# A Hadamard rotation mixes 2 ** ROTATION_ORDER adjacent channels.
ROTATION_ORDER = 6


class ChannelStatistics(NamedTuple):
    """Statistics of each channel of an activation over the calibration images, each of shape (channels,)."""

    mean: Tensor
    std: Tensor
    max_magnitude: Tensor


def create_calibration_image() -> Image.Image:
    """Return the calibration images in a 2 x 2 grid, so that one forward pass covers all of them."""
    import skimage.data

    side = CALIBRATION_IMAGE_SIZE // 2
    grid = Image.new("RGB", (CALIBRATION_IMAGE_SIZE, CALIBRATION_IMAGE_SIZE))
    for index, file_name in enumerate(CALIBRATION_FILE_NAMES):
        with Image.open(Path(skimage.data.data_dir, file_name)) as image:
            grid.paste(image.resize((side, side)), (index % 2 * side, index // 2 * side))
    return grid


def compute_channel_statistics(activation: Tensor) -> ChannelStatistics:
    """Reduce shape (..., channels) over all but the last dimension."""
    rows = activation.flatten(0, -2).float()
    mean = rows.mean(0)
    return ChannelStatistics(mean, (rows - mean).square_().mean(0).sqrt(), rows.abs().amax(0))


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return `weight`, of shape (outputs, inputs, ...), in int8, and the scale of each output channel.

    Without VNNI, a CPU adds the products of two adjacent input channels in 16 bits, with saturation. The scale limits
    the sum of such a pair of weights to 128, so that no uint8 input can saturate it.
    """
    pair_count = weight.shape[1] // 2
    pair_sums = weight[:, : 2 * pair_count].unflatten(1, (pair_count, 2)).sum(2)
    magnitudes = torch.cat([weight.flatten(1), pair_sums.flatten(1)], 1).abs_()
    scales = magnitudes.amax(1).clamp(min=EPSILON) / MAX_INT8
    return (weight.movedim(0, -1) / scales).movedim(-1, 0).round().to(torch.int8).contiguous(), scales


def round_to_uint8(values: Tensor, zero_point: int = 0) -> Tensor:
    """Return `values + zero_point`, which must be within 0 to 255, rounded to uint8. This overwrites `values`."""
    # A direct conversion is not vectorized, and takes seven times as long. Both truncate, so a half is added.
    return values.add_(zero_point + 0.5).short().to(torch.uint8)


def _clamp_small_values(ranges: Tensor) -> Tensor:
    return ranges.clamp(min=ranges.median() / 2 + EPSILON)


def _create_hadamard_rotation() -> Tensor:
    signs = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * ROTATION_ORDER)
    return signs / len(signs) ** 0.5


def _rotate_channels(rows: Tensor, rotation: Tensor | None) -> Tensor:
    """Multiply each block of adjacent channels by the orthogonal matrix `rotation`, if there is one."""
    return rows if rotation is None else (rows.reshape(-1, len(rotation)) @ rotation).view(rows.shape)


class Int8Linear(nn.Module):
    """An inference-only replacement for `layer`, with int8 weights, and inputs that are quantized per token.

    A few activations of a vision transformer are far larger than the others. So each input channel is centered and
    rescaled first, as in SmoothQuant. The sparse input of an MLP's second layer also gets a Hadamard rotation, as in
    QuaRot. The weight and the bias compensate for both.
    """

    def __init__(self, layer: nn.Linear, input_statistics: ChannelStatistics) -> None:
        super().__init__()
        self.weight = WeightInfo(layer.weight.shape, layer.weight.dtype, layer.weight.device)
        weight = layer.weight.detach().float()
        weight_ranges = weight.square().mean(0).sqrt()
        channel_scales = (_clamp_small_values(input_statistics.std) / _clamp_small_values(weight_ranges)).sqrt()
        self._input_factors = 1 / channel_scales
        self._input_offsets = -input_statistics.mean / channel_scales
        self._bias = weight @ input_statistics.mean + (0 if layer.bias is None else layer.bias.detach())
        self._rotation = None
        if layer.in_features > layer.out_features and layer.in_features % 2**ROTATION_ORDER == 0:
            self._rotation = _create_hadamard_rotation()
        quantized_weight, weight_scales = quantize_weight(_rotate_channels(weight * channel_scales, self._rotation))
        self._linear = build_onednn_int8_linear(quantized_weight, weight_scales, SIGNED_ZERO_POINT)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        outputs = rows.new_empty(len(rows), len(self._bias))
        for chunk, output_chunk in zip(rows.split(TOKEN_CHUNK_SIZE), outputs.split(TOKEN_CHUNK_SIZE), strict=True):
            chunk = _rotate_channels(torch.addcmul(self._input_offsets, chunk, self._input_factors), self._rotation)
            magnitudes = torch.maximum(chunk.amax(1, keepdim=True), -chunk.amin(1, keepdim=True))
            token_scales = magnitudes.clamp_(min=EPSILON) / MAX_INT8
            quantized = round_to_uint8(chunk.mul_(1 / token_scales), SIGNED_ZERO_POINT)
            torch.addcmul(self._bias, self._linear(quantized), token_scales, out=output_chunk)
        return outputs.unflatten(0, inputs.shape[:-1])


@torch.no_grad()
def use_int8_linears(
    model: nn.Module, run_calibration: Callable[[], object], excluded_weights: Iterable[Tensor] = ()
) -> None:
    """Replace each `nn.Linear` of `model` that runs during `run_calibration` with an `Int8Linear`.

    Args:
        excluded_weights: The weights of layers to leave unchanged.
    """
    excluded_weights = set(excluded_weights)
    statistics_by_path = {}

    def record_input(path: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        statistics_by_path[path] = compute_channel_statistics(inputs[0])

    release_freed_memory()
    with ExitStack() as hooks:
        for path, layer in model.named_modules():
            if type(layer) is nn.Linear and layer.weight not in excluded_weights:
                hooks.enter_context(layer.register_forward_pre_hook(partial(record_input, path)))
        run_calibration()
    for path, statistics in statistics_by_path.items():
        model.set_submodule(path, Int8Linear(model.get_submodule(path), statistics))  # type: ignore[arg-type]
        release_freed_memory()
