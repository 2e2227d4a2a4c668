"""The argument checks of `score --run` and `score --server_score`."""

import shutil
from pathlib import Path

import pytest

from detinfuse.runs.directory import RunDirectory
from detinfuse.utils import InputError


def test_a_server_score_is_recorded_only_in_one_test_and_on_the_published_scale(cli, untrained):
    cli("test", "--config", untrained, "--testing.answer_with", "detector", "--out", "run/tests/first")
    with pytest.raises(InputError, match="Pass that directory as --run DIR"):
        cli("score", "custom", "--predictions", "answers.jsonl", "--server_score", 79)
    with pytest.raises(InputError, match="contains no test of pope"):
        cli("score", "pope", "--run", "run", "--server_score", 79)
    with pytest.raises(InputError, match="--server_score is 101.0, but must be .* from 0 to 100"):
        cli("score", "custom", "--run", "run", "--server_score", 101)

    shutil.copytree("run/tests/first", "run/tests/second")
    with pytest.raises(InputError, match="contains 2 tests of custom.*first, .*second"):
        cli("score", "custom", "--run", "run", "--server_score", 79)
    cli("score", "custom", "--run", "run/tests/second", "--server_score", 79)
    scores = [RunDirectory(path).results()["custom"]["score"] for path in sorted(Path("run/tests").iterdir())]
    assert scores == [100, 79]
