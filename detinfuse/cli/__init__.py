"""The command line: argument parsing and printing.

Each command is a module with `add_arguments(parser)` and `execute_command(arguments)`. Only the requested one is
imported, and none imports torch at module level, so `--help` and argument errors return quickly.
"""

import atexit
import difflib
import gc
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Sequence

import detinfuse
from detinfuse.utils import RESUME_HINT, InputError, escape_control_characters
from detinfuse.utils.device import configure_allocator
from detinfuse.utils.errors import describe_resource_error, translate_resource_errors
from detinfuse.utils.garbage_collection import GC_THRESHOLDS

COMMANDS = {
    "quickstart": "Train and test on a few sample images, with and without detections",
    "detect": "Run the detectors on images, and print the detection text",
    "ask": "Answer questions about images",
    "serve": "Start an OpenAI-compatible server",
    "fit": "Fine-tune a vision-language model or a detector",
    "validate": "Score a checkpoint on the validation data of its training",
    "test": "Evaluate on benchmarks or on your own question table",
    "compare": "Compare a trained run with the untrained model and other baselines",
    "score": "Score a prediction file, or record a test server's score",
    "prepare": "Generate questions from box annotations, or verify and download the paper's datasets",
    "calibrate": "Select a detector's score threshold on labelled training data",
    "study": "Train and test several configurations, and compare them in one table",
    "report": "Write an HTML report on a run or a study",
    "export": "Save a trained model as a self-contained directory",
    "demo": "Start a local web page for trying a model on your images",
    "store": "Show the size of the disk cache, or prune it",
}
# The shell's exit status for a process that SIGPIPE terminated.
BROKEN_PIPE_EXIT_STATUS = 141


def format_usage() -> str:
    """Return the top-level help text."""
    commands = "".join(f"\n  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return f"usage: detinfuse COMMAND [--help] ...\n\n{detinfuse.__doc__}\n{commands}"


def run_command(arguments: Sequence[str]) -> None:
    """Run the command that `arguments[0]` names, without the process-wide setup of `main`."""
    name, *command_arguments = arguments
    if name not in COMMANDS:
        similar_names = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f"Did you mean {similar_names[0]}?" if similar_names else f"The commands are: {', '.join(COMMANDS)}"
        raise InputError(f"unknown command {name!r}. {hint}")
    from detinfuse.cli.arguments import CommandParser

    command = importlib.import_module(f"{__name__}.{name}")
    parser = CommandParser(prog=f"detinfuse {name}", description=command.__doc__)
    command.add_arguments(parser)
    with translate_resource_errors():
        command.execute_command(parser.parse_command_line(command_arguments))


def _handle_thread_exception(failure: threading.ExceptHookArgs) -> None:
    """Print a thread's traceback, unless the exception is a resource error such as a full disk.

    TensorBoard's writer thread re-raises its exception in the main thread, which reports it in one line.
    """
    if not describe_resource_error(failure.exc_value):
        threading.__excepthook__(failure)


def _configure_process() -> None:
    """Apply the process-wide settings that a library must not change on import."""
    # OCR text can contain characters that the terminal's encoding lacks.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    threading.excepthook = _handle_thread_exception
    gc.set_threshold(*GC_THRESHOLDS)
    # The collector would otherwise traverse PyTorch's objects again at exit.
    atexit.register(gc.freeze)
    configure_allocator()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # An oversized image already raises an `InputError`, so Pillow's warning would be a duplicate.
    warnings.filterwarnings("ignore", ".*decompression bomb")


def main() -> None:
    """Run the command in `sys.argv`. Invalid input exits with status 1 and a message, without a traceback."""
    if sys.argv[1:] in ([], ["-h"], ["--help"]):
        print(format_usage())
        return
    _configure_process()
    try:
        run_command(sys.argv[1:])
    except BrokenPipeError:
        # As in `detinfuse detect ... | head`. Without the redirect, flushing stdout at exit raises the error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(BROKEN_PIPE_EXIT_STATUS)
    except (InputError, OSError) as error:
        import psutil

        # The other ranks would block in a collective operation until its timeout.
        for child in psutil.Process().children():
            child.kill()
        sys.exit(f"Error: {escape_control_characters(error)}")
    except KeyboardInterrupt:
        sys.exit(f"Stopped. {RESUME_HINT}")
