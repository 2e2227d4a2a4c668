"""Run directories: resuming, rejecting a changed identity, locking, and loading an untrusted run."""

import json
import pickle
import shutil
import signal
from pathlib import Path

import pytest
import yaml
from scenes import draw_scene, read_lines
from training_helpers import assert_same_weights

from detinfuse.models.builder import ModelBuilder
from detinfuse.runs import directory
from detinfuse.utils import InputError


def read_files(run_directory):
    paths = Path(run_directory).rglob("*")
    return {path: path.read_bytes() for path in paths if path.is_file() and "tensorboard" not in path.parts}


def test_without_arguments_the_latest_run_is_tested_in_a_new_directory(cli, recipe, table):
    older_run, newer_run = (Path(cli("fit", "--config", recipe, "--seed", seed).strip()) for seed in (1, 2))
    cli("test")
    cli("test", "--detection.in_testing", "false")
    assert not (older_run / "tests").exists()
    has_detections = [
        any(record["detections"] for record in read_lines(path))
        for path in newer_run.glob("tests/*/predictions/custom.jsonl")
    ]
    assert sorted(has_detections) == [False, True]
    assert yaml.safe_load((newer_run / "config.yaml").read_text())["model"]["revision"]
    with pytest.raises(InputError, match="This recipe trains a model"):
        cli("test", "--config", recipe)


def test_the_shipped_samples_are_the_default_benchmark_only_after_training_on_them(cli, model, table):
    flags = ["--model.name", model("llava"), "--detection.objects", "null", "--trainer.max_steps", 1]
    cli("fit", "--config", "quickstart.yaml", *flags)
    assert "custom:samples=" in cli("test", "--print_config")
    cli("fit", "--config", "quickstart.yaml", *flags, "--train", table)
    for command in ("test", "compare"):
        with pytest.raises(InputError, match="There is nothing to test.*--benchmark custom=PATH"):
            cli(command)


def test_a_finished_run_is_not_repeated_and_a_changed_identity_is_rejected(cli, recipe, table, monkeypatch):
    cli("fit", "--config", recipe, "--out", "run")
    cli("test", "--run", "run", "--out", "run")
    original_files = read_files("run")
    monkeypatch.setattr(ModelBuilder, "build_model", None)
    cli("fit", "--config", recipe, "--out", "run", "--training.micro_batch_tokens", 64)
    cli("test", "--run", "run", "--out", "run")
    with pytest.raises(InputError, match="training.lora_lr: was 0.01, is now 0.02"):
        cli("fit", "--config", recipe, "--out", "run", "--training.lora_lr", 0.02)
    with pytest.raises(InputError, match="detection.objects.threshold: was 0.5, is now 0.9"):
        cli("test", "--run", "run", "--out", "run", "--detection.objects.threshold", 0.9)
    draw_scene(table.parent / "images/1.png", 9)
    for command in (["fit", "--config", recipe], ["test", "--run", "run"]):
        with pytest.raises(InputError, match="images: was"):
            cli(*command, "--out", "run")
    assert read_files("run") == original_files


def test_a_directory_with_the_users_config_is_rejected(cli, untrained):
    Path("config.yaml").write_text("mine")
    with pytest.raises(InputError, match="already holds files that this command would overwrite"):
        cli("test", "--config", untrained, "--out", ".")
    assert Path("config.yaml").read_text() == "mine"


def test_a_test_resumes_from_a_truncated_predictions_file(cli, untrained):
    cli("test", "--config", untrained, "--out", "out")
    predictions_path = Path("out/predictions/custom.jsonl")
    expected_records = read_lines(predictions_path)
    expected_scores = Path("out/scores.json").read_text()
    # The modified answer survives only if the saved answers are not generated again.
    expected_records[0]["text"] += "?"
    lines = [json.dumps(record) + "\n" for record in expected_records]
    predictions_path.write_text("".join(lines[:5]) + lines[5][:30])
    predictions_path.with_name("custom.jsonl.rank3").write_text(lines[-1])
    cli("test", "--config", untrained, "--out", "out")
    actual_records = read_lines(predictions_path)
    assert [record["text"] for record in actual_records] == [record["text"] for record in expected_records]
    assert Path("out/scores.json").read_text() == expected_scores
    assert list(predictions_path.parent.iterdir()) == [predictions_path]


