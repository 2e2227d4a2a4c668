"""Device selection, the resolution of `precision: auto`, and memory. PyTorch is imported only when it is needed."""

import ctypes
import json
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from detinfuse.utils.errors import InputError
from detinfuse.utils.workarounds import supports_avx512_bf16

CPU_INFO = Path("/proc/cpuinfo")
_CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")

# Parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

# What `auto` resolves to, "fp32" or "bf16", for the keys "model" and "detector".
AutoPrecision = dict[str, str]
# Passes a study's override to its arms' processes, as JSON.
AUTO_PRECISION_VARIABLE = "DETINFUSE_AUTO_PRECISION"
_auto_precision_overrides: list[AutoPrecision] = [json.loads(os.environ.get(AUTO_PRECISION_VARIABLE, "{}"))]


def select_device(accelerator: str | None = None) -> str:
    """Return "cuda" if a GPU is available and the setting `trainer.accelerator` allows it, or else "cpu"."""
    import torch

    if accelerator not in (None, "auto", "cpu", "cuda", "gpu"):
        raise InputError(f"trainer.accelerator is {accelerator}, but detinfuse supports only cpu and cuda")
    if accelerator in ("cuda", "gpu") and not torch.cuda.is_available():
        raise InputError(f"trainer.accelerator is {accelerator}, but PyTorch finds no GPU")
    return "cuda" if accelerator != "cpu" and torch.cuda.is_available() else "cpu"


def get_auto_precision_override() -> AutoPrecision:
    """Return the precisions that `override_auto_precision` or `AUTO_PRECISION_VARIABLE` currently set."""
    return _auto_precision_overrides[-1]


@contextmanager
def override_auto_precision(precision: AutoPrecision) -> Iterator[None]:
    """Resolve `auto` to `precision` within the block, whatever the hardware supports."""
    _auto_precision_overrides.append(get_auto_precision_override() | precision)
    try:
        yield
    finally:
        _auto_precision_overrides.pop()


def choose_precision(requested: str, device: str, component: str = "model") -> str:
    """Resolve the `requested` precision of `component`, a key of `AutoPrecision`, to "fp32" or "bf16"."""
    if requested != "auto":
        return requested
    return get_auto_precision_override().get(component) or ("bf16" if has_bf16(device) else "fp32")


def has_bf16(device: str) -> bool:
    """Return whether `device` multiplies bf16 matrices natively. Emulated bf16 is many times slower than fp32."""
    # This check needs no PyTorch, which takes longer to import than cached detections take to read.
    if device == "cpu" and CPU_INFO.exists() and "avx512_bf16" not in CPU_INFO.read_text():
        return False
    if device.startswith("cuda"):
        import torch

        return torch.cuda.is_bf16_supported(including_emulation=False)
    return supports_avx512_bf16()


def has_int8_kernels(device: str) -> bool:
    """Return whether the int8 image encoders can run on `device`, which must be an x86 CPU."""
    return device == "cpu" and platform.machine() in ("x86_64", "AMD64")


def get_total_memory_bytes(device: str) -> int:
    """Return the memory of a GPU, or for the CPU the smaller of the physical memory and the container's limit."""
    if device.startswith("cuda"):
        import torch

        return torch.cuda.get_device_properties(device).total_memory
    physical_bytes = psutil.virtual_memory().total
    container_limit = _CGROUP_MEMORY_LIMIT.read_text().strip() if _CGROUP_MEMORY_LIMIT.exists() else "max"
    return min(physical_bytes, int(container_limit)) if container_limit.isdigit() else physical_bytes


def configure_allocator() -> None:
    """Make glibc's allocator reuse large freed blocks. This affects the entire process, so call it only in `main()`.

    By default, glibc returns each large tensor's memory to the kernel, which must zero the pages again for the next
    tensor. That takes a third of DETR's time on a CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 128 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
        # With several arenas, one thread could not reuse the blocks that another thread frees.
        libc.mallopt(_M_ARENA_MAX, 1)


def release_freed_memory() -> None:
    """Return freed heap memory to the kernel. Call this between stages whose tensors have different sizes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
