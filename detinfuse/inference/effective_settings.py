"""The settings that have an effect on a training or a test, as hyperparameters for a logger or a study."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from detinfuse.benchmarks import BOX_BENCHMARKS, BenchmarkSpec
from detinfuse.config.sources import read_yaml
from detinfuse.runs.directory import RunDirectory
from detinfuse.runs.saved_config import remove_machine_settings
from detinfuse.utils.nested import get_nested_value

# Values by dotted key. None is a setting or a section that is null.
Settings = dict[str, Any]
Hyperparameters = dict[str, bool | int | float | str]

# The value of a setting or a section that has no effect, such as `model.lora` in a test of an untrained model.
UNUSED = object()
# The value of a key that has settings under it.
_SECTION = object()
# Their keys are the user's class names, which not every logger accepts in a parameter's name.
_MAPPING_KEYS = ("detection.class_names", "detection.class_groups")
# The other arguments of the Trainer do not change the result, and a logger's can hold an API key.
_TRAINER_ARGUMENTS = ("max_steps", "min_steps")


def collect_effective_settings(values: dict[str, Any]) -> Settings:
    """Return the settings of a config's `values`. A test of a trained run also gets the run's training settings."""
    answers_with_detector = values["testing"].get("answer_with") == "detector"
    trained_values = values
    if not values.get("training"):
        trained_values = {} if answers_with_detector else _read_trained_values(values)
    trained_model = trained_values.get("model", {})
    trainer_arguments = trained_values.get("trainer", {})
    tests_detector = bool(values.get("dvdet")) or _has_box_benchmark(values)
    sections = remove_machine_settings(values)
    effective = {
        "seed": trained_values.get("seed", UNUSED),
        "model": sections["model"] | {"lora": trained_model.get("lora", UNUSED)},
        "detection": sections["detection"],
        "pretraining": trained_values.get("pretraining"),
        "training": trained_values.get("training"),
        "trainer": {name: trainer_arguments.get(name) for name in _TRAINER_ARGUMENTS} if trained_values else UNUSED,
        "arbiter": sections.get("arbiter"),
        "testing": sections["testing"],
        "dvdet": sections.get("dvdet"),
        "ov_coco": sections.get("ov_coco") if tests_detector else UNUSED,
    }
    for stage_name in ("pretraining", "training"):
        if get_nested_value(effective, f"{stage_name}.lr_scheduler"):
            effective[stage_name] = effective[stage_name] | {"warmup": UNUSED}
    if trained_model.get("adapter"):
        # Training continued an adapter, which has its own LoRA settings.
        effective["model"]["lora"] = UNUSED
    if tests_detector or (answers_with_detector and not trained_values):
        effective.update(model=UNUSED, arbiter=UNUSED)
    if tests_detector:
        effective["detection"] = {"objects": sections["detection"].get("objects")}
        # `init_args.settings` is a copy of the section `dvdet`.
        (get_nested_value(effective, "detection.objects.init_args") or {}).pop("settings", None)
        return _flatten_settings(effective)
    del effective["detection"]
    return _flatten_settings(effective) | _collect_detection_settings(sections, remove_machine_settings(trained_values))


def _has_box_benchmark(values: dict[str, Any]) -> bool:
    return any(BenchmarkSpec.from_string(spec).name in BOX_BENCHMARKS for spec in values["testing"]["benchmarks"])


def _read_trained_values(values: dict[str, Any]) -> dict[str, Any]:
    """Return the saved config of the trained run that `values` load, or {} if they load none."""
    run_path = get_nested_value(values, "detection.objects.init_args.run" if values.get("dvdet") else "model.adapter")
    if not run_path or not RunDirectory(run_path).config_path.is_file():
        return {}
    saved_values = read_yaml(RunDirectory(run_path).config_path).values
    return saved_values if saved_values.get("training") else {}


def _collect_detection_settings(test_values: dict[str, Any], trained_values: dict[str, Any]) -> Settings:
    """Return the `detection` settings. Those that had another value in training are also under `training.`."""
    test_settings = _flatten_detection_section(test_values, "in_testing")
    training_settings = _flatten_detection_section(trained_values, "in_training")
    settings = dict(test_settings or training_settings or {"detection": UNUSED})
    settings["detection.noise"] = UNUSED
    for key, value in training_settings.items():
        if key.startswith("detection.noise."):
            settings.pop("detection.noise", None)
            settings[key] = value
        elif settings.get(key) != value:
            settings[f"training.{key}"] = value
    return settings | {"detection.in_training": bool(training_settings), "detection.in_testing": bool(test_settings)}


def _flatten_detection_section(values: dict[str, Any], switch_name: str) -> Settings:
    """Return the `detection` settings, or {} if there is no detector or the setting `switch_name` is false."""
    section = dict(values.get("detection", {}))
    if not (section.get(switch_name, True) and (section.get("objects") or section.get("texts"))):
        return {}
    for name in ("in_training", "in_testing", *(["noise"] if switch_name == "in_testing" else [])):
        section.pop(name, None)
    return _flatten_settings(section, "detection.")


def _flatten_settings(section: Mapping[str, Any], prefix: str = "") -> Settings:
    """Return the leaves of `section` by dotted key. A `class_path` has the key of the section that holds it."""
    settings: Settings = {}
    for name, value in section.items():
        key = prefix.removesuffix(".") if name == "class_path" else f"{prefix}{name}"
        if key in _MAPPING_KEYS:
            settings[key] = json.dumps(value, ensure_ascii=False) if value else None
        elif isinstance(value, dict):
            settings |= _flatten_settings(value, f"{key}.")
        elif isinstance(value, list | tuple):
            settings[key] = ", ".join(map(str, value)) or None
        else:
            settings[key] = value
    return settings


def to_hyperparameters(settings: Settings) -> Hyperparameters:
    """Return the settings that have a value. Numbers and Booleans keep their type, and all others become strings."""
    return {
        key: value if isinstance(value, bool | int | float) else str(value)
        for key, value in settings.items()
        if value is not None and value is not UNUSED
    }


def select_differing_settings(all_settings: Sequence[Settings]) -> list[Settings]:
    """Reduce each of `all_settings` to the settings that differ among those in which they have an effect.

    A section that is null in only some of them, such as `training`, becomes one Boolean.
    """
    selected_settings: list[Settings] = [{} for _ in all_settings]
    for key in dict.fromkeys(key for settings in all_settings for key in settings):
        values = [_get_setting(settings, key) for settings in all_settings]
        if _SECTION in values:
            values = [value if value is UNUSED else value is not None for value in values]
        if len({value for value in values if value is not UNUSED}) > 1:
            for selected, value in zip(selected_settings, values, strict=True):
                selected[key] = value
    return selected_settings


def _get_setting(settings: Settings, key: str) -> Any:
    """Return the value at `key`, `_SECTION`, or `UNUSED` if a section that holds `key` is null or unused."""
    if key in settings:
        return settings[key]
    if any(other_key.startswith(f"{key}.") for other_key in settings):
        return _SECTION
    for other_key, value in settings.items():
        if key.startswith(f"{other_key}.") and (value is None or value is UNUSED):
            return UNUSED
    return None
