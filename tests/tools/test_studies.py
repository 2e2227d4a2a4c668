"""The `study` and `report` commands, and the comparison of arms."""

import json
from pathlib import Path
from statistics import fmean

import official_layouts
import pytest
from scenes import read_lines, write_lines, write_table
from study_helpers import read_csv_rows, read_hparams_tab, read_scalars, run_in_process, write_study

from detinfuse.benchmarks.published_scores import TABLE_4
from detinfuse.runs.directory import RunDirectory
from detinfuse.tools.studies import runner
from detinfuse.tools.studies.comparison import Comparison
from detinfuse.tools.studies.study import Study
from detinfuse.tools.studies.tables import build_arms_table
from detinfuse.utils import InputError


def test_arms_share_trained_runs_and_the_detection_cache(cli, recipe, detected, monkeypatch, tmp_path):
    existing_run = cli("fit", "--config", recipe).strip()
    assert len(detected()) == 5
    run_subprocess = runner._run_subprocess

    def run_arm_command(command_name, config, *arguments):
        # Only the trial that needs training uses a real subprocess.
        if command_name == "fit" and config.seed == 1:
            return run_subprocess(command_name, config, *arguments)
        return run_in_process(command_name, config, *arguments)

    monkeypatch.setattr(runner, "_run_subprocess", run_arm_command)
    settings = {"testing.benchmarks": [f"custom={write_table(tmp_path / 'test_data', 9)}"]}
    arms = {
        "infused": {"seeds": [0, 1]},
        "plain": {"at_test": {"detection.in_testing": False}},
        "detector": {"run": existing_run, "settings": {"testing.answer_with": "detector"}},
    }
    user_log = write_lines(Path("runs/study/tensorboard/mine/events"), [])
    output = cli("study", "--config", write_study(recipe, arms=arms, baseline="plain", settings=settings))
    assert detected() == ["5.png", "6.png", "7.png", "8.png"]
    assert len(list(Path("runs").glob("*/adapter"))) == 2
    assert user_log.exists()

    rows = {row["Arm"]: row for row in read_csv_rows("runs/study/table.csv")}
    assert rows["detector"]["custom"] == "100.00"
    assert rows["detector"]["Aggregate"] == "1.000"
    assert rows["plain"]["Detection tokens"] == "0"
    assert "±" in rows["infused"]["custom"]
    assert "100.00" in output
    assert "| detector | 100.00 |" in Path("runs/study/table.md").read_text()
    assert rows["infused"]["Overlap"] == "custom: 5 training images excluded"
    plain_grades = json.loads(Path("runs/study/arms/plain/seed0/grades/custom.json").read_text())
    assert rows["plain"]["custom"] == f"{100 * fmean(plain_grades['credits'][14:]):.2f}"

    intervals = {(row["Arm"], row["Category"]): row for row in read_csv_rows("runs/study/intervals.csv")}
    assert float(intervals["detector", "count"]["95% low"]) > 0
    assert intervals["infused", "all"]["Seeds"] == "2"
    # The user's own run keeps its logs, and the run that the study trained does not appear.
    scalars = read_scalars("runs")
    trial_names = ["detector-seed0", "infused-seed0", "infused-seed1", "plain-seed0"]
    assert sorted(scalars) == [
        *(f"study/tensorboard/{name}" for name in trial_names),
        f"{Path(existing_run).name}/tensorboard",
    ]
    assert "train/loss" in scalars["study/tensorboard/plain-seed0"]
    hparams_rows = read_hparams_tab("runs/study").rows
    for arm, row in rows.items():
        assert f"{hparams_rows[f'runs/study/{arm}']['score/custom']:.2f}" == row["custom"].partition(" ")[0]

    # A finished study starts no subprocess.
    monkeypatch.setattr(runner, "_run_subprocess", None)
    assert cli("study", "--config", "study.yaml") == output


def test_shipped_studies_vary_the_same_settings_as_the_paper():
    trials = {trial.arm: trial for name in ("table_5", "table_11", "table_13") for trial in Study(name).trials}
    assert trials["tfi_7b"].fit_config is None
    assert trials["ftbi_7b"].fit_config.detection.objects.class_path.endswith("TransformersDetector")
    assert trials["ftbi_7b"].test_config.detection.objects.class_path.endswith("GroundingDino")
    assert list(trials["ftbi_7b_ocr"].test_config.detection.get_detector_configs()) == ["texts"]
    assert trials["ftbi_7b_ocr"].fit_config == trials["ftbi_7b_without"].fit_config
    assert trials["tuned_tfi"].fit_config.detection.in_training is False
    assert trials["tuned_tfi"].test_config.detection.in_testing is True


