"""The arguments of Lightning's Trainer that are other names for settings of detinfuse."""

from typing import Any

from detinfuse.config.sources import ConfigSource, format_location, merge_values
from detinfuse.utils import InputError
from detinfuse.utils.nested import get_nested_value, nest_value

# The setting of each training stage that a Trainer argument sets.
_STAGE_SETTINGS = {"max_epochs": "epochs", "gradient_clip_val": "max_grad_norm"}
_PRECISIONS = {"32": "fp32", "32-true": "fp32", "bf16": "bf16", "bf16-mixed": "bf16", "bf16-true": "bf16"}


def translate_trainer_flags(source: ConfigSource, merged_values: dict[str, Any]) -> ConfigSource:
    """Return `source` with `trainer.max_epochs`, `precision` and `gradient_clip_val` moved to their settings.

    A flag therefore overrides its setting in an earlier source, such as a shipped recipe, and a later one overrides it.

    Args:
        merged_values: The values of all sources, which determine the stages that exist.

    Raises:
        InputError: `source` has different values for a flag and its setting.
    """
    trainer_values = source.values.get("trainer")
    if not isinstance(trainer_values, dict):
        return source
    flags = {name: value for name, value in trainer_values.items() if name in (*_STAGE_SETTINGS, "precision")}
    values = source.values | {"trainer": {name: value for name, value in trainer_values.items() if name not in flags}}
    origins = dict(source.origins)
    for name, flag_value in flags.items():
        flag_key = f"trainer.{name}"
        location = format_location(flag_key, source.origins)
        for key, value in _get_settings(name, flag_value, merged_values, location).items():
            section_key, _, field_name = key.rpartition(".")
            section = get_nested_value(source.values, section_key)
            if isinstance(section, dict) and not _is_equal(section.get(field_name, value), value):
                raise InputError(
                    f"{location}{flag_key} is {flag_value}, but {key} is {section[field_name]}. Set only one of them"
                )
            values = merge_values(values, nest_value(key, value), reset_dependents=False)
            origins[key] = f"{location}{flag_key}, which sets {key}"
    return ConfigSource(values, origins)


def _get_settings(flag_name: str, value: Any, merged_values: dict[str, Any], location: str) -> dict[str, Any]:
    """Return the settings that the Trainer argument `flag_name` stands for, by dotted key."""
    if flag_name == "gradient_clip_val":
        # In Lightning, both 0 and null disable clipping.
        value = value or None
    elif value is None:
        return {}
    if flag_name in _STAGE_SETTINGS:
        stage_names = [name for name in ("pretraining", "training") if isinstance(merged_values.get(name), dict)]
        return {f"{name}.{_STAGE_SETTINGS[flag_name]}": value for name in stage_names}

    precision = _PRECISIONS.get(str(value))
    if not precision:
        raise InputError(f"{location}trainer.precision {value} is not supported. Set 32-true or bf16-mixed")
    if isinstance(get_nested_value(merged_values, "dvdet.heads"), dict):
        return {"model.precision": precision, "dvdet.heads.precision": precision}
    if merged_values.get("dvdet") and precision == "bf16":
        raise InputError(f"{location}trainer.precision is {value}, but dvdet without dvdet.heads runs only in fp32")
    return {"model.precision": precision}


def _is_equal(first: Any, second: Any) -> bool:
    """Compare two unvalidated values. A number from the command line can still be a string."""
    try:
        return float(first) == float(second)
    except (TypeError, ValueError):
        return first == second
