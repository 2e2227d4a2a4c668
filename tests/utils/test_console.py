"""Log output on standard error."""

import logging
import subprocess
import sys
from contextlib import nullcontext

import pytest
from lightning.pytorch import LightningModule, Trainer

from detinfuse.callbacks.progress import HideNestedProgress, LogProgress
from detinfuse.utils import InputError, ProgressBar
from detinfuse.utils.console import track_progress

logger = logging.getLogger("detinfuse.example")


def test_a_record_is_one_plain_line_without_control_characters(capsys):
    logger.info("[bold]100%\x1b[2J.png")
    assert capsys.readouterr() == ("", "[bold]100%\ufffd[2J.png\n")


def test_only_rank_0_prints_records(capsys, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    logger.warning("A warning")
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("setup_code", "expected_stderr"),
    [
        ("pass", "Progress\nProblem\n"),
        ("logging.basicConfig()", "Progress\nProblem\n"),
        ("logger.setLevel(logging.WARNING)", "Problem\n"),
        ("logger.addHandler(logging.NullHandler())", ""),
    ],
)
def test_importing_the_package_respects_the_applications_logging_setup(setup_code, expected_stderr):
    script = (
        f"import logging; logger = logging.getLogger('detinfuse'); {setup_code}; "
        "import detinfuse; logger.info('Progress'); logger.warning('Problem')"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stderr == expected_stderr


def test_without_a_terminal_only_the_outermost_bar_logs_every_tenth(capsys):
    with ProgressBar("Outer", 20) as outer_bar, ProgressBar("Inner", 20) as inner_bar:
        for _ in range(20):
            outer_bar.advance()
            inner_bar.advance()
    assert capsys.readouterr().err.splitlines() == [f"Outer {count}/20" for count in range(2, 21, 2)]


@pytest.mark.parametrize("fails", [False, True])
def test_bars_within_a_lightning_step_are_hidden(capsys, fails):
    class EncodingModule(LightningModule):
        def test_step(self, batch):
            list(track_progress(range(10), "Encoding images", 10))
            if fails:
                raise InputError

    trainer = Trainer(accelerator="cpu", logger=False, callbacks=[HideNestedProgress(), LogProgress()])
    with pytest.raises(InputError) if fails else nullcontext():
        trainer.test(EncodingModule(), [[0, 1]], verbose=False)
    list(track_progress(range(10), "Grading", 10))
    stderr = capsys.readouterr().err
    assert "Encoding images" not in stderr
    assert "Grading 10/10" in stderr
    assert ("Testing batch 2/2" in stderr) != fails
