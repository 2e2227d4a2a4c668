"""Prevents a stored config, which may come from someone else, from executing code through a `class_path`.

A class outside detinfuse is imported, and YOLO weights are unpickled. A stored config may name either only if this user
has named the same class with the same arguments before, which the user's store records.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from detinfuse.config.sources import escape_interpolation, iter_class_sections
from detinfuse.utils import InputError
from detinfuse.utils.cache import DiskCache, compute_fingerprint
from detinfuse.utils.nested import get_nested_value

YOLO_CLASS_PATH = "detinfuse.detection.Yolo"
# Listed by name, because the package `detection` imports this module.
BUILTIN_DETECTORS = {
    "detinfuse.detection.CocoResults",
    "detinfuse.detection.Dvdet",
    "detinfuse.detection.GroundingDino",
    "detinfuse.detection.OwlVit",
    "detinfuse.detection.PaddleOcr",
    "detinfuse.detection.TransformersDetector",
    YOLO_CLASS_PATH,
}
_TORCH_OPTIM_CLASS_PATH = re.compile(r"torch\.optim\.(lr_scheduler\.)?\w+")


def _get_trust_key(section: dict[str, Any]) -> str:
    return compute_fingerprint([section.get("class_path"), section.get("init_args")])


def trust_classes(values: dict[str, Any]) -> None:
    """Record in the store that this user named the classes and the logger in a config's `values`."""
    for _, section in iter_class_sections(values):
        DiskCache("trusted").put(_get_trust_key(section), b"named by the user")
    if logger_setting := get_nested_value(values, "trainer.logger"):
        # A stored config has the setting with its interpolations escaped.
        DiskCache("trusted").put(_get_logger_trust_key(escape_interpolation(logger_setting)), b"named by the user")


def _get_logger_trust_key(logger_setting: Any) -> str:
    return compute_fingerprint({"logger": logger_setting})


def is_logger_trusted(logger_setting: Any) -> bool:
    """Return whether this user has named the value that a stored config has for `trainer.logger`."""
    return bool(DiskCache("trusted").get(_get_logger_trust_key(logger_setting)))


def check_classes_trusted(
    values: dict[str, Any], origin: str, origins: Mapping[str, str] | None = None, user_keys: Collection[str] = ()
) -> None:
    """Raise `InputError` if a class in a stored config's `values` can execute code and the user has not named it.

    Args:
        origin: The location of the stored config, for the error message.
        origins: More precise locations, by dotted key.
        user_keys: The dotted keys that the user set in this command.
    """
    for section_key, section in iter_class_sections(values):
        class_path = str(section.get("class_path"))
        if not (class_path in BUILTIN_DETECTORS or _TORCH_OPTIM_CLASS_PATH.fullmatch(class_path)):
            unsafe_name = "class_path"
            description = "a class outside detinfuse"
        elif class_path == YOLO_CLASS_PATH:
            unsafe_name = "init_args.weights"
            description = "YOLO weights, which are a pickle"
        else:
            continue
        key = f"{section_key}.{unsafe_name}"
        if key not in user_keys and not DiskCache("trusted").get(_get_trust_key(section)):
            raise InputError(
                f"{(origins or {}).get(key, origin)}: the stored config names {description}, and loading that can "
                f"execute code. If you trust it, name it yourself: "
                f"--{key} {get_nested_value(section, unsafe_name)}"
            )
