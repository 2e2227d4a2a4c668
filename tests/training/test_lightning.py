"""Lightning's callbacks and Trainer flags under `fit` and `test`, and the installed package in a user's program."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from environment import ROOT
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_helpers import assert_same_weights, compute_learning_rates, load_adapter_weights, stop_at

import detinfuse
from detinfuse.inference.evaluator import Evaluator
from detinfuse.runs.directory import RunDirectory
from detinfuse.utils import InputError


def read_logged_scalars(run, tag):
    return {event.step: event.value for event in EventAccumulator(f"{run}/tensorboard").Reload().Scalars(tag)}


def make_callback_setting(class_name, **arguments):
    return {"class_path": f"lightning.pytorch.callbacks.{class_name}", "init_args": arguments}


@pytest.fixture
def validation_flags(recipe, table, monkeypatch):
    """Flags for five epochs of four steps. The validation score peaks after the second epoch, at step 8."""
    compute_results = Evaluator.compute_results
    validation_steps = []

    def compute_peaked_results(evaluator):
        score = 50.0 - abs(validation_steps[-1] - 8)
        return {label: result | {"score": score} for label, result in compute_results(evaluator).items()}

    monkeypatch.setattr(Evaluator, "compute_results", compute_peaked_results)
    monkeypatch.setattr(
        "detinfuse.callbacks.throughput.Throughput.on_validation_start",
        lambda _, trainer, __: validation_steps.append(trainer.global_step),
    )
    settings = {"epochs": 5, "checkpoint_steps": 1, "validation": [f"custom={table}"]}
    Path("validation.yaml").write_text(yaml.safe_dump({"base": str(recipe), "training": settings}))
    return ["--config", "validation.yaml"]


def test_early_stopping_and_model_checkpoint_follow_the_score_also_after_a_kill(cli, validation_flags, before_step):
    monitor_arguments = {"monitor": "val/custom", "mode": "max"}
    callbacks = [
        make_callback_setting("EarlyStopping", patience=2, **monitor_arguments),
        make_callback_setting("ModelCheckpoint", filename="{step}", **monitor_arguments),
    ]
    Path("stopping.yaml").write_text(yaml.safe_dump({"trainer": {"callbacks": callbacks}}))
    fit = ["fit", *validation_flags, "--config", "stopping.yaml"]
    cli(*fit, "--out", "run")
    assert list(read_logged_scalars("run", "val/custom").values()) == [46, 50, 46, 42]
    assert len(read_logged_scalars("run", "val/custom/count")) == 4
    assert [path.name for path in Path("run").rglob("step=*.ckpt")] == ["step=8.ckpt"]
    assert RunDirectory("run").is_finished("fit") and RunDirectory("run").read_parts()["fit"]["training"]["step"] == 16
    before_step(stop_at(13))
    with pytest.raises(InputError, match="stopped by the test"):
        cli(*fit, "--out", "resumed")
    before_step(lambda module: None)
    cli(*fit, "--out", "resumed")
    assert_same_weights("run", "resumed")
    with pytest.raises(InputError, match="callbacks: was"):
        cli("fit", *validation_flags, "--out", "run")


def test_keep_best_ends_with_the_weights_with_the_best_validation_score(cli, validation_flags, before_step):
    weights_by_step = {}
    name = "model.language_model.layers.0.mlp.up_proj.lora_B"
    before_step(
        lambda module: weights_by_step.update(
            {module.global_step: module.vlm.network.get_submodule(name)["default"].weight.clone()}
        )
    )
    cli("fit", *validation_flags, "--training.keep_best", "true", "--out", "run")
    assert (
        torch.equal(load_adapter_weights("run")[f"base_model.model.{name}.weight"], weights_by_step[8])
        and len(weights_by_step) == 20
    )
    assert RunDirectory("run").results()["custom"]["step"] == 8
    before_step(stop_at(13))
    with pytest.raises(InputError, match="stopped by the test"):
        cli("fit", *validation_flags, "--training.keep_best", "true", "--out", "resumed")
    before_step(lambda module: None)
    cli("fit", *validation_flags, "--training.keep_best", "true", "--out", shutil.move("resumed", "moved"))
    assert_same_weights("run", "moved")


def test_a_run_stopped_at_every_step_equals_an_uninterrupted_one(cli, recipe, table, before_step):
    fit = ["fit", "--config", recipe, "--training.epochs", 3, "--training.batch_size", 7]
    fit += ["--training.checkpoint_steps", 1, "--training.validation", f"[custom={table}]"]
    cli(*fit, "--out", "uninterrupted")
    for step in range(1, 6):
        before_step(stop_at(step))
        with pytest.raises(InputError, match="stopped by the test"):
            cli(*fit, "--out", "resumed")
    before_step(lambda module: None)
    cli(*fit, "--out", "resumed")
    assert_same_weights("uninterrupted", "resumed")
    assert Path("resumed/scores.json").read_text() == Path("uninterrupted/scores.json").read_text()


def test_the_learning_rate_monitor_and_the_logging_interval(cli, recipe):
    flags = [
        "--trainer.callbacks",
        json.dumps([make_callback_setting("LearningRateMonitor")]),
        "--trainer.log_every_n_steps",
        2,
    ]
    cli("fit", "--config", recipe, "--training.epochs", 2, *flags, "--trainer.max_steps", -1, "--out", "run")
    assert list(read_logged_scalars("run", "train/loss")) == [1, 3, 5, 7]
    assert list(read_logged_scalars("run", "lr-AdamW/lora").values()) == pytest.approx(
        compute_learning_rates(0.01, 1, 8)[1::2]
    )
    cli("test", "--run", "run", "--out", "tested")
    assert read_logged_scalars("tested", "test/custom") == {
        0: pytest.approx(RunDirectory("tested").results()["custom"]["score"])
    }


def test_fast_dev_run_takes_its_steps_and_saves_nothing(cli, validation_flags, untrained, rates):
    cli("fit", *validation_flags, "--trainer.fast_dev_run", 2)
    cli("test", "--config", untrained, "--trainer.fast_dev_run", "true")
    assert len(rates) == 2 and not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "step_count"),
    [
        (["--trainer.max_steps", 10], 4),
        (["--trainer.max_steps", 5, "--training.epochs", 2], 5),
        (["--trainer.max_steps", 10, "--trainer.min_steps", 5], 8),
    ],
)
def test_training_ends_at_max_steps_or_its_epochs_whichever_is_first(cli, recipe, rates, flags, step_count):
    cli("fit", "--config", recipe, *flags)
    assert rates == pytest.approx(compute_learning_rates(0.01, 1, step_count))


@pytest.mark.parametrize("out_flags", [[], ["--out", "runs/stopped"]], ids=["without_out", "with_out"])
def test_a_stored_run_with_more_steps_than_its_epochs_resumes(cli, recipe, rates, before_step, out_flags):
    fit = ["fit", "--config", recipe, "--trainer.max_steps", 6, "--training.checkpoint_steps", 1, *out_flags]
    before_step(stop_at(2))
    # Earlier releases took `max_steps` steps in every run.
    fixed_step_count = mock.patch("detinfuse.training.fit.compute_step_count", return_value=6)
    with fixed_step_count, pytest.raises(InputError, match="by the test"):
        cli(*fit)
    before_step(lambda module: None)
    rates.clear()
    cli(*fit)
    assert rates == pytest.approx(compute_learning_rates(0.01, 1, 6)[2:])


def test_a_time_limit_leaves_the_run_unfinished(cli, recipe):
    with pytest.raises(InputError, match="Stopped at step [01] of 4"):
        cli("fit", "--config", recipe, "--out", "run", "--trainer.max_time", "{seconds: 0}")
    cli("fit", "--config", recipe, "--out", "run")
    cli("fit", "--config", recipe, "--out", "uninterrupted")
    assert_same_weights("run", "uninterrupted")


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("strategy", "ddp_spawn", "each rank must be a process"),
        ("precision", "16-mixed", "Set 32-true or bf16-mixed"),
        ("limit_train_batches", 2, "Set trainer.max_steps"),
        ("max_stepps", 2, "max_stepps"),
        ("max_steps", 0, "nothing would train"),
        ("max_steps", "many", "max_steps must be an integer"),
        ("val_check_interval", 99, "val_check_interval"),
    ],
)
def test_a_trainer_flag_that_is_unsupported_is_rejected(cli, validation_flags, flag, value, message):
    with pytest.raises(InputError, match=message):
        cli("fit", *validation_flags, f"--trainer.{flag}", value)


def test_python_and_the_command_line_make_the_same_run(cli, recipe, table):
    run = detinfuse.fit(recipe, table, settings={"training.epochs": 2})
    assert cli("fit", "--config", recipe, "--training.epochs", 2).strip() == str(run.path)
    tested = detinfuse.test(run=run, benchmarks=f"custom:mine={table}")
    assert tested.results()["mine"]["n"] == 14


SCRIPT = """
import csv, callbacks, datamodules, PIL.Image, transformers

