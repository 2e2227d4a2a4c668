"""Runs, an export and a cache that format 2 wrote: each loads completely, and a stopped run resumes."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from scenes import read_lines
from training_helpers import assert_same_weights

from detinfuse import Assistant
from detinfuse.detection.dvdet.fine_tuned_model import FineTunedModel
from detinfuse.models.families.llava import Llava
from detinfuse.runs.directory import RunDirectory

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def _copy_fixtures(tmp_path):
    shutil.copytree(FIXTURES / "format_2", tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format_1/llava", tmp_path / "llava")
    shutil.copytree(FIXTURES / "format_1_dvdet/owl_vit", tmp_path / "owl_vit")


def read_answers(run_directory):
    fields = ("image", "text", "answered_by", "detections")
    records = read_lines(Path(run_directory, "predictions/custom.jsonl"))
    return [{field: record[field] for field in fields} for record in records]


def assert_recorded_answers(run_directory):
    assert read_answers(run_directory) == read_answers(FIXTURES / "format_2/finished")


def read_checkpoint(run_directory):
    return torch.load(Path(run_directory, "checkpoints/training.ckpt"))


def test_a_finished_run_gives_its_recorded_answers_from_its_cache(cli, monkeypatch):
    monkeypatch.setattr(FineTunedModel, "detect", None)
    monkeypatch.setattr(Llava, "encode_images", None)
    cli("test", "--run", "finished", "--out", "retested")
    assert_recorded_answers("retested")
    assert Path(cli("report", "finished").strip()).exists()


@pytest.mark.parametrize("directory", ["finished/adapter", "export"])
def test_an_arbiter_loads_every_learned_field(directory):
    expected = json.loads(Path(directory, "arbiter.json").read_text())
    assert all(expected.values())
    assistant = Assistant.from_run(directory.removesuffix("/adapter"))
    # The classes load only if the stored detector key is that of the run's detector.
    assert sorted(assistant.prompt_builder.known_classes) == expected.pop("classes")
    assert expected.pop("detector")
    defaults = {"reads_evidence": False, "calibration": {}}
    assert json.loads(json.dumps(assistant.predictor.arbiter.as_dict())) == expected | defaults


def test_finished_fits_and_tests_are_not_repeated(cli, rates):
    predictions = {path: path.read_bytes() for path in Path().glob("*/predictions/*")}
    cli("fit", "--config", "detector_recipe.yaml", "--out", "detector")
    cli("test", "--run", "detector", "--out", "detector")
    cli("fit", "--config", "recipe.yaml", "--config", "detector/detector.yaml", "--out", "finished")
    cli("test", "--run", "finished", "--out", "finished")
    assert rates == []
    assert {path: path.read_bytes() for path in Path().glob("*/predictions/*")} == predictions
    assert RunDirectory("finished").results()["custom"]["score"] == pytest.approx(100 * 19 / 32)


def test_a_test_with_outdated_arbiter_rules_is_not_reused_by_default(cli):
    manifest = json.loads(Path("finished/run.json").read_text())
    del manifest["parts"]["fit"]
    outdated_test = Path("finished/tests/custom-0")
    shutil.copytree("finished/predictions", outdated_test / "predictions")
    (outdated_test / "run.json").write_text(json.dumps(manifest))
    cli("test", "--run", "finished")
    [new_test] = set(Path("finished/tests").iterdir()) - {outdated_test}
    assert all("confidence" in record for record in read_lines(new_test / "predictions/custom.jsonl"))


def test_an_export_gives_the_recorded_answers_without_its_runs_models_and_cache(cli):
    for directory in ("finished", "detector", "llava", "owl_vit", "cache"):
        shutil.rmtree(directory)
    cli("test", "--run", "export", "--benchmark", "custom=test_questions.jsonl", "--out", "retested")
    assert_recorded_answers("retested")


def test_a_trained_detector_gives_its_recorded_boxes(cli):
    shutil.rmtree("cache/store-v1/detections")
    cli("test", "--run", "detector", "--out", "retested")
    actual_records = read_lines(Path("retested/predictions/boxes.jsonl"))
    expected_records = read_lines(Path("detector/predictions/boxes.jsonl"))
    assert len(expected_records) == 4
    for actual, expected in zip(actual_records, expected_records, strict=True):
        assert len(actual["objects"]) == len(expected["objects"]) > 0
        for detection in expected["objects"]:
            # Detections with nearly equal scores may be in another order on another processor.
            tolerant_fields = {field: pytest.approx(detection[field], abs=1e-3) for field in ("score", "box")}
            assert detection | tolerant_fields in actual["objects"]
    assert RunDirectory("retested").results()["boxes"]["threshold"] == 0.5


def test_a_stopped_run_resumes_to_the_weights_of_an_uninterrupted_one(cli, rates):
    cli("fit", "--config", "recipe.yaml", "--config", "detector/detector.yaml", "--out", "stopped")
    assert len(rates) == 48 - 40
    assert_same_weights("finished", "stopped", tolerance=1e-4)
    assert list(json.loads(Path("stopped/scores.json").read_text())["validation"]) == ["20", "40"]
    # The resumed run learns its arbiter with the current rules, so it is compared with a new run, not the fixture.
    cli("fit", "--config", "recipe.yaml", "--config", "detector/detector.yaml", "--out", "uninterrupted")
    for run in ("stopped", "uninterrupted"):
        cli("test", "--run", run, "--out", f"test_of_{run}")
    assert read_answers("test_of_stopped") == read_answers("test_of_uninterrupted")


def test_a_stopped_detector_resumes_to_the_weights_of_an_uninterrupted_one(cli, rates):
    cli("fit", "--config", "detector_recipe.yaml", "--out", "stopped_detector")
    assert len(rates) == 8 - 5
    resumed, uninterrupted = (read_checkpoint(run)["state_dict"] for run in ("stopped_detector", "detector"))
    torch.testing.assert_close(resumed, uninterrupted, atol=1e-4, rtol=0)
    # The best weights are those of step 4, so they show that the callback's state was restored.
    resumed, uninterrupted = (
        safetensors.torch.load_file(RunDirectory(run).dvdet_weights_path) for run in ("stopped_detector", "detector")
    )
    torch.testing.assert_close(resumed, uninterrupted, atol=1e-6, rtol=0)
