"""An export's `config.yaml`: local weights are copied into the export, and all other local paths are redacted."""

import shutil
from pathlib import Path
from typing import Any

import yaml

from detinfuse.backends.hub import list_model_files
from detinfuse.config.dvdet import DescriptorGeneratorConfig
from detinfuse.config.schema import Config
from detinfuse.config.sources import iter_detector_sections, to_yaml
from detinfuse.data.annotations.image_hashes import IMAGE_HASHES_FILE
from detinfuse.runs.directory import RunDirectory
from detinfuse.runs.loading import load_dvdet_config
from detinfuse.runs.local_paths import EXPORT_RELATIVE_PREFIX, redact_path
from detinfuse.runs.trust import BUILTIN_DETECTORS
from detinfuse.utils.files import write_text
from detinfuse.utils.nested import get_nested_value, map_strings, replace_nested

BASE_MODEL_DIRECTORY = "base"
# The `init_args` of the built-in detectors that name weights. Nothing is copied for a third-party detector class,
# because its arguments could name any file.
WEIGHT_ARGUMENTS = ("model", "detection_model", "recognition_model", "weights", "run")


def export_detector(config: Config, run: RunDirectory, output_directory: Path) -> None:
    """Write the weights, training image hashes and config of the detector trained in `run` to `output_directory`."""
    export = RunDirectory(output_directory)
    export.adapter_directory.mkdir(parents=True)
    for path in (run.dvdet_weights_path, run.path / IMAGE_HASHES_FILE):
        if path.exists():
            shutil.copy(path, export.adapter_directory)
    write_export_config(config, output_directory, with_base_model=False)
    export.update_part("export", merged=False)


def write_export_config(config: Config, output_directory: Path, with_base_model: bool) -> None:
    """Write `config.yaml` without machine-specific settings, and copy the local weights that it names beside it.

    Args:
        with_base_model: Whether to copy the base model too, if `model.name` is a local directory.
    """
    values = yaml.safe_load(to_yaml(_reset_local_settings(config)))
    # The name in the export, by the dotted key of the setting that has the path.
    bundle_names = {
        "dvdet.host.model": "host",
        "dvdet.host.open_set_model": "open_set_model",
        "dvdet.descriptors": "descriptors",
    }
    if with_base_model:
        bundle_names["model.name"] = BASE_MODEL_DIRECTORY
    for section_key, detector in iter_detector_sections(values):
        if detector["class_path"] in BUILTIN_DETECTORS:
            section_name = section_key.rpartition(".")[2]
            for argument in WEIGHT_ARGUMENTS:
                bundle_names[f"{section_key}.init_args.{argument}"] = f"{section_name}_{argument}"
    for key, name in bundle_names.items():
        _bundle_weights(values, key, output_directory, name)
    config_text = yaml.safe_dump(map_strings(values, redact_path), sort_keys=False, allow_unicode=True)
    write_text(output_directory / "config.yaml", config_text)


def _reset_local_settings(config: Config) -> Config:
    """Return `config` with defaults for its data paths, benchmarks, judge endpoint and Trainer arguments."""
    defaults = Config()
    changes: dict[str, Any] = {
        "data_root": defaults.data_root,
        "model.adapter": None,
        "ov_coco.image_root": None,
        "testing.answer_with": "model",
        "testing.benchmark_classes": None,
        "testing.benchmarks": [],
        "testing.image_root": None,
        "testing.judge": defaults.testing.judge,
        "trainer": {},
    }
    if config.dvdet and config.detection.objects:
        changes["model"] = defaults.model
        changes["dvdet.language_model"] = DescriptorGeneratorConfig()
        # Loading the export sets `run` and `settings` again.
        changes["detection.objects.init_args"] = {
            name: value for name, value in config.detection.objects.init_args.items() if name not in ("run", "settings")
        }
    return replace_nested(config, changes)


def _bundle_weights(values: dict[str, Any], key: str, output_directory: Path, name: str) -> None:
    """If the setting `key` is an absolute path, copy it into the export as `name`, and update `values` in place."""
    source_path = Path(get_nested_value(values, key) or "")
    if not source_path.is_absolute():
        return
    target_path = output_directory / name
    if key.endswith(".run"):
        export_detector(load_dvdet_config(str(source_path), None), RunDirectory(source_path), target_path)
    elif source_path.is_file():
        target_path = output_directory / f"{name}{source_path.suffix}"
        shutil.copy(source_path, target_path)
    else:
        target_path.mkdir()
        for path in list_model_files(source_path):
            shutil.copy(path, target_path)
    section_key, _, field_name = key.rpartition(".")
    get_nested_value(values, section_key)[field_name] = EXPORT_RELATIVE_PREFIX + target_path.name