def get_state():
    logging = transformers.logging
    limits = PIL.Image.MAX_IMAGE_PIXELS, csv.field_size_limit()
    return limits, logging.get_verbosity(), logging.set_tqdm_hook(None), logging.is_progress_bar_enabled()

before = get_state()
import detinfuse
run = detinfuse.fit("tiny.yaml", "table.csv", settings={"trainer.callbacks": [{"class_path": "callbacks.Mine"}]})
assert get_state() == before and datamodules.MINE and "installed" in detinfuse.__file__
print(detinfuse.test(run=run).results()["custom"]["n"])
"""


@pytest.mark.slow
def test_an_installed_copy_trains_alongside_user_packages_of_the_same_names(recipe, tmp_path, monkeypatch):
    ignore_in_root = shutil.ignore_patterns(".*", "tests", "runs", "build", "*.egg-info", "__pycache__")
    shutil.copytree(
        ROOT,
        "checkout",
        symlinks=True,
        ignore=lambda directory, names: ignore_in_root(directory, names) if directory == str(ROOT) else [],
    )
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "./checkout"], check=True)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        assert all(name.startswith("detinfuse") for name in wheel.namelist())
        assert {"detinfuse/configs/detectors/detr.yaml", "detinfuse/tools/reporting/page.html"} <= set(wheel.namelist())
        wheel.extractall("installed")
    user_packages = {
        "callbacks": "import lightning\nclass Mine(lightning.Callback):\n    def on_fit_end(self, *_): print('mine')\n",
        "datamodules": "MINE = True\n",
    }
    for name, code in user_packages.items():
        Path(name).mkdir()
        Path(name, "__init__.py").write_text(code)
    Path("table.csv").write_text("image,question,answer\ndata/images/1.png,What?,red\n")
    Path("script.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'installed'}:{ROOT / 'tests/support'}")
    output = subprocess.run([sys.executable, "script.py"], check=True, stdout=subprocess.PIPE, text=True).stdout
    assert output.startswith("mine\n") and output.endswith("\n14\n")
