"""Scores and thresholds are attributed only to the weights and settings that produced them."""

import json
import shutil
from pathlib import Path

import official_layouts
import pytest
import yaml
from scenes import read_lines, write_lines
from study_helpers import write_study

from detinfuse.data.instructions import SHORT_ANSWER_INSTRUCTION
from detinfuse.inference.config_loader import load_config
from detinfuse.runs.directory import RunDirectory
from detinfuse.tools.studies.comparison import Comparison
from detinfuse.tools.studies.study import Study
from detinfuse.utils import InputError


def test_a_study_wide_detector_applies_to_every_arm_except_the_baseline():
    arms = {
        "base": {"recipe": "smolvlm_base.yaml"},
        "compact": {"recipe": "smolvlm_base.yaml", "settings": {"detection.format": "compact"}},
        "tfi": {"recipe": "smolvlm_tfi.yaml"},
        "plain": {},
    }
    study = Study(write_study("smolvlm_base.yaml", settings={"base": "owl_vit"}, arms=arms))
    class_paths = {
        trial.arm: [detector.class_path for detector in trial.test_config.detection.get_detector_configs().values()]
        for trial in study.trials
    }
    assert class_paths == dict.fromkeys(arms, ["detinfuse.detection.OwlVit"]) | {"base": []}


def test_baseline_scores_are_not_attributed_to_the_trained_run(cli, recipe, untrained):
    cli("fit", "--config", recipe, "--out", "run")
    baseline_flags = [
        ["--run", "run", "--testing.answer_with", "detector"],
        ["--run", "run", "--model.adapter", "null"],
    ]
    for flags in [*baseline_flags, ["--config", untrained]]:
        with pytest.raises(InputError, match="holds a trained model, but this test does not load its weights"):
            cli("test", *flags, "--out", "run")
    for flags in baseline_flags:
        cli("test", *flags)
    cli("export", "--run", "run", "--out", "exported")
    assert "It has not been tested" in Path("exported/README.md").read_text()
    cli("test", "--run", "run")
    names = sorted(name.partition(" (")[0] for name in Comparison.from_directory(Path("run")).arms)
    assert names == ["the detector alone", "the untrained model, with detections", "with detections"]


def test_a_runs_threshold_applies_to_moved_detector_files_but_not_to_other_files(cli, recipe, table):
    image_list = cli("prepare", table, "--list_images", "before").strip()
    results = write_lines(Path("before/results.json"), [[]])
    detector = {"class_path": "detinfuse.detection.CocoResults", "threshold": 0.7}
    detector["init_args"] = {"results": str(results), "images": image_list}
    cli("fit", "--config", recipe, "--detection.objects", json.dumps(detector), "--out", "run")
    cli("export", "--run", "run", "--out", "exported")
    Path("before").rename("after")
    Path("after/other.json").write_text("[ ]")

    def resolve_threshold(run, results_name):
        init_args = json.dumps({"results": f"after/{results_name}.json", "images": "after/images.json"})
        output = cli("test", "--run", run, "--detection.objects.init_args", init_args, "--print_config")
        return yaml.safe_load(output)["detection"]["objects"]["threshold"]

    for run in ("run", "exported"):
        assert resolve_threshold(run, "results") == 0.7
        assert resolve_threshold(run, "other") is None


def test_the_default_run_of_test_is_never_a_study_arm(cli, recipe):
    cli("fit", "--config", recipe, "--seed", 1, "--reuse", "runs")
    with pytest.raises(InputError, match="all arms of studies"):
        cli("test")
    user_run = cli("fit", "--config", recipe).strip()
    for flags in ([], ["--detection.in_training", "false"], ["--seed", 1]):
        cli("fit", "--config", recipe, *flags, "--reuse", "runs")
    assert yaml.safe_load(cli("test", "--print_config"))["model"]["adapter"] == user_run


