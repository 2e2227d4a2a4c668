"""Rebuilds a run's adapter as it was before the first training step, keeping the run's trained arbiter."""

import shutil
from pathlib import Path

import safetensors.torch

from detinfuse.data.tables.json_files import read_json_object
from detinfuse.models.adapters import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, Adapter
from detinfuse.utils.files import write_json


def write_control_adapter(run_directory: Path, initial_adapter: Path | None, output_directory: Path) -> None:
    """Copy the run's adapter with the weights of `initial_adapter`, or with zero LoRA B matrices if that is None."""
    adapter_directory = Adapter(run_directory).directory
    for file in adapter_directory.glob("*.json"):
        shutil.copyfile(file, output_directory / file.name)
    if initial_adapter:
        for name in (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE):
            shutil.copyfile(initial_adapter / name, output_directory / name)
        return
    weights = safetensors.torch.load_file(adapter_directory / ADAPTER_WEIGHTS_FILE)
    # DoRA's trained magnitudes would change the base weights even with zero B matrices.
    weights = {name: weight for name, weight in weights.items() if ".lora_magnitude_vector" not in name}
    adapter_config = read_json_object(adapter_directory / ADAPTER_CONFIG_FILE)
    write_json(output_directory / ADAPTER_CONFIG_FILE, adapter_config | {"use_dora": False})
    for name in weights:
        if ".lora_B." in name:
            weights[name] = weights[name].new_zeros(weights[name].shape)
    safetensors.torch.save_file(weights, output_directory / ADAPTER_WEIGHTS_FILE)
