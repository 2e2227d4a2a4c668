"""Every use of a private or undocumented interface of a dependency.

Each function states why no public API does the job, and the versions that it applies to. Review this module when a
version bound in `setup.cfg` changes. Heavy libraries are imported inside the functions.

The workarounds for Lightning are in `detinfuse.lightning_modules.workarounds`, since `utils` may not import Lightning.
"""

import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    import torch


def disable_library_network_access() -> None:
    """Set the environment variables that disable telemetry, update checks and hub kernels in dependencies.

    Reason: the libraries read these variables when they are imported, so `import detinfuse` calls this.
    Versions: huggingface_hub 2.10, datasets 5.3, onnxruntime 1.32, paddlex 3.8, ultralytics 8.4, gradio 6.34, mlflow
    3.19 and transformers 5.27. Check the variable names again at the next major version of each.
    """
    os.environ.update(
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_UPDATE_DOWNLOAD_COUNTS="0",
        ORT_DISABLE_TELEMETRY="1",
        PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK="True",
        YOLO_AUTOINSTALL="0",
        YOLO_OFFLINE="1",
        YOLO_VERBOSE="False",
        GRADIO_ANALYTICS_ENABLED="False",
        MLFLOW_DISABLE_TELEMETRY="true",
        WANDB_ERROR_REPORTING="false",
    )
    # For models that a user's detector loads. `load_pretrained` disables hub kernels regardless of this variable.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")


def register_ocr_recognition_hook(ocr: Any, hook: Callable[[Any, Any, Any], None]) -> None:
    """Call `hook(texts, scores, probabilities)` for each batch of lines that a `PaddleOCR` instance recognizes.

    `probabilities` has shape (lines, time steps, alphabet size).

    Reason: `PaddleOCR.predict` returns only the decoded text, so the recognizer's decoder is wrapped.
    Versions: paddlex 3.8. Check `post_op` again at its next major version.
    """
    recognizer = ocr.paddlex_pipeline.text_rec_model
    decode = recognizer.post_op

    def decode_and_call_hook(outputs: Any, **options: Any) -> Any:
        texts, scores = decode(outputs, **options)
        hook(texts, scores, outputs[0])
        return texts, scores

    recognizer.post_op = decode_and_call_hook


@contextmanager
def forbid_hub_kernels() -> Iterator[None]:
    """Raise `ValueError` when transformers tries to download a kernel from the hub within the block.

    Reason: some constructors and quantizers, such as RWKV's and EETQ's, ignore `use_kernels=False`.
    Versions: transformers >=5.27,<6.
    """
    from unittest.mock import patch

    def reject_kernel(kernel_name: str, **options: Any) -> NoReturn:
        raise ValueError(f"it needs the kernel {kernel_name} from the hub, and remote code is never run")

    with patch("transformers.integrations.hub_kernels.get_kernel_hub", reject_kernel):
        yield


def import_without_hub_kernels(module_name: str) -> None:
    """Import a module as if the package `kernels` were not installed.

    Reason: on a CPU with AVX-512 bf16, importing bitsandbytes downloads a kernel from the hub and runs it. No setting
    prevents that.
    Versions: bitsandbytes 0.51.
    """
    kernels_module = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module(module_name)
    finally:
        del sys.modules["kernels"]
        if kernels_module:
            sys.modules["kernels"] = kernels_module


def clear_kernel_selection(hf_config: Any) -> None:
    """Reset the attention and experts implementations of a transformers config and of all its sub-configs.

    Reason: `config.json` can name a kernel from the hub in any sub-config, and even `flash_attention_2` falls back to
    one. The public setters belong to the model, whose constructor has already fetched the kernel.
    Versions: transformers >=5.27,<6.
    """
    hf_config._attn_implementation = None
    hf_config._experts_implementation = None


def get_attention_implementation(hf_config: Any) -> str | None:
    """Return the name of the attention function that a transformers model uses.

    Reason: `set_attn_implementation` has no public getter.
    Versions: transformers >=5.27,<6.
    """
    return hf_config._attn_implementation


@contextmanager
def open_lazy_state_dict(paths: Iterable[Path]) -> Iterator[dict[str, Any]]:
    """Yield a `state_dict` for `from_pretrained` whose values are safetensors slices, read with `pread` on demand.

    Reason: `from_pretrained` memory-maps a checkpoint, whose pages stay resident beside the converted weights, and
    `disable_mmap=True` reads the entire file at once. Its `state_dict` argument is documented to take tensors, but the
    loader reads each value as `value[...]`, as it does with the slices that it opens itself.
    Versions: transformers >=5.27,<6, safetensors >=0.8.
    """
    from safetensors import safe_open

    state_dict = {}
    with ExitStack() as stack:
        for path in paths:
            checkpoint = stack.enter_context(safe_open(path, framework="pt", backend="pread"))
            for name in checkpoint.keys():  # noqa: SIM118
                state_dict[name] = checkpoint.get_slice(name)
        yield state_dict


