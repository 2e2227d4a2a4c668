"""Give a vision-language model the output of an object detector and OCR as text."""

import importlib
from typing import Any

from detinfuse.utils.console import configure_logging
from detinfuse.utils.errors import InputError
from detinfuse.utils.garbage_collection import reduce_garbage_collection
from detinfuse.utils.workarounds import disable_library_network_access

disable_library_network_access()
configure_logging()

# The module of each public name that is imported on first access.
_LAZY_EXPORTS = {
    "Assistant": "detinfuse.inference.assistant",
    "ImageReplies": "detinfuse.inference.assistant",
    "Reply": "detinfuse.inference.assistant",
    "TextFormat": "detinfuse.models.prompts.formats",
    "fit": "detinfuse.training.fit",
    "load_config": "detinfuse.inference.config_loader",
    "test": "detinfuse.training.test",
    "validate": "detinfuse.training.validate",
}

__all__ = ["Assistant", "ImageReplies", "InputError", "Reply", "TextFormat", "fit", "load_config", "test", "validate"]


def __getattr__(name: str) -> Any:
    """Import a public name on first access, so that `import detinfuse` does not import PyTorch."""
    if name in _LAZY_EXPORTS:
        with reduce_garbage_collection():
            return getattr(importlib.import_module(_LAZY_EXPORTS[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
