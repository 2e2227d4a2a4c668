"""Applies the user's settings to a run's saved config, without importing any detector."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from detinfuse.config.dvdet import DvdetConfig
from detinfuse.config.extensions import hash_class_code, import_class
from detinfuse.config.loading import build_config
from detinfuse.config.schema import Config
from detinfuse.config.sources import ConfigSource, make_override, merge_values
from detinfuse.runs.directory import RunDirectory
from detinfuse.runs.local_paths import PATH_PLACEHOLDER
from detinfuse.runs.saved_config import read_saved_config
from detinfuse.runs.trust import check_classes_trusted
from detinfuse.utils import InputError, format_list
from detinfuse.utils.nested import flatten_dict, get_nested_value, iter_dotted_keys

logger = logging.getLogger(__name__)


def read_run_sources(run: RunDirectory, user_sources: Sequence[ConfigSource]) -> list[ConfigSource]:
    """Return the sources for inference with `run`: first its saved config, and then `user_sources`.

    Raises:
        InputError: The run names an untrusted class, or a redacted path that `user_sources` do not replace.
    """
    saved_source = read_saved_config(run)
    merged_values = check_saved_source(saved_source, user_sources, str(run.config_path))
    _check_paths_restored(merged_values, run)
    _warn_about_changed_format(merged_values, run)
    # The run is already trained, so the training stages of the user's config files do not apply.
    no_training = ConfigSource({"pretraining": None, "training": None}, {})
    return [saved_source, *user_sources, no_training]


def check_saved_source(saved_source: ConfigSource, user_sources: Sequence[ConfigSource], origin: str) -> dict[str, Any]:
    """Return the merged values of all the sources, or raise `InputError` if they keep an untrusted saved class."""
    merged_values = saved_source.values
    for source in user_sources:
        merged_values = merge_values(merged_values, source.values)
    check_classes_trusted(merged_values, origin, saved_source.origins, collect_dotted_keys(user_sources))
    return merged_values


def collect_dotted_keys(sources: Sequence[ConfigSource]) -> set[str]:
    """Return the dotted key of every setting and section that any of `sources` sets."""
    return {key for source in sources for key in iter_dotted_keys(source.values)}


def _check_paths_restored(values: dict[str, Any], run: RunDirectory) -> None:
    required_flags = []
    for key, value in flatten_dict(values).items():
        if placeholder := PATH_PLACEHOLDER.fullmatch(str(value)):
            required_flags.append(f"--{key} PATH, for {placeholder['name']}")
    if required_flags:
        raise InputError(
            f"{run.path} needs files that it does not contain. Pass their paths:{format_list(required_flags, None)}"
        )


def _warn_about_changed_format(values: dict[str, Any], run: RunDirectory) -> None:
    """Warn if `values` name the text format class that `run` was trained with, but its code has changed."""
    key = "detection.format"
    trained_format = get_nested_value(run.get_identity("fit") or run.get_identity("export"), key)
    class_path = get_nested_value(values, f"{key}.class_path")
    if not (isinstance(class_path, str) and class_path == get_nested_value(trained_format, "class_path")):
        return
    format_class: type = import_class(class_path, object, key)
    if hash_class_code(format_class) != trained_format.get("code"):
        logger.warning(
            f"The module of {key} {class_path} has changed since {run.path} was trained. The model may get another "
            "text than it was trained on."
        )


def load_dvdet_config(run_path: str, dvdet_config: DvdetConfig | None) -> Config:
    """Return the config of a trained detector's run or export. `dvdet_config` overrides its `dvdet` section."""
    run = RunDirectory(run_path)
    if not run.dvdet_weights_path.is_file():
        raise InputError(f"{run_path}: not the run of a trained detector, since it has no adapter/dvdet.safetensors")
    user_sources = [make_override("dvdet", dataclasses.asdict(dvdet_config))] if dvdet_config else []
    return build_config(read_run_sources(run, user_sources))
