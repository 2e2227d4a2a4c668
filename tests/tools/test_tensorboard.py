"""What TensorBoard shows for a study, compared with the study's tables."""

import json
import random
from pathlib import Path

import official_layouts
import pytest
import yaml
from scenes import draw_scene, write_table
from study_helpers import read_csv_rows, read_hparams_tab, read_scalars, run_in_process, write_study

from detinfuse.lightning_modules.predictor import PredictorModule
from detinfuse.tools.studies import runner


@pytest.fixture(autouse=True)
def _run_arms_in_process(monkeypatch):
    monkeypatch.setattr(runner, "_run_subprocess", run_in_process)


def test_each_arm_appears_once_with_the_tables_scores_and_the_differing_settings(cli, recipe, tmp_path, monkeypatch):
    # The tiny model answers nothing correctly, so random answers give the arms different scores.
    rng = random.Random(0)
    monkeypatch.setattr(
        PredictorModule,
        "test_step",
        lambda _, batch, *__: {"answers": rng.choices(["Yes", "No", "1"], k=len(batch.prompts))},
    )
    official_layouts.pope(tmp_path / "pope")
    official_layouts.mme(tmp_path / "mme")
    for index in range(3):
        # These would otherwise be training images.
        draw_scene(tmp_path / f"pope/val2014/{index}.jpg", 20 + index)
    benchmarks = [f"custom:{label}={write_table(tmp_path / label, size)}" for label, size in (("few", 7), ("many", 12))]
    settings = {"testing.benchmarks": [*benchmarks, "pope=pope", "mme=mme"]}
    arms = {
        "base": {"settings": {"training": None, "detection.objects": None}},
        "tfi": {"settings": {"training": None}},
        "ftbi": {},
        "rank_2": {"settings": {"model.lora.rank": 2}},
    }
    cli("study", "--config", write_study(recipe, arms=arms, settings=settings))

    scalars = read_scalars("runs")
    assert sorted(scalars) == [f"study/tensorboard/{arm}-seed0" for arm in sorted(arms)]
    tab = read_hparams_tab("runs")
    assert tab.column_types == {
        "arm": "STRING",
        "training": "BOOL",
        "detection.in_training": "BOOL",
        "detection.in_testing": "BOOL",
        "model.lora.rank": "FLOAT64",
    }
    rows = {row["arm"]: row for row in tab.rows.values()}
    assert [rows[arm].get("model.lora.rank") for arm in arms] == [None, None, 4, 2]
    assert ["train/loss" in rows[arm] for arm in arms] == [False, False, True, True]

    labels = ("few", "many", "pope", "mme")
    columns = [[rows[arm][f"score/{label}"] for arm in arms] for label in labels]
    assert all(max(column) > min(column) for column in columns[:2])
    for index, table_row in enumerate(read_csv_rows("runs/study/table.csv")):
        arm = table_row["Arm"]
        normalized = [
            (column[index] - min(column)) / (max(column) - min(column)) for column in columns if len(set(column)) > 1
        ]
        aggregate = sum(normalized) / len(normalized)
        saved_scores = json.loads(Path(f"runs/study/arms/{arm}/seed0/scores.json").read_text())
        assert float(table_row["Aggregate"]) == pytest.approx(aggregate, abs=5e-4)
        assert [rows[arm]["aggregate"], saved_scores["aggregate"]["score"]] == pytest.approx([aggregate] * 2, abs=1e-5)
        assert [tag for tag in rows[arm] if "aggregate" in tag or "_score" in tag] == ["aggregate"]
    for row in read_csv_rows("runs/study/intervals.csv"):
        tag = f"test/{row['Benchmark']}/{row['Category']}".removesuffix("/all")
        assert f"{rows[row['Arm']][tag]:.2f}" == row["Score"]
        # Each split of this POPE, and each subtask of this MME, has one image.
        has_one_image = row["Benchmark"] in ("pope", "mme") and row["Category"] != "all"
        assert bool(row["95% low"]) == (row["Arm"] != "base" and not has_one_image)

    # The logs of a removed arm have an outdated aggregate, and those of the others keep their training curves.
    del arms["rank_2"]
    cli("study", "--config", write_study(recipe, arms=arms, settings=settings))
    assert sorted(read_scalars("runs")) == [f"study/tensorboard/{arm}-seed0" for arm in sorted(arms)]
    ftbi_run = "study/tensorboard/ftbi-seed0"
    assert read_scalars("runs")[ftbi_run]["train/loss"] == scalars[ftbi_run]["train/loss"]
    assert "model.lora.rank" not in read_hparams_tab("runs").column_types


def test_both_training_stages_are_one_run(cli, rbi):
    cli("study", "--config", write_study(rbi, arms={"rbi": {}}))
    [scalars] = read_scalars("runs").values()
    assert scalars["train/loss/pretraining"] != scalars["train/loss"]


def test_fit_and_test_log_their_effective_settings(cli, trained_run, untrained):
    cli("test", "--run", trained_run, "--out", "tested", "--detection.format", "compact")
    cli("test", "--config", untrained, "--out", "untrained", "--detection.in_testing", "false")
    tab = read_hparams_tab(".")
    fit_row, test_row, untrained_row = (tab.rows[f"{name}/tensorboard"] for name in ("run", "tested", "untrained"))
    assert tab.column_types["training.lora_lr"] == "FLOAT64"
    for row in (fit_row, test_row):
        assert (row["training.lora_lr"], row["model.lora.rank"]) == (0.01, 4)
        assert row["detection.objects"] == "colour_detector.ColourDetector"
    assert "train/loss" in fit_row
    assert (test_row["detection.format"], test_row["training.detection.format"]) == ("compact", "paper")
    assert untrained_row["detection.in_testing"] is False
    assert not [key for key in untrained_row if key.startswith(("model.lora", "training", "detection.objects"))]
    assert yaml.safe_load(Path("run/tensorboard/hparams.yaml").read_text())["training.batch_size"] == 4
