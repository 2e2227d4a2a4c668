"""Paths and process helpers that do not depend on a test's fixtures."""

import socket
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def build_command(*arguments):
    """Return the command line that runs the checkout's `run.py` with `arguments`."""
    return [sys.executable, str(ROOT / "run.py"), *map(str, arguments)]


def find_free_port():
    """Return an unused TCP port of the loopback address, as a string."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])
