"""Errors, logging, progress bars, atomic file writes, the disk cache, and device and distributed helpers."""

from detinfuse.utils.console import ProgressBar, escape_control_characters, track_progress
from detinfuse.utils.errors import RESUME_HINT, InputError, format_list, require_extra
from detinfuse.utils.launcher import is_first_rank

__all__ = [
    "RESUME_HINT",
    "InputError",
    "ProgressBar",
    "escape_control_characters",
    "format_list",
    "is_first_rank",
    "require_extra",
    "track_progress",
]
