"""Writes a run's `config.yaml`, and reads one as untrusted input."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

from detinfuse.config.recipes import filter_sample_benchmarks
from detinfuse.config.schema import Config
from detinfuse.config.sources import ConfigSource, escape_interpolation, iter_detector_sections, read_yaml, to_yaml
from detinfuse.config.training import TrainingConfig
from detinfuse.runs.directory import RunDirectory
from detinfuse.runs.local_paths import restore_path
from detinfuse.runs.migration import migrate_config_values
from detinfuse.runs.trust import trust_classes
from detinfuse.utils import InputError, is_first_rank
from detinfuse.utils.files import write_text
from detinfuse.utils.nested import get_nested_value, map_strings


def save_config(config: Config, path: Path) -> None:
    """On rank 0, write `config` as YAML and record its classes as trusted."""
    if is_first_rank():
        write_text(path, to_yaml(config))
        trust_classes(dataclasses.asdict(config))


def read_saved_config(run: RunDirectory) -> ConfigSource:
    """Return the settings for inference with a run or an export.

    They have no training stages and none of the settings that `remove_machine_settings` removes. They load the run's
    trained weights, and none of their values is interpolated.

    Raises:
        InputError: `run` has no valid `config.yaml`, or its training is not finished.
    """
    parts = run.read_parts()
    if not run.config_path.is_file():
        raise InputError(f"{run.path}: not a run, since it has no config.yaml")
    if "fit" in parts and not run.is_finished("fit"):
        raise InputError(f"{run.path}: its training is not finished. Run the same `fit` command to resume it")
    values, origins = read_yaml(run.config_path)
    values = _to_current_values(values, run.config_path)
    benchmarks = values["testing"].get("benchmarks")
    if isinstance(benchmarks, list):
        training_data = get_nested_value(values, "training.data") or []
        values["testing"]["benchmarks"] = filter_sample_benchmarks(benchmarks, training_data)
    _remove_keys(values, ["pretraining", "training"])
    _set_trained_weights(values, run, parts)
    return ConfigSource(map_strings(values, lambda text: _ensure_escaped(restore_path(text, run.path))), origins)


def to_training_source(source: ConfigSource, path: Path) -> ConfigSource:
    """Return the config that the run or checkpoint at `path` holds, with its stages and without its trained weights.

    As in `read_saved_config`, it has no machine settings, and none of its values is interpolated.
    """
    return ConfigSource(map_strings(_to_current_values(source.values, path), _ensure_escaped), source.origins)


def _to_current_values(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return a migrated copy of the stored config at `path`, without machine settings and derived settings."""
    for section in ("model", "detection", "testing"):
        if not isinstance(values.get(section), dict):
            raise InputError(f"{path}: the section '{section}' is missing")
    values = remove_machine_settings(values)
    migrate_config_values(values)
    if values.get("dvdet"):
        # `Config.with_dvdet_arguments` derives this from the `dvdet` section, which the user may override.
        _remove_keys(values, ["detection.objects.init_args.settings"])
    return values


def remove_machine_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a config's `values` without `trainer`, `workers`, `ckpt_path`, `testing.judge` and endpoints.

    They are specific to the machine that saved the config. From an untrusted source, they could also execute code or
    send data to another host.
    """
    values = copy.deepcopy(values)
    keys = ["trainer", "workers", "ckpt_path", "testing.judge", "model.endpoint", "dvdet.language_model.endpoint"]
    keys += [f"{key}.init_args.settings.language_model.endpoint" for key, _ in iter_detector_sections(values)]
    _remove_keys(values, keys)
    return values


def _remove_keys(values: dict[str, Any], dotted_keys: list[str]) -> None:
    for dotted_key in dotted_keys:
        section_key, _, name = dotted_key.rpartition(".")
        section = get_nested_value(values, section_key) if section_key else values
        if isinstance(section, dict):
            section.pop(name, None)


def _set_trained_weights(values: dict[str, Any], run: RunDirectory, parts: dict[str, Any]) -> None:
    """Make `values` load the trained weights in `run`, if it has any."""
    if "fit" not in parts and "export" not in parts:
        return
    run_path = escape_interpolation(str(run.path))
    detector_arguments = get_nested_value(values, "detection.objects.init_args")
    if values.get("dvdet") and isinstance(detector_arguments, dict):
        detector_arguments["run"] = run_path
    elif parts.get("export", {}).get("merged"):
        values["model"].update(name=run_path, revision=None, vision_tower=None, adapter=None)
    else:
        values["model"]["adapter"] = run_path


def _ensure_escaped(text: str) -> str:
    """Escape `text` if it has an unescaped `${`. Text that `save_config` wrote is already escaped, and is unchanged."""
    unescaped_text = text.replace("\\\\", "").replace("\\${", "")
    return escape_interpolation(text) if "${" in unescaped_text else text


def find_training_config(config: Config) -> TrainingConfig | None:
    """Return `config.training`, or else only the `data` and `image_root` of the run that `model.adapter` names."""
    if config.training or not config.model.adapter:
        return config.training
    config_path = RunDirectory(config.model.adapter).config_path
    if not config_path.is_file():
        return None
    values = read_yaml(config_path).values
    return TrainingConfig(
        data=get_nested_value(values, "training.data") or [],
        image_root=get_nested_value(values, "training.image_root"),
    )
