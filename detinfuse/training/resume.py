"""Resuming a run that has the command's settings, but in which they resolved to other values.

For example, `precision: auto` depends on the processor. A resumed run keeps the values that its identity records.
"""

import dataclasses
import logging
from collections.abc import Iterable
from typing import Any

from detinfuse.config.schema import Config
from detinfuse.config.sources import read_yaml
from detinfuse.detection.detector import ENCODER_PRECISION_KEY
from detinfuse.runs.directory import Identities, RunDirectory
from detinfuse.runs.migration import find_overrun_step_keys
from detinfuse.utils.device import AutoPrecision, get_auto_precision_override, select_device
from detinfuse.utils.nested import flatten_dict

logger = logging.getLogger(__name__)

# The last components of the names of the settings from which the precision and the step count are resolved.
RESOLVED_SETTINGS = ("precision", "epochs", "min_steps", "max_steps")


def is_resumable(config: Config, identities: Identities, run: RunDirectory) -> bool:
    """Return whether `run` has the settings of `config`, and differs from `identities` only in how they resolved."""
    config_path = run.config_path if "fit" in identities else run.get_test_config_path()
    if not (identities.keys() <= run.read_parts().keys() and config_path.exists()):
        return False
    changed_keys = run.get_changed_keys(identities)
    changed_keys -= _get_precision_keys(changed_keys) | _find_overrun_keys(config, run, changed_keys)
    if changed_keys:
        return False
    settings = flatten_dict(dataclasses.asdict(config))
    saved_settings = flatten_dict(read_yaml(config_path).values)
    return all(settings.get(key) == value for key, value in saved_settings.items() if key.endswith(RESOLVED_SETTINGS))


def _get_precision_keys(changed_keys: set[str]) -> set[str]:
    """Return those of the identity's `changed_keys` that `override_auto_precision` can restore."""
    keys = set()
    if "model.precision" in changed_keys:
        # An adapter is merged into the weights in fp32 only.
        keys |= {"model.precision", "model.merged"}
    # A detector runs in bf16 only on a machine without a GPU.
    if select_device() == "cpu":
        keys |= {key for key in changed_keys if key.endswith(ENCODER_PRECISION_KEY)}
    return keys


def _find_overrun_keys(config: Config, run: RunDirectory, changed_keys: set[str]) -> set[str]:
    return find_overrun_step_keys(run.get_identity("fit"), changed_keys, config.trainer.get("max_steps"))


def has_overrun_schedule(config: Config, identities: Identities, run: RunDirectory) -> bool:
    """Return whether `run` started with a schedule of `trainer.max_steps` steps, which is longer than its epochs."""
    overrun_keys = _find_overrun_keys(config, run, run.get_changed_keys(identities))
    return bool(overrun_keys) and is_resumable(config, identities, run)


def get_saved_precision(identities: Iterable[dict[str, Any]]) -> AutoPrecision:
    """Return the precision of the model and of the detector in stored identities, for those that have an entry."""
    precision = AutoPrecision()
    for identity in map(flatten_dict, identities):
        if "model.precision" in identity:
            precision["model"] = identity["model.precision"]
        if any(key.endswith(ENCODER_PRECISION_KEY) for key in identity):
            precision["detector"] = "bf16"
        elif any(key.endswith(("objects.class", "proposals.class")) for key in identity):
            precision.setdefault("detector", "fp32")
    return precision


def get_precision_to_restore(config: Config, identities: Identities, run: RunDirectory) -> AutoPrecision:
    """Return the precision that `auto` must resolve to for `run` to resume, or {} if it does so already."""
    if not _get_precision_keys(run.get_changed_keys(identities)):
        return {}
    precision = get_saved_precision(map(run.get_identity, identities))
    if config.model.precision != "auto":
        precision.pop("model", None)
    if precision.items() <= get_auto_precision_override().items():
        return {}
    if "model" in precision:
        logger.info(f"{run.path} started in {precision['model']}, and keeps that precision on this machine.")
    return precision
