"""PEFT's `LoraConfig` for a model: built from `model.lora` or read from an adapter, and checked without weights."""

import re
from typing import Any

from torch import nn

from detinfuse.config.model import LoraConfig
from detinfuse.models.adapters import Adapter
from detinfuse.models.families.base import ModelFamily
from detinfuse.utils import InputError, format_list

# The fields of `model.lora` that have the same name in PEFT. All are false or null by default.
PEFT_OPTIONS = ("use_dora", "use_rslora", "target_modules")
# These need PEFT's model wrapper or change the architecture, whereas detinfuse only injects LoRA layers.
UNSUPPORTED_ADAPTER_OPTIONS = (
    "alora_invocation_tokens",
    "arrow_config",
    "layer_replication",
    "trainable_token_indices",
)


def create_peft_config(lora: LoraConfig, family: ModelFamily) -> Any:
    """Return the `peft.LoraConfig` of a new adapter."""
    import peft

    return peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        use_dora=lora.use_dora,
        use_rslora=lora.use_rslora,
        target_modules=_build_target_pattern(lora.target_modules, family),
    )


def _build_target_pattern(target_modules: list[str] | str | None, family: ModelFamily) -> str:
    """Return a regular expression for full module paths, since the vision encoder has layers with the same names."""
    if target_modules is None or target_modules == "all-linear":
        return family.block_linear_pattern
    if isinstance(target_modules, str):
        return target_modules
    names = "|".join(map(re.escape, target_modules))
    return rf"(?={re.escape(family.language_model_path)}\.)(.*\.)?({names})"


def check_target_modules(target_modules: list[str] | str, family: ModelFamily) -> None:
    """Raise `InputError` unless each entry matches linear layers of the language model, and no other module."""
    modules = dict(family.create_meta_network().named_modules())
    supported_paths = [
        path
        for path, module in modules.items()
        if type(module) is nn.Linear and path.startswith(f"{family.language_model_path}.")
    ]
    if isinstance(target_modules, str):
        patterns = {target_modules: _build_target_pattern(target_modules, family)}
    else:
        patterns = {name: _build_target_pattern([name], family) for name in target_modules}
    for entry, pattern in patterns.items():
        try:
            paths = list(filter(re.compile(pattern).fullmatch, modules))
        except re.error as error:
            raise InputError(f"model.lora.target_modules: {entry} is not a regular expression ({error})") from None
        if not paths:
            names = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in supported_paths))
            raise InputError(
                f"model.lora.target_modules: {entry} matches no linear layer of the language model's blocks. Pass a "
                f"list of names from [{names}], or a regular expression for full paths such as {supported_paths[0]}"
            )
        unsupported_paths = [path for path in paths if path not in supported_paths]
        if unsupported_paths:
            raise InputError(
                f"model.lora.target_modules: only linear layers of the language model's blocks can be trained, but "
                f"{entry} matches:{format_list(unsupported_paths)}"
            )


def check_adapter_options(adapter: Adapter, family: ModelFamily) -> None:
    """Raise `InputError` if `adapter` uses a PEFT option that would have no effect, or not PEFT's effect."""
    # The shared-prefix path replaces the modules whose parameters `target_parameters` would modify.
    names = [*UNSUPPORTED_ADAPTER_OPTIONS, "target_parameters"] if family.shares_prefix else UNSUPPORTED_ADAPTER_OPTIONS
    for name in names:
        if getattr(adapter.config, name):
            raise InputError(f"{adapter.directory}: the adapter uses PEFT's {name}, which is not supported")
    embedding_paths = [path for path in adapter.lora_paths if path.endswith(("lm_head", "embed_tokens"))]
    if embedding_paths:
        raise InputError(f"{adapter.directory}: LoRA on the embeddings is not supported:{format_list(embedding_paths)}")


def find_vision_lora_paths(adapter: Adapter, family: ModelFamily) -> list[str]:
    """Return the paths of the adapter's LoRA layers in the vision encoder and the projector."""
    return [path for path in adapter.lora_paths if not path.startswith(f"{family.language_model_path}.")]


def check_adapter_is_trainable(adapter: Adapter, lora: LoraConfig, family: ModelFamily) -> None:
    """Raise `InputError` if training cannot continue from `adapter`, or `lora` sets an option that it lacks."""
    # Cached image features have no gradient.
    vision_paths = find_vision_lora_paths(adapter, family)
    if vision_paths:
        raise InputError(
            f"{adapter.directory}: LoRA outside the language model cannot be trained:{format_list(vision_paths)}"
        )
    requested_config = create_peft_config(lora, family)
    for name in PEFT_OPTIONS:
        adapter_value = getattr(adapter.config, name)
        if getattr(lora, name) and getattr(requested_config, name) != adapter_value:
            raise InputError(
                f"model.lora.{name} is {getattr(lora, name)}, but training continues from model.adapter "
                f"{adapter.directory}, whose {name} is {adapter_value}. Unset one of the two"
            )
