"""Trainer flags that stand for settings, the limits on validation and test, and loggers."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from torch.optim.optimizer import register_optimizer_step_pre_hook

from detinfuse import InputError, load_config
from detinfuse.runs.directory import RunDirectory
from detinfuse.utils.nested import replace_nested


@pytest.mark.parametrize(
    ("recipe_name", "flags", "settings"),
    [
        ("quickstart", {"trainer.max_epochs": 2}, {"training.epochs": 2}),
        ("quickstart", {"trainer.max_epochs": 2, "training.epochs": "2"}, {"training.epochs": 2}),
        ("small_rbi", {"trainer.max_epochs": 2}, {"pretraining.epochs": 2, "training.epochs": 2}),
        ("smolvlm_tfi", {"trainer.max_epochs": 2, "trainer.gradient_clip_val": 1}, {}),
        ("quickstart", {"trainer.precision": 32}, {"model.precision": "fp32"}),
        ("quickstart", {"trainer.precision": "bf16-mixed"}, {"model.precision": "bf16"}),
        (
            "own_detector",
            {"trainer.precision": "32-true"},
            {"model.precision": "fp32", "dvdet.heads.precision": "fp32"},
        ),
        ("quickstart", {"trainer.gradient_clip_val": 0.5}, {"training.max_grad_norm": 0.5}),
        ("quickstart", {"trainer.gradient_clip_val": 0}, {"training.max_grad_norm": None}),
    ],
)
def test_a_flag_gives_the_config_of_its_setting(recipe_name, flags, settings):
    assert load_config(recipe_name, settings=flags) == load_config(recipe_name, settings=settings)


def test_a_later_setting_overrides_an_earlier_flag():
    Path("mine.yaml").write_text("base: quickstart\ntrainer: {max_epochs: 2}\n")
    assert load_config("mine.yaml", settings={"training.epochs": 3}).training.epochs == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trainer.max_epochs": 2, "training.epochs": 3}, "trainer.max_epochs is 2, but training.epochs is 3"),
        ({"trainer.precision": 32, "model.precision": "bf16"}, "trainer.precision is 32, but model.precision is bf16"),
        (
            {"trainer.gradient_clip_val": 2, "training.max_grad_norm": 3},
            "trainer.gradient_clip_val is 2, but training.max_grad_norm is 3",
        ),
        ({"trainer.limit_test_batches": 2, "testing.limit": 3}, "limit_test_batches is 2, but testing.limit is 3"),
        (
            {"trainer.limit_val_batches": 0, "training.keep_best": True, "training.validation": ["pope"]},
            "trainer.limit_val_batches 0 disables the validation that training.keep_best needs",
        ),
        ({"trainer.max_epochs": 0}, "trainer.max_epochs, which sets training.epochs.*greater than 0"),
        ({"trainer.precision": "16-mixed"}, "trainer.precision 16-mixed is not supported"),
        ({"trainer.gradient_clip_algorithm": "value"}, "supports only norm"),
        ({"trainer.limit_val_batches": 1.5}, "must be a count or a fraction"),
        ({"trainer.limit_val_batches": "all"}, "must be a count or a fraction"),
        ({"ckpt_path": "last.ckpt", "training": None}, "ckpt_path is only for `fit` and `validate`"),
    ],
)
def test_a_conflict_names_both_settings(settings, message):
    with pytest.raises(InputError, match=message):
        load_config("quickstart", settings=settings)


@pytest.mark.parametrize("clip_value", [0.001, 0])
def test_the_flags_set_the_step_count_and_the_clipping(cli, recipe, clip_value):
    norms = []

    def record_norm(optimizer, *_):
        norms.append(float(torch.nn.utils.get_total_norm([item.grad for item in optimizer.param_groups[0]["params"]])))

    flags = ["--trainer.gradient_clip_val", clip_value, "--trainer.gradient_clip_algorithm", "norm"]
    with register_optimizer_step_pre_hook(record_norm):
        cli(
            "fit",
            "--config",
            recipe,
            "--trainer.max_epochs",
            2,
            *flags,
            "--trainer.logger",
            "CSVLogger",
            "--out",
            "run",
        )
    with next(Path("run").rglob("metrics.csv")).open() as file:
        unclipped_norms = [float(row["train/gradient_norm"]) for row in csv.DictReader(file) if row["train/loss"]]
    assert len(norms) == 8 and min(unclipped_norms) > 0.002
    assert norms == pytest.approx([clip_value] * 8 if clip_value else unclipped_norms, rel=1e-3)


@pytest.mark.parametrize(("limit", "question_count"), [(1, 2), (0.4, 6), (1.0, 14)])
def test_a_limited_test_is_partial_and_is_not_reused_as_a_complete_one(cli, untrained, limit, question_count):
    output = cli("test", "--config", untrained, "--trainer.limit_test_batches", limit, "--out", "tested")
    result = RunDirectory("tested").results()["custom"]
    assert result["n"] == question_count
    assert bool(result.get("partial")) == ("partial" in output) == (question_count < 14)
    if question_count < 14:
        with pytest.raises(InputError, match=f"n: was {question_count}, is now 14"):
            cli("test", "--config", untrained, "--out", "tested")


def test_the_validation_limit_applies_only_to_validation(cli, recipe, table, rates):
    fit = ["fit", "--config", recipe, "--training.validation", f"[custom={table}]"]
    cli(*fit, "--trainer.limit_val_batches", 2, "--trainer.limit_test_batches", 1, "--out", "run")
    result = RunDirectory("run").results()["custom"]
    assert len(rates) == 4 and result["n"] == 6 and result["partial"]
    cli("test", "--run", "run", "--out", "tested")
    assert RunDirectory("tested").results()["custom"]["n"] == 14
    cli(*fit, "--trainer.limit_val_batches", 0, "--out", "unvalidated")
    assert RunDirectory("unvalidated").is_finished("fit") and RunDirectory("unvalidated").results() == {}


def make_logger_flag(class_name, **init_args):
    return [
        "--trainer.logger",
        json.dumps({"class_path": f"lightning.pytorch.loggers.{class_name}", "init_args": init_args}),
    ]


def test_a_test_uses_the_logger_of_its_run_and_keeps_the_training_log(cli, recipe):
    cli("fit", "--config", recipe, *make_logger_flag("CSVLogger", save_dir="logs", name="", version=0), "--out", "run")
    cli("test", "--run", "run", "--out", "tested")
    assert "train/loss" in Path("logs/version_0/metrics.csv").read_text()
    assert "test/custom" in Path("logs/version_1/metrics.csv").read_text()
    assert list(Path().rglob("events.out.*")) == []
    cli("test", "--run", "run", "--out", "overridden", "--trainer.logger", "true")
    assert list(Path("overridden").rglob("events.out.*"))


def test_the_logger_of_another_user_cannot_name_a_class_or_a_directory(cli, trained_run, monkeypatch):
    warnings = []
    monkeypatch.setattr("detinfuse.runs.saved_logger.logger.warning", warnings.append)
    config_path = trained_run / "config.yaml"
    loggers = [{"class_path": "absent.Logger"}, {"class_path": "CSVLogger", "init_args": {"save_dir": "elsewhere"}}]
    config_path.write_text(
        yaml.safe_dump(replace_nested(yaml.safe_load(config_path.read_text()), {"trainer.logger": loggers}))
    )
    cli("test", "--run", trained_run, "--out", "tested")
    assert "test/custom" in next(Path("tested").rglob("metrics.csv")).read_text()
    assert not Path("elsewhere").exists()
    assert len(warnings) == 1 and "'absent.Logger' is not used" in warnings[0]


def test_mlflow_receives_the_metrics_without_a_connection(cli, recipe, offline, monkeypatch, tmp_path):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    offline()
    uri = (tmp_path / "mlruns").as_uri()
    cli("fit", "--config", recipe, *make_logger_flag("MLFlowLogger", tracking_uri=uri), "--out", "run")
    cli("test", "--run", "run", "--out", "tested")
    client = mlflow.MlflowClient(uri)
    experiment_id = client.get_experiment_by_name("lightning_logs").experiment_id
    fit_run, test_run = client.search_runs([experiment_id], order_by=["start_time"])
    assert len(client.get_metric_history(fit_run.info.run_id, "train/loss")) == 4
    assert "test/custom.count" in test_run.data.metrics and fit_run.data.params["training.lora_lr"] == "0.01"
    assert test_run.data.metrics["test/custom"] == pytest.approx(RunDirectory("tested").results()["custom"]["score"])


@pytest.mark.slow
def test_importing_the_package_disables_the_telemetry_of_mlflow():
    pytest.importorskip("mlflow")
    # MLflow also disables it under pytest and in CI, which it detects through environment variables.
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH")}
    code = "import detinfuse, mlflow.telemetry.utils as utils; assert utils.is_telemetry_disabled()"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
