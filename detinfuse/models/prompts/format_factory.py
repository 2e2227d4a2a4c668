"""Constructing the text format that `detection.format` names, with the checks of a user's class."""

import pickle
from collections.abc import Mapping

from detinfuse.config.components import ClassConfig
from detinfuse.config.extensions import instantiate_class
from detinfuse.config.sources import format_location
from detinfuse.data.detections import Detections
from detinfuse.models.prompts.formats import TEXT_FORMATS, TextFormat
from detinfuse.utils import InputError

FORMAT_KEY = "detection.format"


def build_text_format(setting: str | ClassConfig, origins: Mapping[str, str] | None = None) -> TextFormat:
    """Return the text format for a value of `detection.format`. A user's class is tried on example detections.

    Args:
        origins: The file and line of each dotted key, for error messages.
    """
    if isinstance(setting, str):
        return TEXT_FORMATS[setting]
    text_format = instantiate_class(setting, TextFormat, FORMAT_KEY, origins)
    subject = f"{format_location(FORMAT_KEY, origins)}{FORMAT_KEY}.class_path {setting.class_path}"
    detections = Detections(["cat", "cat"], [0.9, 0.8], [[0.1, 0.2, 0.5, 0.8], [0.6, 0.2, 0.9, 0.8]])
    for method_name in ("format_objects", "format_texts"):
        for limit in (None, 1, 0):
            call = f"{method_name}(detections, {limit})"
            try:
                text = getattr(text_format, method_name)(detections, limit)
            # The user's code can raise any exception.
            except Exception as error:
                raise InputError(f"{subject}: {call} raises {type(error).__name__}: {error}") from error
            if not isinstance(text, str):
                raise InputError(f"{subject}: {call} must return a str, not {type(text).__name__}")
    try:
        pickle.dumps(text_format)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(f"{subject} cannot be pickled, which data loader workers need ({error})") from None
    return text_format
