"""Measure the wall time and peak memory of a subprocess, and read the results of a detinfuse run."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
BASELINE_VENV = ROOT / ".venv-baselines"


class Measurement(NamedTuple):
    """The cost and the standard output of one subprocess.

    Linux never reports a `peak_gb` below the parent's memory at the fork, so the parent should not import PyTorch.
    """

    seconds: float
    peak_gb: float
    stdout: str


def build_environment(cache_directory: Path | None = None) -> dict[str, str]:
    """Return a subprocess environment that can import the checkout, these scripts and the tiny test models."""
    python_path = [str(ROOT), str(ROOT / "tests/support"), str(ROOT / "speed")]
    if os.environ.get("PYTHONPATH"):
        python_path.append(os.environ["PYTHONPATH"])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(python_path)}
    if cache_directory:
        environment["DETINFUSE_CACHE"] = str(cache_directory)
    return environment


def build_detinfuse_command(*arguments: object) -> list[str]:
    return [sys.executable, str(ROOT / "run.py"), *map(str, arguments)]


def measure_process(command: Sequence[object], cache_directory: Path | None = None) -> Measurement:
    """Run `command` to completion. If it fails, exit with the end of its standard error."""
    arguments = list(map(str, command))
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen(arguments, stdout=stdout, stderr=stderr, env=build_environment(cache_directory))
        _, wait_status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if wait_status:
            exit_status = os.waitstatus_to_exitcode(wait_status)
            sys.exit(f"`{' '.join(arguments)}` exited with status {exit_status}:\n{stderr.read()[-3000:]}")
        return Measurement(seconds, usage.ru_maxrss * 1024 / 1e9, stdout.read())


def measure_detinfuse(*arguments: object, cache_directory: Path | None = None) -> Measurement:
    return measure_process(build_detinfuse_command(*arguments), cache_directory)


def read_manifest_entry(run_directory: Path, command: str) -> dict[str, Any]:
    """Return what `command`, which is "fit" or "test", recorded in the run's `run.json`."""
    return json.loads((run_directory / "run.json").read_bytes())["parts"][command]


def sum_compute_seconds(manifest_entry: dict[str, Any]) -> float:
    """Return the total time of all stages except the loading of weights."""
    return sum(seconds for stage, seconds in manifest_entry["seconds"].items() if stage != "loading")


def write_jsonl(path: Path, records: Sequence[Any]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def read_jsonl(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_tiny_llava(directory: Path) -> list[object]:
    """Write the tests' tiny random LLaVA under `directory`, and return the flags that select it."""
    script = "import pathlib, sys, tiny_models; tiny_models.build_model('llava', pathlib.Path(sys.argv[1]))"
    measure_process([sys.executable, "-c", script, directory])
    return ["--model.name", directory / "llava"]
