"""Moving nested tensors to a GPU in one transfer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# CUDA's allocator aligns to at least this, and kernels rely on it for vectorized loads.
ALIGNMENT_BYTES = 256


def map_nested(value: Any, leaf_type: type, transform: Callable[[Any], Any]) -> Any:
    """Return a copy of nested mappings, lists and tuples, with `transform` applied to each instance of `leaf_type`."""
    if isinstance(value, leaf_type):
        return transform(value)
    if isinstance(value, Mapping):
        return {key: map_nested(child, leaf_type, transform) for key, child in value.items()}
    if isinstance(value, list | tuple):
        children = [map_nested(child, leaf_type, transform) for child in value]
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*children) if is_named_tuple else type(value)(children)
    return value


@dataclass(frozen=True)
class _TensorLocation:
    start: int
    stop: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def get_view(self, buffer: Tensor) -> Tensor:
        return buffer[self.start : self.stop].view(self.dtype).view(self.shape)


class TensorBuffer(Generic[T]):
    """Holds `content` with all its CPU tensors copied into one byte tensor."""

    def __init__(self, content: T) -> None:
        locations: dict[int, tuple[Tensor, _TensorLocation]] = {}
        byte_count = 0

        def allocate_tensor(tensor: Tensor) -> _TensorLocation:
            nonlocal byte_count
            if id(tensor) not in locations:
                location = _TensorLocation(byte_count, byte_count + tensor.nbytes, tensor.dtype, tuple(tensor.shape))
                locations[id(tensor)] = tensor, location
                byte_count = location.stop + -location.stop % ALIGNMENT_BYTES
            return locations[id(tensor)][1]

        self._layout = map_nested(content, Tensor, allocate_tensor)
        self._buffer = torch.empty(byte_count, dtype=torch.uint8)
        for tensor, location in locations.values():
            location.get_view(self._buffer).copy_(tensor)

    def pin_memory(self) -> Self:
        """Move the buffer to page-locked memory, from which `copy_to_device` does not block the host."""
        self._buffer = self._buffer.pin_memory()
        return self

    def copy_to_device(self, device: torch.device) -> T:
        """Return the content, whose tensors are views of one buffer on `device`."""
        buffer = self._buffer.to(device, non_blocking=True)
        return map_nested(self._layout, _TensorLocation, lambda location: location.get_view(buffer))
