"""Building a detector from the `class_path` and `init_args` of its config."""

import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

from detinfuse.config.components import DetectorConfig
from detinfuse.config.extensions import call_constructor, import_class
from detinfuse.detection.cached_detector import CachedDetector
from detinfuse.detection.detector import Detector, is_existing_file
from detinfuse.utils.cache import compute_fingerprint
from detinfuse.utils.path_hashes import replace_paths_with_hashes

# A detector's base classes from any other package are user code.
_LIBRARY_PACKAGES = ("detinfuse", "abc", "builtins", "typing")


def build_detector(config: DetectorConfig, key: str, origins: dict[str, str] | None = None) -> Detector:
    """Construct a detector, which validates `config.init_args`. No weights are loaded.

    Args:
        key: The dotted key of `config` for error messages, such as "detection.objects".
        origins: The file and line, or the flag, that set each dotted key.
    """
    detector_class = import_class(config.class_path, Detector, key, origins)
    return call_constructor(detector_class, config.init_args, key, origins)


def build_cached_detector(
    config: DetectorConfig, key: str, wants_vectors: bool = False, class_names: dict[str, str] | None = None
) -> CachedDetector:
    """Construct a detector and wrap it with the detection cache. No weights are loaded.

    Args:
        key: The dotted key of `config` for error messages, such as "detection.objects".
        wants_vectors: Whether the detections must include the detector's output vectors.
        class_names: A map from the detector's labels to their replacements.
    """
    detector = build_detector(config, key)
    if wants_vectors:
        detector.wants_vectors = True
    threshold = detector.default_threshold if config.threshold is None else config.threshold
    return CachedDetector(detector, threshold, _hash_untracked_inputs(detector, config.init_args), class_names)


def _hash_untracked_inputs(detector: Detector, init_args: dict[str, Any]) -> str | None:
    """Hash the inputs of a user-defined detector that its `identity()` does not cover.

    These are constructor arguments, the content of the paths in them, and the source code of user-defined classes.

    Returns:
        None for a built-in detector, or if `identity()` covers every input.
    """
    user_classes = [cls for cls in type(detector).__mro__ if cls.__module__.partition(".")[0] not in _LIBRARY_PACKAGES]
    if not user_classes:
        return None
    identity = detector.identity()
    parameters = inspect.signature(type(detector)).parameters.values()
    defaults = {
        parameter.name: parameter.default for parameter in parameters if isinstance(parameter.default, str | Path)
    }
    untracked_inputs = {}
    for name, value in (identity | defaults | init_args).items():
        hashed_value = replace_paths_with_hashes(value)
        is_value_tracked = name in identity and identity[name] == value
        is_file_tracked = "files" in identity and is_existing_file(value)
        if not (is_value_tracked and (hashed_value == value or is_file_tracked)):
            untracked_inputs[name] = hashed_value
    # The "code" field covers the detector's class, but not its base classes.
    untracked_classes = user_classes[1:] if "code" in identity else user_classes
    for cls in untracked_classes:
        with suppress(OSError, TypeError):
            untracked_inputs[cls.__name__] = inspect.getsource(cls)
    return compute_fingerprint(untracked_inputs) if untracked_inputs else None
