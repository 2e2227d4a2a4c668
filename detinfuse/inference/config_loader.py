"""Loads a command's config from recipes, a run and overrides, with the checks that need the detector classes."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detinfuse.config.components import DetectorConfig
from detinfuse.config.loading import build_config
from detinfuse.config.schema import Config
from detinfuse.config.sources import DEFAULT_RECIPE, ConfigSource, make_overrides, merge_origins, read_config_sources
from detinfuse.detection.validation import validate_detectors
from detinfuse.detection.weight_digests import find_local_paths, have_weights_changed, matches_recorded_detector
from detinfuse.models.prompts.format_factory import build_text_format
from detinfuse.runs.directory import RunDirectory
from detinfuse.runs.loading import collect_dotted_keys, read_run_sources
from detinfuse.utils import InputError
from detinfuse.utils.nested import get_nested_value, replace_nested

logger = logging.getLogger(__name__)


def load_config(
    configs: str | Path | Sequence[str | Path] = (),
    run: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Config:
    """Load and validate a config. `configs` override the settings of `run`, and `settings` override both.

    Args:
        configs: One or more config files or names of shipped recipes. Later ones win. Without any and without `run`,
            `DEFAULT_RECIPE` is loaded.
        run: The directory of a trained run or an export. The result then has no training stages.
        settings: Values by dotted key, such as {"training.epochs": 3}. Their order does not matter.

    Raises:
        InputError: A setting is invalid. The message names its file and line.
    """
    if isinstance(configs, str | Path):
        configs = [configs]
    if not configs and not run:
        configs = [DEFAULT_RECIPE]
    sources = [source for name in configs for source in read_config_sources(name)]
    return load_config_from_sources([*sources, make_overrides(settings or {})], run)


def load_config_from_sources(sources: Sequence[ConfigSource], run: str | Path | None = None) -> Config:
    """Return the config of the user's `sources`, applied to the saved config of `run` if that is given."""
    if run is None:
        return resolve_config(sources)
    run_directory = RunDirectory(run)
    run_sources = read_run_sources(run_directory, sources)
    config = resolve_config(run_sources)
    saved_values = run_sources[0].values
    user_keys = collect_dotted_keys(sources)
    thresholds = {}
    for kind, detector in config.detection.get_detector_configs().items():
        key = f"detection.{kind}.threshold"
        if detector.threshold is None:
            thresholds[key] = _restore_threshold(run_directory, kind, detector, get_nested_value(saved_values, key))
        elif key not in user_keys and _has_new_weights(run_directory, kind, detector):
            logger.warning(
                f"The weights of detection.{kind} have changed since {run} was created. The run's threshold of "
                f"{detector.threshold} was chosen for the previous weights, so the detector's default is used."
            )
            thresholds[key] = None
    return replace_nested(config, thresholds)


def resolve_config(sources: Sequence[ConfigSource]) -> Config:
    """Merge `sources` in order, and validate the result, including each detector's arguments."""
    config = build_config(sources)
    origins = merge_origins(sources)
    validate_detectors(config, origins)
    build_text_format(config.detection.format, origins)
    return config.with_fp32() if config.model.precision == "fp32" else config


def require_trained(config: Config) -> None:
    """Raise `InputError` if `config` has a training stage, which a command that only runs inference would ignore."""
    if config.training and config.loads_weights:
        raise InputError(
            "This recipe trains a model. Run `fit` with it and pass the run directory as --run DIR, "
            "or pass --training null to use its model without training"
        )


def _restore_threshold(
    run: RunDirectory, kind: str, detector: DetectorConfig, saved_threshold: float | None
) -> float | None:
    """Return the run's threshold, which an override has reset, if `detector` is the run's detector at a new path."""
    if not saved_threshold:
        return None
    identities = [get_nested_value(part, f"identity.detection.{kind}") for part in run.read_parts().values()]
    if matches_recorded_detector(detector, kind, filter(None, identities)):
        return saved_threshold
    logger.warning(
        f"The run's threshold of {saved_threshold} was for another detector, so detection.{kind} uses its default."
    )
    return None


def _has_new_weights(run: RunDirectory, kind: str, detector: DetectorConfig) -> bool:
    """Return whether the files that `detector` names outside the run differ from those that the run recorded."""
    if all(path.is_relative_to(run.path) for path in find_local_paths(detector)):
        return False
    parts = run.read_parts()
    # A test inside a trained run may have used other weights than the training did.
    part = parts.get("fit") or parts.get("export") or parts.get("test")
    identity = get_nested_value(part, f"identity.detection.{kind}") or get_nested_value(part, f"detectors.{kind}")
    return bool(identity) and have_weights_changed(detector, kind, identity)
