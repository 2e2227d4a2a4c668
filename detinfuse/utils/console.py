"""Log output and progress bars. Both go to standard error, so that standard output contains only results."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from detinfuse.utils.launcher import is_first_rank

logger = logging.getLogger(__name__)

T = TypeVar("T")

_CONTROL_CHARACTERS = {code: "\ufffd" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}

stderr_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def escape_control_characters(text: object) -> str:
    """Return `str(text)` with U+FFFD for each control character except newline and tab.

    File names, labels and model output could otherwise send escape sequences to the terminal.
    """
    return str(text).translate(_CONTROL_CHARACTERS)


class ConsoleHandler(logging.Handler):
    """Writes rank 0's log records to standard error, above any active `ProgressBar`."""

    def emit(self, record: logging.LogRecord) -> None:
        if not is_first_rank():
            return
        try:
            stderr_console.print(escape_control_characters(self.format(record)))
        except Exception:
            self.handleError(record)


def configure_logging() -> None:
    """Send the `detinfuse` logger's records of level INFO and above to a `ConsoleHandler`.

    A level or a handler that the application has already set on that logger is kept.
    """
    package_logger = logging.getLogger("detinfuse")
    if package_logger.level == logging.NOTSET:
        package_logger.setLevel(logging.INFO)
    if not package_logger.handlers:
        package_logger.addHandler(ConsoleHandler())
        # A handler on the root logger would print each record again, on every rank.
        package_logger.propagate = False


def log_progress(description: str, completed_count: int, total_count: int, steps: int = 1, suffix: str = "") -> None:
    """Log a progress line if the last `steps` of `completed_count` completed another tenth of `total_count`."""
    completed_tenths = 10 * completed_count // total_count
    previous_tenths = 10 * (completed_count - steps) // total_count
    if completed_tenths > previous_tenths:
        logger.info(f"{description} {completed_count:,}/{total_count:,}{suffix}")


class ProgressBar:
    """A context manager that draws a bar if standard error is a terminal, and otherwise logs every 10% of progress.

    A bar that is created while another one is active, or within `hide_progress_bars`, shows nothing.

    Args:
        total: The number of steps.
        done: The number of steps that are already complete.
        min_logged_total: With a smaller `total`, no progress is logged.
    """

    _active_count = 0

    def __init__(self, description: str, total: int, done: int = 0, min_logged_total: int = 10) -> None:
        self.description = description
        self.total = total
        self.done = done
        is_outermost = ProgressBar._active_count == 0
        draws_bar = is_outermost and stderr_console.is_terminal and is_first_rank() and total > done
        self._logs_progress = is_outermost and not stderr_console.is_terminal and total >= min_logged_total
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=stderr_console,
            redirect_stdout=False,
            disable=not draws_bar,
        )
        self._task_id = self._progress.add_task(description, total=total, completed=done)

    def advance(self, steps: int = 1) -> None:
        self.done += steps
        self._progress.update(self._task_id, completed=self.done)
        if self._logs_progress:
            log_progress(self.description, self.done, self.total, steps)

    def __enter__(self) -> Self:
        ProgressBar._active_count += 1
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        ProgressBar._active_count -= 1
        if not self._progress.disable:
            self._progress.stop()


@contextmanager
def hide_progress_bars() -> Iterator[None]:
    """Hide each `ProgressBar` that is created within the block, because the caller reports its own progress."""
    ProgressBar._active_count += 1
    try:
        yield
    finally:
        ProgressBar._active_count -= 1


def track_progress(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield `items`, and advance a `ProgressBar` after each one."""
    with ProgressBar(description, total) as bar:
        for item in items:
            yield item
            bar.advance()