def test_different_tables_and_scorer_versions_get_separate_columns(cli, untrained, table, page):
    shorter_table = write_lines(table.with_name("other.jsonl"), read_lines(table)[:5])
    for name, path in {"a": table, "b": shorter_table}.items():
        for in_testing in ("true", "false"):
            flags = ["--benchmark", f"custom={path}", "--detection.in_testing", in_testing]
            cli("test", "--config", untrained, *flags, "--out", f"run/tests/{name}-{in_testing}")
    shutil.copytree("run/tests/a-true", "run/tests/old")
    scores = json.loads(Path("run/tests/old/scores.json").read_text())
    scores["benchmarks"]["custom"].pop("scorer", None)
    Path("run/tests/old/scores.json").write_text(json.dumps(scores))
    compared_scores = [
        score for score in Comparison.from_directory(Path("run")).arm_scores if score.interval and not score.category
    ]
    assert [(score.arm, score.label) for score in compared_scores] == [
        ("with detections (a-true)", "custom"),
        ("with detections (b-true)", "custom (2)"),
    ]
    page.goto(Path(cli("report", "run").strip()).absolute().as_uri())
    assert not page.errors and "custom (3)" in page.inner_text("table")
    with pytest.raises(InputError, match="have the scorer versions"):
        Comparison({name: [RunDirectory(f"run/tests/{name}")] for name in ("a-true", "old")}, "old")


def get_threshold(run, settings=None):
    return load_config([], run, settings).detection.objects.threshold


@pytest.mark.parametrize("in_training", ["true", "false"])
def test_a_runs_threshold_is_dropped_when_the_file_at_its_detectors_path_changes(cli, recipe, table, in_training):
    image_list = cli("prepare", table, "--list_images", "listing").strip()
    results = write_lines(Path("listing/results.json"), [[]])
    detector = {"class_path": "detinfuse.detection.CocoResults", "threshold": 0.7}
    detector["init_args"] = {"results": str(results), "images": image_list}
    flags = ["--detection.objects", json.dumps(detector), "--detection.in_training", in_training]
    cli("fit", "--config", recipe, *flags, "--out", "run")
    assert get_threshold("run") == 0.7
    results.write_text("[ ]")
    assert get_threshold("run") is None
    assert get_threshold("run", {"detection.objects.threshold": 0.7}) == 0.7


def refit_detector(cli):
    """Copy the runs of format 2, and train another detector into `detector`. Return its threshold."""
    fixtures = Path(__file__).parents[1] / "fixtures"
    shutil.copytree(fixtures / "format_2", ".", dirs_exist_ok=True)
    shutil.copytree(fixtures / "format_1/llava", "llava")
    shutil.copytree(fixtures / "format_1_dvdet/owl_vit", "owl_vit")
    assert get_threshold("finished") == 0.5
    shutil.rmtree("detector")
    flags = ["--training.epochs", 1, "--detection.objects.threshold", 0.35]
    cli("fit", "--config", "detector_recipe.yaml", *flags, "--out", "detector")
    return yaml.safe_load(Path("detector/detector.yaml").read_text())["detection"]["objects"]["threshold"]


def test_a_refitted_detector_is_used_and_exported_with_its_new_threshold(cli):
    new_threshold = refit_detector(cli)
    assert new_threshold != 0.5
    cli("export", "--run", "finished", "--out", "exported")
    assert get_threshold("exported") == new_threshold
    assert "It has not been tested" in Path("exported/README.md").read_text()
    cli("test", "--run", "finished")
    cli("export", "--run", "finished", "--out", "retested")
    [score_row] = [line for line in Path("retested/README.md").read_text().splitlines() if line.startswith("| custom")]
    assert f"above {new_threshold}" in score_row


@pytest.mark.parametrize("benchmark", ["mme", "textvqa"])
def test_predictions_record_the_models_instruction_and_still_resume_and_score(cli, untrained, benchmark):
    getattr(official_layouts, benchmark)(Path("benchmark").absolute())
    spec = f"{benchmark}=benchmark"
    command = ["test", "--config", untrained, "--benchmark", spec, "--model.short_instruction", "Be brief."]
    cli(*command, "--out", "tested")
    path = Path(f"tested/predictions/{benchmark}.jsonl")
    records = read_lines(path)
    assert all(
        record["prompt"].endswith("\nBe brief.") and SHORT_ANSWER_INSTRUCTION not in record["prompt"]
        for record in records
    )
    score = json.loads(cli("score", spec, "--predictions", path, "--json"))["score"]
    assert score == RunDirectory("tested").results()[benchmark]["score"]

    # A test of format 2 that stopped after one answer. The changed text shows that it is not generated again.
    records[0]["text"] = "kept"
    old_record = records[0] | {"prompt": records[0]["prompt"].replace("Be brief.", SHORT_ANSWER_INSTRUCTION)}
    del old_record["short_instruction"]
    write_lines(path, [old_record])
    cli(*command, "--out", "tested")
    fields = ("prompt", "short_instruction", "text")
    assert [[record[field] for field in fields] for record in read_lines(path)] == [
        [record[field] for field in fields] for record in records
    ]