def supports_avx512_bf16() -> bool:
    """Return whether this CPU has the AVX-512 bf16 instructions, and PyTorch dispatches to its AVX-512 kernels.

    Reason: `get_cpu_capability` does not report the bf16 extension. Use `torch.cpu.get_capabilities` instead once the
    oldest supported torch has it.
    Versions: torch >=2.9,<3.
    """
    import torch

    return torch.cpu._is_avx512_bf16_supported() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def supports_onednn_bf16() -> bool:
    """Return whether oneDNN has bf16 matrix multiplication on this CPU.

    Reason and versions: as for `run_onednn_linear`.
    """
    import torch

    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def pack_onednn_weight(weight: "torch.Tensor") -> "torch.Tensor":
    """Return a copy of a linear layer's weight in oneDNN's blocked layout.

    Reason and versions: as for `run_onednn_linear`.
    """
    import torch

    return torch.ops.mkldnn._reorder_linear_weight(weight, None)


def run_onednn_linear(
    inputs: "torch.Tensor", weight: "torch.Tensor", bias: "torch.Tensor | None" = None, with_gelu: bool = False
) -> "torch.Tensor":
    """Apply a linear layer with oneDNN, optionally fused with GELU's tanh approximation. It has no gradient.

    Reason: PyTorch exposes these operators only through `torch.compile`, which needs a C++ compiler at run time.
    Versions: torch >=2.9,<3.
    """
    import torch

    activation: tuple[Any, ...] = ("gelu", [], "tanh") if with_gelu else ("none", [], "")
    return torch.ops.mkldnn._linear_pointwise(inputs.to(weight.dtype), weight, bias, *activation)


def build_onednn_int8_linear(
    weight: "torch.Tensor", weight_scales: "torch.Tensor", input_zero_point: int
) -> Callable[["torch.Tensor"], "torch.Tensor"]:
    """Return a linear function from uint8 to fp32, given an int8 `weight` and the scale of each of its rows.

    Reason: `torch.ao.quantization` and quantized tensors are deprecated. Their replacement, torchao, reaches these
    operators only through `torch.compile`, which needs a C++ compiler at run time.
    Versions: torch >=2.9,<3.
    """
    import torch

    packed_weight = torch.ops.onednn.qlinear_prepack(weight, None)
    weight_arguments = (packed_weight, weight_scales, torch.zeros(len(weight), dtype=torch.long), None)
    linear = torch.ops.onednn.qlinear_pointwise.default
    return lambda inputs: linear(
        inputs, 1.0, input_zero_point, *weight_arguments, 1.0, 0, torch.float32, "none", [], ""
    )


def build_onednn_int8_convolution(
    weight: "torch.Tensor", weight_scales: "torch.Tensor", bias: "torch.Tensor", geometry: tuple[Any, ...]
) -> Callable[..., "torch.Tensor"]:
    """Return a 2D convolution from uint8 to uint8, both with a scale of 1, given an int8 `weight`.

    The function takes `inputs` and `output_zero_point`, and applies ReLU by saturation if that is 0. With a `residual`
    of (tensor, scale, zero point), it adds that tensor first, and overwrites it with the result.

    Args:
        geometry: The stride, padding, dilation and group count.

    Reason and versions: as for `build_onednn_int8_linear`.
    """
    import torch

    packed_weight = torch.ops.onednn.qconv_prepack(weight, weight_scales, 1.0, 0, *geometry, None)
    weight_arguments = (packed_weight, weight_scales, torch.zeros(len(weight), dtype=torch.long))
    operator = torch.ops.onednn.qconv2d_pointwise

    def run_convolution(
        inputs: torch.Tensor, output_zero_point: int, residual: tuple[Any, ...] | None = None
    ) -> torch.Tensor:
        output_arguments = (bias, *geometry, 1.0, output_zero_point, None)
        if residual is None:
            return operator.default(inputs, 1.0, 0, *weight_arguments, *output_arguments, "none", [], "")
        sum_arguments: tuple[Any, ...] = (*residual[1:], "sum", 1.0, "none", [], "")
        return operator.binary(inputs, 1.0, 0, *weight_arguments, residual[0], *output_arguments, *sum_arguments)

    return run_convolution