def test_an_invalid_arm_fails_before_any_arm_runs(cli, recipe):
    with pytest.raises(InputError, match="study.yaml, line 6: unknown setting training.epoch"):
        cli("study", "--config", write_study(recipe, arms={"good": {}, "bad": {"settings": {"training.epoch": 2}}}))
    assert not Path("runs").exists()


def test_arms_with_different_questions_are_not_compared(cli, untrained):
    cli("test", "--config", untrained, "--out", "full")
    cli("test", "--config", untrained, "--out", "subset", "--testing.limit", 4)
    assert json.loads(Path("subset/scores.json").read_text())["benchmarks"]["custom"]["partial"]
    with pytest.raises(InputError, match=r"(?s)different questions of custom \(14 and 11\).*only full: id 12"):
        Comparison({name: [RunDirectory(name)] for name in ("full", "subset")}, "full")


def test_the_table_4_score_appears_only_with_its_nine_benchmarks(cli, untrained, tmp_path):
    official_layouts.pope(tmp_path / "pope")
    cli("test", "--config", untrained, "--out", "tested", "--benchmark", "pope=pope")
    test = RunDirectory("tested")

    def build_table():
        return build_arms_table(Comparison({"arm": [test]}, "arm", True, published_rows=["FTBI-7B", "BLIP-2"]))

    assert build_table().header == ["Arm", "pope", "Aggregate", "Detection tokens"]
    assert build_table().rows[1] == ["FTBI-7B (the paper's)", "88.9", "", ""]

    # Record the paper's scores of another model, as a test server's would be.
    results = {}
    for name, score in TABLE_4["RBI-7B"].items():
        results[name] = test.results()["pope"] | {"benchmark": name, "score": score, "partial": False, "subtasks": [0]}
        test.update_part(f"test/{name}", **test.read_parts()["test/pope"])
    Path("tested/grades/pope.json").unlink()
    test.scores_path.write_text(json.dumps({"benchmarks": results}))
    assert build_table().header[-1] == "Table 4 score"
    assert [row[-1] for row in build_table().rows] == ["0.828", "0.863", ""]


def test_a_report_of_10000_questions_opens_offline_and_escapes_its_data(cli, untrained, table, page):
    html_category = "</script><img src=x onerror=document.title='ran'>"
    rows = [row | {"category": html_category} for row in read_lines(table)] * 715
    flags = ["--config", untrained, "--benchmark", f"custom={write_lines(table.with_name('many.jsonl'), rows)}"]
    cli("test", *flags, "--out", "run/tests/model", "--detection.in_testing", "false")
    cli("test", *flags, "--out", "run/tests/rules", "--testing.answer_with", "detector")
    page.goto(Path(cli("report", "run").strip()).absolute().as_uri())
    fixed_count = round(len(rows) * (100 - RunDirectory("run/tests/model").results()["custom"]["score"]) / 100)
    assert fixed_count > 9000
    assert page.inner_text("#page-status").startswith(f"{fixed_count} questions, page 1")
    assert page.locator("article").count() == 12
    assert page.locator("article .box").count() > 0
    assert page.locator("#category option").last.inner_text() == html_category
    assert page.title() == "run"
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")

    page.click("#next")
    assert "page 2" in page.inner_text("#page-status")
    assert page.locator("svg circle").count() == 2
    assert not page.errors
    assert all(url.startswith(("file:", "data:")) for url in page.requested)
    card = page.locator("article").first
    assert card.locator("dd").first.inner_text().startswith("images/")
    assert "Aggregate" not in page.inner_text("body")
    field_names = set(card.locator("dt").all_inner_texts())
    assert {"Detections", "Without detections", "With detections"} < field_names

    thumbnail = page.locator("article .image-frame:has(.box)").first
    thumbnail.click()
    assert thumbnail.bounding_box()["height"] < page.locator("dialog img").bounding_box()["height"] < 900
    assert page.locator("dialog .box").first.is_visible()
    page.get_by_label("Boxes").uncheck()
    assert not page.locator("dialog .box").first.is_visible()
