"""`InputError`, and helpers that turn other failures into messages for the user."""

import errno
import importlib.util
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

RESUME_HINT = "Run the same command to resume."
DISK_FULL_MESSAGES = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
OUT_OF_MEMORY_MESSAGES = ["allocate memory", "out of memory"]


class InputError(Exception):
    """An error that the user can fix. The command line prints its message without a traceback.

    The message names the file and row, or the setting, and the cause.
    """


def format_list(items: Sequence[object], limit: int | None = 5) -> str:
    """Return the first `limit` items and a count of the others, each on a new indented line. None lists all items."""
    lines = [str(item) for item in items[:limit]]
    omitted_count = len(items) - len(lines)
    if omitted_count:
        lines.append(f"... and {omitted_count:,} more")
    return "".join(f"\n  {line}" for line in lines)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(message in str(error) for message in OUT_OF_MEMORY_MESSAGES)


def describe_resource_error(error: BaseException | None) -> str | None:
    """Return a message if `error` or an exception in its chain reports a full disk or exhausted memory, or else None.

    This matches the exception's text, because safetensors, tokenizers and PyTorch raise generic types without an errno.
    """
    while error is not None:
        for message in DISK_FULL_MESSAGES:
            if message in str(error):
                location = f"{error.filename}: " if isinstance(error, OSError) and error.filename else ""
                return f"{location}{message}. Free some disk space, or write to another disk"
        if is_out_of_memory(error):
            return "Out of memory. Reduce training.micro_batch_tokens or testing.batch_tokens"
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def translate_resource_errors() -> Iterator[None]:
    """Re-raise an exception that a full disk or exhausted memory caused as an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if description := describe_resource_error(error):
            raise InputError(f"{description}. {RESUME_HINT}") from None
        raise


def require_extra(module: str, extra: str) -> None:
    """Raise `InputError` unless `module`, from the optional dependency group `extra`, is installed. Import nothing."""
    if importlib.util.find_spec(module) is None:
        raise InputError(f"{module} is not installed. In the project's root directory, run: pip install '.[{extra}]'")