def test_a_locked_directory_is_rejected(cli, untrained, monkeypatch):
    monkeypatch.setattr(directory, "LOCK_TIMEOUT_SECONDS", 0)
    with directory.RunDirectory("out").acquire_lock(), pytest.raises(InputError, match="another command is writing"):
        cli("test", "--config", untrained, "--out", "out")


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_an_untrusted_run_executes_no_code(cli, recipe, table, monkeypatch):
    cli("fit", "--config", recipe, "--out", "run")
    Path("payload.py").write_text("open('ran', 'w')\n")
    original_values = yaml.safe_load(Path("run/config.yaml").read_text())

    def ask_with_config(changes, *flags):
        Path("run/config.yaml").write_text(yaml.safe_dump(original_values | changes))
        return cli("ask", table.parent / "images/1.png", "What?", "--run", "run", *flags)

    def with_detector(class_path, **arguments):
        return {
            "detection": original_values["detection"] | {"objects": {"class_path": class_path, "init_args": arguments}}
        }

    with pytest.raises(InputError, match="a class outside detinfuse.*--detection.objects.class_path payload.Detector"):
        ask_with_config(with_detector("payload.Detector"))
    with pytest.raises(InputError, match="YOLO weights, which are a pickle"):
        ask_with_config(with_detector("detinfuse.detection.Yolo", weights="run/untrusted.pt"))
    monkeypatch.setenv("SECRET", "private")
    with pytest.raises(InputError, match=r"\$\{oc.env:SECRET\}"):
        ask_with_config({"model": original_values["model"] | {"name": "${oc.env:SECRET}"}})
    machine_settings = {
        "trainer": {"callbacks": [{"class_path": "payload.Callback"}]},
        "model": original_values["model"] | {"endpoint": {"url": "http://127.0.0.1:1"}},
    }
    assert ask_with_config(machine_settings) == ask_with_config({})
    Path("run/config.yaml").write_text(yaml.safe_dump(original_values | machine_settings))
    cli("test", "--run", "run")

    # With another store, as on another machine, the user's detector must be named again.
    monkeypatch.setenv("DETINFUSE_CACHE", "another")
    with pytest.raises(InputError, match="a class outside detinfuse"):
        ask_with_config({})
    assert "red square" in ask_with_config({}, "--detection.objects.class_path", "colour_detector.ColourDetector")

    Path("run/checkpoints/training.ckpt").write_bytes(pickle.dumps(Payload(), 2))
    directory.RunDirectory("run").update_part("fit", finished=False)
    with pytest.raises(InputError, match="not plain tensors"):
        cli("fit", "--config", recipe, "--out", "run")
    assert not Path("ran").exists()


@pytest.mark.slow
def test_with_its_models_cached_the_quickstart_opens_no_connection(cli, offline):
    offline("HuggingFaceTB/SmolVLM-256M-Instruct", "facebook/detr-resnet-50")
    detector_size = "{shortest_edge: 400, longest_edge: 800}"
    output = cli("quickstart", "--trainer.max_steps", 1, "--detection.objects.init_args.size", detector_size)
    assert "1 cup:{[0.4" in output
    assert "not a measurement" in output
    count_row = next(line for line in output.splitlines() if "How many cups" in line)
    assert count_row.replace(".", "").split()[-3:] == ["1", "1", "1"]


def test_a_run_and_a_store_of_format_1_load_and_resume(cli, detected, monkeypatch, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1", tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("DETINFUSE_CACHE", "cache")
    # The run's detector reads a results file. With its `load` disabled, the boxes must come from the store.
    monkeypatch.setattr("detinfuse.detection.CocoResults.load", None)
    cli("test", "--run", "finished", "--out", "retested")
    actual = read_lines(Path("retested/predictions/custom.jsonl"))
    expected = read_lines(Path("finished/predictions/custom.jsonl"))
    assert [record | {"path": ""} for record in actual] == [record | {"path": ""} for record in expected]
    cli("fit", "--config", "recipe.yaml", "--out", "stopped")
    assert_same_weights("finished", "stopped", tolerance=1e-2)
    assert Path(cli("report", "finished").strip()).exists()


def test_sigterm_exits_with_an_error_and_saves_no_adapter(cli, recipe, before_step):
    before_step(lambda module: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit) as exit_info:
        cli("fit", "--config", recipe, "--out", "run")
    assert "Stopped by SIGTERM" in exit_info.value.code
    assert not Path("run/adapter").exists()


def test_a_fit_with_other_test_settings_gets_a_new_directory_unless_it_reuses_runs(cli, recipe):
    first_run = cli("fit", "--config", recipe)
    flags = ["--config", recipe, "--detection.in_testing", "false"]
    assert cli("fit", *flags, "--reuse", "runs") == first_run
    assert cli("fit", *flags) != first_run
