"""Loading transformers models: tensors only, no remote code, and no weights silently left random."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from detinfuse.backends.hub import list_checkpoint_files
from detinfuse.backends.quantization import Quantization, get_loading_options, replace_bitsandbytes_layers
from detinfuse.utils import InputError, format_list
from detinfuse.utils.workarounds import clear_kernel_selection, forbid_hub_kernels, open_lazy_state_dict

# Unless they are dequantized on loading, these formats run on kernels from the hub.
HUB_KERNEL_QUANTIZATIONS = ("fp8", "mxfp8", "mxfp4", "metal")


@contextmanager
def suppress_transformers_output() -> Iterator[None]:
    """Hide transformers' warnings and progress bars. `load_pretrained` checks the loading report itself."""

    def create_disabled_bar(bar_class: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        return bar_class(*arguments, **options | {"disable": True})

    transformers_logger = transformers.logging.get_logger()
    previous_level = transformers_logger.level
    previous_hook = transformers.logging.set_tqdm_hook(create_disabled_bar)
    transformers_logger.setLevel(transformers.logging.ERROR)
    try:
        yield
    finally:
        transformers_logger.setLevel(previous_level)
        transformers.logging.set_tqdm_hook(previous_hook)


@suppress_transformers_output()
def load_hf_config(directory: Path, name: str | None = None, config_class: Any = transformers.AutoConfig) -> Any:
    """Load `config.json`, without the settings by which it would select a kernel from the hub.

    Args:
        name: The model's name in error messages. It defaults to `directory`.
    """
    try:
        hf_config = config_class.from_pretrained(directory, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = "it needs remote code, which is never run" if "trust_remote_code" in str(error) else str(error)
        raise InputError(
            f"{name or directory}: transformers cannot read the model's config.json ({cause.splitlines()[0]})"
        ) from None
    clear_kernel_selection(hf_config)
    for sub_config in (hf_config, hf_config.get_text_config(decoder=True)):
        quantization = getattr(sub_config, "quantization_config", None)
        if quantization and quantization.get("quant_method") in HUB_KERNEL_QUANTIZATIONS:
            quantization["dequantize"] = True
    return hf_config


@suppress_transformers_output()
def load_generation_config(directory: Path) -> Any:
    """Load the generation config that `from_pretrained` would give the model, without loading its weights."""
    if (directory / "generation_config.json").exists():
        return transformers.GenerationConfig.from_pretrained(directory)
    return transformers.GenerationConfig.from_model_config(json.loads((directory / "config.json").read_bytes()))


@suppress_transformers_output()
@forbid_hub_kernels()
def load_pretrained(
    model_class: Any,
    directory: Path,
    dtype: torch.dtype,
    quantization: Quantization | None = None,
    quantized_pattern: str = "",
) -> Any:
    """Load a model, frozen and in eval mode. It is on the CPU, or with `quantization` on `quantization.device`.

    Args:
        quantized_pattern: A regular expression for the paths of the linear layers that `quantization` applies to.

    Raises:
        InputError: `model_class` cannot load the checkpoint, or the checkpoint lacks some of its weights.
    """
    hf_config = load_hf_config(directory, config_class=getattr(model_class, "config_class", transformers.AutoConfig))
    try:
        model, loading_info = _load_checkpoint(
            model_class,
            directory,
            hf_config,
            dtype=dtype,
            weights_only=True,
            trust_remote_code=False,
            # By default, each `train()` and `eval()` on an accelerator downloads kernels from the hub and imports them.
            use_kernels=False,
            output_loading_info=True,
            **(get_loading_options(quantization, quantized_pattern) if quantization else {}),
        )
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{directory}: cannot be loaded by {model_class.__name__} ({cause})") from None
    # A vision encoder's pooler is never used, and classification checkpoints lack it.
    missing_keys = sorted(key for key in loading_info["missing_keys"] if "pooler" not in key)
    if missing_keys:
        raise InputError(
            f"{directory}: the checkpoint lacks these weights of {type(model).__name__}:{format_list(missing_keys)}"
        )
    if quantization:
        replace_bitsandbytes_layers(model, dtype)
    return model.eval().requires_grad_(False)


def _load_checkpoint(model_class: Any, directory: Path, hf_config: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Call `from_pretrained`. Without a GPU, read safetensors files tensor by tensor instead of memory-mapping them.

    On a CPU the weights are converted or packed, and a mapped file would stay resident beside the copies.
    """
    safetensors_paths = list_checkpoint_files(directory, "model.safetensors")
    concrete_class = _resolve_auto_class(model_class, hf_config)
    # transformers applies an adapter in the model's directory only if it is given that directory.
    has_adapter = (directory / "adapter_config.json").exists()
    if torch.cuda.is_available() or has_adapter or not (safetensors_paths and concrete_class):
        return model_class.from_pretrained(directory, config=hf_config, **options)
    with open_lazy_state_dict(safetensors_paths) as state_dict:
        model, loading_info = concrete_class.from_pretrained(None, config=hf_config, state_dict=state_dict, **options)
    if model.can_generate():
        model.generation_config = load_generation_config(directory)
    return model, loading_info


def _resolve_auto_class(model_class: Any, hf_config: Any) -> Any:
    """Return the concrete model class whose config is `hf_config`, or None. Auto classes accept no `state_dict`."""
    auto_mappings = {
        transformers.AutoModelForCausalLM: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.AutoModelForImageTextToText: transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.AutoModelForObjectDetection: transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING,
    }
    if model_class in auto_mappings:
        model_class = auto_mappings[model_class].get(type(hf_config), None)
    return model_class if getattr(model_class, "config_class", None) is type(hf_config) else None


def compute_text_features(model: Any, tokenizer: Any, texts: Sequence[str]) -> Tensor:
    """Encode `texts` with a CLIP-like model's text encoder. Text that spells a special token is ordinary text.

    Returns:
        Shape (texts, embedding size).
    """
    max_length = model.config.text_config.max_position_embeddings
    # SigLIP pools the last position, and was trained with padding to the full length.
    padding = "max_length" if model.config.model_type == "siglip" else True
    options = {"padding": padding, "truncation": True, "max_length": max_length, "split_special_tokens": True}
    inputs = tokenizer(list(texts), return_tensors="pt", **options).to(model.device)
    return model.get_text_features(**inputs).pooler_output


def load_weights_strictly(parameters: Mapping[str, Tensor], weights: Mapping[str, Tensor], source: object) -> None:
    """Copy `weights` into the `parameters` of the same names.

    Args:
        source: Where `weights` were read, for the error message.

    Raises:
        InputError: A name or a shape differs. Ignoring that would score the base model as if it were the trained one.
    """
    mismatches = [f"missing: {name}" for name in parameters if name not in weights]
    mismatches += [f"unexpected: {name}" for name in weights if name not in parameters]
    for name, weight in weights.items():
        if name in parameters and weight.shape != parameters[name].shape:
            mismatches.append(f"wrong shape: {name} is {list(weight.shape)}, expected {list(parameters[name].shape)}")
    if mismatches:
        raise InputError(f"{source}: these weights do not fit the model:{format_list(mismatches)}")
    with torch.no_grad():
        for name, parameter in parameters.items():
            parameter.copy_(weights[name])
