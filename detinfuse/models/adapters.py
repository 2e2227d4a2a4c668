"""Trained weights on disk: a PEFT adapter, any trained projectors, and the settings that they depend on."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from detinfuse.data.tables.json_files import read_json_object
from detinfuse.runs.directory import hash_adapter_files
from detinfuse.runs.migration import migrate_state_dict_keys
from detinfuse.utils import InputError, format_list
from detinfuse.utils.files import write_atomically, write_json
from detinfuse.utils.identity import describe_differences
from detinfuse.utils.nested import flatten_dict

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
# These two are separate files, so that PEFT's own loader finds no unknown key.
DETECTION_WEIGHTS_FILE = "feeders.safetensors"
TRAINED_WITH_FILE = "trained_with.json"
# The prefix of a transformers model's parameter names in a PEFT checkpoint, and in `Vlm`.
PEFT_PREFIX = "base_model.model."
NETWORK_PREFIX = "network."
# The ends of LoRA's parameter names in a PEFT checkpoint, and in `Vlm`.
LORA_SUFFIXES = {
    ".lora_A.weight": ".lora_A.default.weight",
    ".lora_B.weight": ".lora_B.default.weight",
    ".lora_B.bias": ".lora_B.default.bias",
    # The first of these two is written. PEFT writes the second and reads both, but transformers ignores the second.
    ".lora_magnitude_vector.weight": ".lora_magnitude_vector.default.weight",
    ".lora_magnitude_vector": ".lora_magnitude_vector.default.weight",
}


def _replace_suffix(name: str, suffix_pairs: Iterable[tuple[str, str]]) -> str:
    for old_suffix, new_suffix in suffix_pairs:
        if name.endswith(old_suffix):
            return name.removesuffix(old_suffix) + new_suffix
    return name


def save_adapter(
    directory: Path, lora_config: Any, weights: Mapping[str, Tensor], trained_with: dict[str, Any]
) -> None:
    """Write a PEFT adapter. Its config is written last, so an adapter that has one is complete.

    Args:
        weights: By their parameter names in `Vlm`.
        trained_with: The settings that `check_trained_with` compares when the adapter is loaded.
    """
    weights_by_file = defaultdict[str, dict[str, Tensor]](dict)
    peft_suffixes = [(suffix, peft_suffix) for peft_suffix, suffix in LORA_SUFFIXES.items()]
    for name, weight in weights.items():
        tensor = weight.detach().cpu().contiguous()
        if name.startswith(NETWORK_PREFIX):
            peft_name = PEFT_PREFIX + _replace_suffix(name.removeprefix(NETWORK_PREFIX), peft_suffixes)
            weights_by_file[ADAPTER_WEIGHTS_FILE][peft_name] = tensor
        else:
            weights_by_file[DETECTION_WEIGHTS_FILE][name] = tensor
    for file_name, tensors in weights_by_file.items():
        with write_atomically(directory / file_name) as temporary_path:
            temporary_path.write_bytes(safetensors.torch.save(tensors, metadata={"format": "pt"}))
    write_json(directory / TRAINED_WITH_FILE, trained_with)
    fields = copy.copy(lora_config).to_dict() | {"inference_mode": True}
    json_fields = {name: sorted(value) if isinstance(value, set) else value for name, value in fields.items()}
    write_json(directory / ADAPTER_CONFIG_FILE, json_fields)


def check_trained_with(directory: Path, current_settings: dict[str, Any]) -> None:
    """Raise `InputError` if the weights in `directory` record another base model, box frame or feeding mode."""
    if not (directory / TRAINED_WITH_FILE).exists():
        return
    recorded = flatten_dict(read_json_object(directory / TRAINED_WITH_FILE))
    current = flatten_dict(current_settings)
    differences = describe_differences(recorded, {name: current.get(name) for name in recorded})
    if differences:
        raise InputError(f"{directory} was trained with other settings than these:{format_list(differences)}")


class Adapter:
    """A saved LoRA adapter.

    Args:
        path: A PEFT adapter's directory, or a run directory that contains one.
    """

    def __init__(self, path: str | Path) -> None:
        directory = Path(path).expanduser().absolute()
        self.directory = directory / "adapter" if (directory / "adapter").is_dir() else directory
        for file_name in (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE):
            if not (self.directory / file_name).is_file():
                raise InputError(f"{self.directory}: not a finished run or a PEFT adapter, since it has no {file_name}")

    @cached_property
    def config(self) -> Any:
        """The adapter's `peft.LoraConfig`."""
        from peft import LoraConfig

        path = self.directory / ADAPTER_CONFIG_FILE
        fields = read_json_object(path)
        if fields.get("peft_type") != "LORA":
            raise InputError(f"{path}: peft_type is {fields.get('peft_type')}, but only LORA is supported")
        # PEFT would import the module that a Megatron config names.
        return LoraConfig.from_peft_type(**fields | {"megatron_config": None, "auto_mapping": None})

    @property
    def has_projector(self) -> bool:
        return bool(self.config.modules_to_save)

    @cached_property
    def lora_paths(self) -> list[str]:
        """The paths, in the transformers model, of the modules that have LoRA weights."""
        names = [name.removeprefix(NETWORK_PREFIX) for name in self.load_weights() if ".lora_" in name]
        return list(dict.fromkeys(name.partition(".lora_")[0] for name in names))

    def compute_digest(self) -> str | None:
        return hash_adapter_files(self.directory)

    def load_weights(self) -> dict[str, Tensor]:
        """Return all trained weights, by their parameter names in `Vlm`."""
        weights = {}
        detection_weights_path = self.directory / DETECTION_WEIGHTS_FILE
        try:
            peft_weights = safetensors.torch.load_file(self.directory / ADAPTER_WEIGHTS_FILE)
            if detection_weights_path.exists():
                weights = migrate_state_dict_keys(safetensors.torch.load_file(detection_weights_path))
        except safetensors.SafetensorError as error:
            raise InputError(f"{self.directory}: the weights are damaged ({error})") from None
        for peft_name, weight in peft_weights.items():
            name = _replace_suffix(peft_name.removeprefix(PEFT_PREFIX), LORA_SUFFIXES.items())
            weights[NETWORK_PREFIX + name] = weight
        return weights
