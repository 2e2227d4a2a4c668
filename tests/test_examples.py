"""The study in `examples/`, on a tiny model."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from environment import ROOT
from scenes import read_lines, write_table
from study_helpers import read_csv_rows, read_hparams_tab, run_in_process

from detinfuse.config.benchmarks import BenchmarkConfig
from detinfuse.config.recipes import SAMPLE_DIRECTORY
from detinfuse.inference.datasets import EvalDataset
from detinfuse.tools.studies import runner


def test_the_example_study_varies_the_format_the_adapter_and_the_optimizer(cli, model, table, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_run_subprocess", run_in_process)
    monkeypatch.setattr(sys, "path", [*sys.path])
    shutil.copytree(ROOT / "examples", "examples")
    test_table = write_table(tmp_path / "test_data", 8)
    cli(
        *("study", "--config", "examples/study.yaml", "--out", "out", "--train", table),
        *("--benchmark", f"custom={test_table}", "--benchmark", f"counting={test_table}"),
        *("--model.name", model("llava"), "--model.precision", "fp32", "--trainer.accelerator", "cpu"),
        *("--detection.objects.class_path", "colour_detector.ColourDetector"),
        *("--training.epochs", 1, "--testing.max_new_tokens", 2),
    )
    rows = read_csv_rows("out/table.csv")
    assert [row["Arm"] for row in rows] == ["base", "paper", "grid", "grid_dora", "grid_rmsprop"]
    assert all(row["counting"] and row["custom"] for row in rows)
    assert 0 < int(rows[2]["Detection tokens"]) < int(rows[1]["Detection tokens"])
    records = read_lines(Path("out/arms/grid/seed0/predictions/counting.jsonl"))
    assert len(records) == 8
    # The second scene's only square is at the left edge.
    assert re.fullmatch(r"Objects in a 3x3 grid: red square 1 \(A[123]\)\.", records[1]["detections"])

    tab = read_hparams_tab("out")
    assert {"detection.format", "model.lora.use_dora", "training.optimizer"} < tab.column_types.keys()
    assert tab.rows["out/grid_rmsprop"]["training.optimizer"] == "torch.optim.RMSprop"
    assert len({row["train/loss"] for row in tab.rows.values() if row["arm"] != "base"}) == 4
    adapter_configs = [json.loads(path.read_text()) for path in Path("out").glob("fits/*/adapter/adapter_config.json")]
    assert sorted(config["use_dora"] for config in adapter_configs) == [False, False, False, True]


def test_the_example_benchmark_gives_partial_credit_on_the_samples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from examples.counting_benchmark import CountingBenchmark

    benchmark = CountingBenchmark(tolerance=2, path=SAMPLE_DIRECTORY / "test.csv", config=BenchmarkConfig())
    question = EvalDataset(benchmark).questions[0]
    assert question.reference == 1
    scores = [benchmark.score_answer(question, text) for text in ("One.", "2", "3", "9", "many")]
    assert scores == pytest.approx([1, 2 / 3, 1 / 3, 0, 0])
