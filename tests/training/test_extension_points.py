"""A text format, an optimizer and a scheduler that a config names by `class_path`."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from scenes import read_lines
from torch.optim.optimizer import register_optimizer_step_pre_hook
from training_helpers import assert_same_weights, stop_at

from detinfuse import InputError, load_config
from detinfuse.models.builder import ModelBuilder
from detinfuse.runs.directory import RunDirectory

FORMAT_FLAGS = ["--detection.format.class_path", "user_extensions.ListFormat"]


def make_class_flag(key, class_path, **init_args):
    return [f"--{key}", json.dumps({"class_path": class_path, "init_args": init_args})]


def read_detection_texts(test_directory):
    return [record["detections"] for record in read_lines(Path(test_directory, "predictions/custom.jsonl"))]


def test_a_format_is_used_in_fit_test_ask_and_export(cli, recipe, table, monkeypatch, tmp_path):
    flags = ["--config", recipe, *FORMAT_FLAGS, "--detection.objects.init_args.copies", 2]
    cli("fit", *flags, "--detection.format.init_args.separator", "/", "--out", "run")
    with pytest.raises(InputError, match="detection.format.init_args.separator: was /, is now None"):
        cli("fit", *flags, "--out", "run")
    cli("test", "--run", "run", "--out", "tested")
    expected_text = read_detection_texts("tested")[2]
    assert expected_text.startswith("Found ") and " square/" in expected_text
    cli("export", "--run", "run", "--out", "exported")
    assert "Found cat" in Path("exported/README.md").read_text()
    image_path = table.parent / "images/1.png"
    reply = json.loads(cli("ask", "--run", "exported", image_path, "What?", "--json"))
    assert reply["detections"] == expected_text

    warnings = []
    monkeypatch.setattr("detinfuse.runs.loading.logger.warning", warnings.append)
    load_config(run="exported")
    assert warnings == []
    with mock.patch("detinfuse.runs.loading.hash_class_code", return_value="edited"):
        load_config(run="exported")
    assert "user_extensions.ListFormat has changed since" in warnings[0]

    # Another user has an empty store.
    monkeypatch.setenv("DETINFUSE_CACHE", str(tmp_path / "other_cache"))
    settings = {"detection.objects.class_path": "colour_detector.ColourDetector"}
    with pytest.raises(InputError, match="can execute code.*--detection.format.class_path user_extensions.ListFormat"):
        load_config(run="exported", settings=settings)
    config = load_config(run="exported", settings=settings | {"detection.format.class_path": FORMAT_FLAGS[1]})
    assert config.detection.format.init_args == {"separator": "/"}


def test_a_format_shortens_a_text_that_is_too_long(cli, untrained):
    flags = ["--detection.objects.init_args.copies", 90, "--detection.max_tokens", 20]
    cli("test", "--config", untrained, *FORMAT_FLAGS, *flags, "--out", "tested")
    assert set(read_detection_texts("tested")) - {""} <= {"Found 90", "Found 180", "Found 270"}
    assert any(read_detection_texts("tested"))


def test_a_control_with_another_format_is_another_run(cli, recipe):
    flags = ["--config", recipe, "--detection.in_training", "false", "--trainer.max_steps", 1]
    variants = [[], FORMAT_FLAGS, [*FORMAT_FLAGS, "--detection.format.init_args.separator", ";"]]
    assert len({cli("fit", *flags, *variant) for variant in variants}) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--detection.format", "terse"], "detection.format: Input should be 'paper', 'raw' or 'compact'"),
        (["--detection.format.class_pth", "a.B"], "detection.format.class_p"),
        (make_class_flag("detection.format", "absent.Format"), "absent.Format cannot be imported"),
        (make_class_flag("detection.format", "pathlib.Path"), "not a subclass of detinfuse.*TextFormat"),
        (make_class_flag("detection.format", "user_extensions.ListFormat", size=1), "init_args: .*'size'"),
        (make_class_flag("detection.format", "user_extensions.FormatWithoutLimit"), "format_objects.* TypeError"),
        (make_class_flag("detection.format", "user_extensions.FormatWithoutText"), "must return a str, not list"),
        (make_class_flag("detection.format", "user_extensions.UnpicklableFormat"), "cannot be pickled"),
        (make_class_flag("training.optimizer", "torch.optim.Adamw"), "torch.optim.Adamw cannot be imported"),
        (make_class_flag("training.optimizer", "torch.nn.Linear"), "not a subclass of torch.optim.Optimizer"),
        (make_class_flag("training.optimizer", "torch.optim.LBFGS"), r"must implement step\(closure=None\)"),
        (make_class_flag("training.optimizer", "torch.optim.SGD", momentun=1), "init_args: .*'momentun'"),
        (make_class_flag("training.optimizer", "torch.optim.SGD", momentum=-1), "init_args: Invalid momentum"),
        (
            make_class_flag("training.optimizer", "torch.optim.SGD", lr=1),
            "init_args.lr conflicts with training.lora_lr",
        ),
        (
            [*make_class_flag("training.optimizer", "torch.optim.SGD", weight_decay=1), "--training.weight_decay", 2],
            "init_args.weight_decay conflicts with training.weight_decay",
        ),
        (
            [*make_class_flag("training.optimizer", "user_extensions.NoisySgd"), "--training.weight_decay", 2],
            "training.weight_decay is 2.0, but training.optimizer.class_path",
        ),
        (make_class_flag("training.lr_scheduler", "torch.optim.lr_scheduler.StepLR"), "init_args: .*'step_size'"),
        (make_class_flag("training.lr_scheduler", "torch.optim.lr_scheduler.ReduceLROnPlateau"), "without arguments"),
        (make_class_flag("training.lr_scheduler", "user_extensions.SchedulerWithPath"), "only tensors and built-in"),
        (
            [*make_class_flag("training.lr_scheduler", "torch.optim.lr_scheduler.LinearLR"), "--training.warmup", 0.5],
            "training.warmup is 0.5, but training.lr_scheduler",
        ),
    ],
)
def test_an_invalid_class_is_named_before_any_model_loads(cli, recipe, detected, monkeypatch, flags, message):
    monkeypatch.setattr(ModelBuilder, "build_model", None)
    with pytest.raises(InputError, match=message):
        cli("fit", "--config", recipe, *flags)
    assert detected() == [] and not Path("runs").exists()


def test_a_scheduler_replaces_the_warmup_of_an_earlier_recipe():
    settings = {"training.lr_scheduler.class_path": "torch.optim.lr_scheduler.LinearLR"}
    assert load_config("own_detector.yaml").training.warmup == 0.05
    assert load_config("own_detector.yaml", settings=settings).training.lr_scheduler


def test_the_updates_equal_those_of_the_classes_in_a_plain_loop(cli, recipe):
    parameters = []
    initial_values = []
    gradients_by_step = []

    def record_step(optimizer, *_):
        if not parameters:
            parameters.extend(optimizer.param_groups[0]["params"])
            initial_values.extend(parameter.detach().clone() for parameter in parameters)
        gradients_by_step.append([parameter.grad.clone() for parameter in parameters])

    flags = ["--training.optimizer.class_path", "torch.optim.RMSprop", "--training.optimizer.init_args.eps", "1e-6"]
    flags += ["--training.weight_decay", 0.1]
    flags += make_class_flag("training.lr_scheduler", "torch.optim.lr_scheduler.CosineAnnealingLR", eta_min=0.001)
    with register_optimizer_step_pre_hook(record_step):
        cli("fit", "--config", recipe, *flags, "--out", "run")

    assert len(gradients_by_step) == 4
    optimizer = torch.optim.RMSprop(initial_values, lr=0.01, eps=1e-6, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=4, eta_min=0.001)
    for gradients in gradients_by_step:
        for value, gradient in zip(initial_values, gradients, strict=True):
            value.grad = gradient
        optimizer.step()
        scheduler.step()
    assert all(map(torch.equal, parameters, initial_values))
    with pytest.raises(InputError, match="training.optimizer.class_path: was torch.optim.RMSprop"):
        cli("fit", "--config", recipe, "--training.weight_decay", 0.1, "--out", "run")
    with pytest.raises(InputError, match="lr_scheduler with T_max 4, but the training now has 8 steps"):
        cli("fit", "--config", recipe, *flags, "--training.epochs", 2, "--ckpt_path", "run/checkpoints/training.ckpt")


@pytest.mark.parametrize(
    "flags",
    [
        make_class_flag("training.optimizer", "user_extensions.NoisySgd"),
        make_class_flag("training.optimizer", "torch.optim.NAdam")
        + make_class_flag("training.lr_scheduler", "torch.optim.lr_scheduler.OneCycleLR", max_lr=0.02),
        make_class_flag("training.lr_scheduler", "torch.optim.lr_scheduler.MultiStepLR", milestones=[1, 3]),
    ],
    ids=["random_optimizer", "both", "scheduler"],
)
def test_a_resumed_run_equals_an_uninterrupted_one(cli, recipe, before_step, flags):
    fit = ["fit", "--config", recipe, "--training.checkpoint_steps", 1, *flags]
    cli(*fit, "--out", "uninterrupted")
    before_step(stop_at(2))
    with pytest.raises(InputError, match="stopped by the test"):
        cli(*fit, "--out", "resumed")
    before_step(stop_at(0))
    cli(*fit, "--out", "resumed")
    assert RunDirectory("resumed").is_finished("fit")
    assert_same_weights("uninterrupted", "resumed")
