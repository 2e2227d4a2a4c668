"""Compares a configured detector, and the weights now at its paths, with the identity that a run or a test recorded."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from detinfuse.config.components import DetectorConfig
from detinfuse.detection.factory import build_cached_detector
from detinfuse.utils import InputError
from detinfuse.utils.identity import matches_stored_fields, normalize_identity
from detinfuse.utils.nested import flatten_dict

# The fields of a detector's cache key that hash the content of files.
WEIGHT_FIELDS = ("weights", "model", "detection", "recognition", "files", "arguments")


def find_local_paths(detector_config: DetectorConfig) -> list[Path]:
    """Return the existing files and directories that the detector's arguments name."""
    paths = []
    for value in flatten_dict(detector_config.init_args).values():
        if isinstance(value, str):
            # Unlike pathlib, `os.path` raises no error for a string that is not a valid path.
            expanded_value = os.path.expanduser(value)  # noqa: PTH111
            if os.path.exists(expanded_value):  # noqa: PTH110
                paths.append(Path(expanded_value).absolute())
    return paths


def _get_portable_cache_key(detector_config: DetectorConfig, kind: str) -> dict[str, Any]:
    return build_cached_detector(detector_config, f"detection.{kind}").get_portable_cache_key()


def get_weight_digests(detector_config: DetectorConfig, kind: str) -> dict[str, Any]:
    """Return the hashes of a detector's local files. A detector that cannot be built has none, and fails when used.

    Args:
        kind: The detector's key in the section `detection`: "objects" or "texts".
    """
    if not find_local_paths(detector_config):
        return {}
    try:
        cache_key = _get_portable_cache_key(detector_config, kind)
    except InputError:
        return {}
    return {name: cache_key[name] for name in WEIGHT_FIELDS if name in cache_key}


def have_weights_changed(detector_config: DetectorConfig, kind: str, recorded_identity: Mapping[str, Any]) -> bool:
    """Return whether the detector's local files have other hashes than those in `recorded_identity`."""
    return not matches_stored_fields(recorded_identity, get_weight_digests(detector_config, kind))


def matches_recorded_detector(
    detector_config: DetectorConfig, kind: str, recorded_identities: Iterable[Mapping[str, Any]]
) -> bool:
    """Return whether the detector has the class, arguments and weights of any of `recorded_identities`, at any path."""
    cache_key = normalize_identity(_get_portable_cache_key(detector_config, kind))
    # Whether the detector outputs vectors does not affect its scores.
    del cache_key["vectors"]
    return any(matches_stored_fields(identity, cache_key) for identity in recorded_identities)
