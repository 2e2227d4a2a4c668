"""Starting the command line: its imports, and running it from an installed wheel."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from environment import ROOT

HELP_SCRIPT = """
import contextlib, sys
from detinfuse.cli import COMMANDS, run_command

for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        run_command([name, "--help"])
    assert "torch" not in sys.modules, name
"""


def test_no_command_imports_torch_to_print_its_help():
    process = subprocess.run([sys.executable, "-c", HELP_SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.slow
def test_the_wheel_runs_outside_the_checkout(model, table, tmp_path):
    ignored_patterns = (".*", "runs", "data", "build", "*.egg-info")
    ignored_names = {path.name for pattern in ignored_patterns for path in ROOT.glob(pattern)}
    shutil.copytree(ROOT, "source", ignore=lambda directory, _: ignored_names if Path(directory) == ROOT else ())
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "./source"], check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall("installed")
    for source_directory, installed_directory in (
        (Path("source/detinfuse"), Path("installed/detinfuse")),
        (Path("source/configs"), Path("installed/detinfuse/configs")),
    ):
        for path in source_directory.rglob("*.*"):
            if path.suffix != ".pyc":
                assert (installed_directory / path.relative_to(source_directory)).exists()

    flags = ["--model.name", model("llava"), "--detection.objects.class_path", "colour_detector.ColourDetector"]
    commands = [
        ["fit", "--config", "smolvlm_ftbi.yaml", "--train", str(table), "--out", "run", *flags],
        ["test", "--run", "run", "--benchmark", f"custom={table}"],
        ["test", "--config", "smolvlm_tfi.yaml", *flags],
        ["ask", str(table.parent / "images/1.png"), "Why?", "--run", "run"],
    ]
    script = (
        "from detinfuse.cli import run_command\n"
        "from detinfuse.config.recipes import RECIPE_DIRECTORY\n"
        "assert 'installed' in str(RECIPE_DIRECTORY)\n"
        f"for command in {commands}: run_command(command)"
    )
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path / "installed"), str(ROOT / "tests/support")])
    }
    process = subprocess.run(
        [sys.executable, "-c", script], env=environment, check=True, stdout=subprocess.PIPE, text=True
    )
    assert "samples" in process.stdout
    assert "1 red square" in process.stdout
