"""`fit --ckpt_path` and `validate`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from environment import ROOT
from training_helpers import assert_same_weights, compute_learning_rates, stop_at

from detinfuse import InputError
from detinfuse.runs.directory import RunDirectory

LAST_CHECKPOINT = "run/checkpoints/training.ckpt"
MODEL_CHECKPOINT = {
    "class_path": "lightning.pytorch.callbacks.ModelCheckpoint",
    "init_args": {"dirpath": "saved", "filename": "{step}", "every_n_train_steps": 1, "save_top_k": -1},
}
CHECKPOINT_FLAGS = ["--trainer.callbacks", json.dumps([MODEL_CHECKPOINT])]


def test_any_checkpoint_continues_to_the_weights_of_the_uninterrupted_run(cli, recipe, table, rates):
    fit = ["fit", "--config", recipe, "--trainer.max_epochs", 2, "--training.validation", f"[custom={table}]"]
    cli(*fit, *CHECKPOINT_FLAGS, "--out", "run")
    for step in (3, 4, 8):
        rates.clear()
        continued = cli(*fit, "--ckpt_path", f"saved/step={step}.ckpt").splitlines()[-1]
        assert len(rates) == 8 - step
        assert_same_weights("run", continued)
    assert len(list(Path("runs").iterdir())) == 3

    cli("validate", "--ckpt_path", "saved/step=4.ckpt", "--out", "validated")
    expected_score = json.loads(Path("run/scores.json").read_text())["validation"]["4"]["custom"]
    result = RunDirectory("validated").results()["custom"]
    assert (result["step"], result["score"]) == (4, expected_score)
    saved_scores = Path("run/scores.json").read_text()
    assert "custom" in cli("validate", "--run", "run")
    [output_directory] = Path("run/validations").iterdir()
    answers_by_directory = {
        directory: Path(directory, "validation/predictions/custom.jsonl").read_text()
        for directory in ("run", output_directory, "validated")
    }
    assert answers_by_directory[output_directory] == answers_by_directory["run"] != answers_by_directory["validated"]
    assert Path("run/scores.json").read_text() == saved_scores


def test_more_epochs_continue_in_a_new_run_which_resumes(cli, recipe, rates, before_step):
    cli("fit", "--config", recipe, "--out", "run")
    saved_checkpoint = Path(LAST_CHECKPOINT).read_bytes()
    fit = ["fit", "--config", recipe, "--trainer.max_epochs", 2, "--training.checkpoint_steps", 1]
    rates.clear()
    before_step(stop_at(6))
    with pytest.raises(InputError, match="stopped by the test"):
        cli(*fit, "--ckpt_path", LAST_CHECKPOINT)
    before_step(stop_at(7))
    with pytest.raises(InputError, match="stopped by the test"):
        cli(*fit, "--ckpt_path", LAST_CHECKPOINT)
    [continued] = Path("runs").absolute().iterdir()
    before_step(lambda module: None)
    assert cli(*fit, "--ckpt_path", continued / "checkpoints/training.ckpt").strip() == str(continued)
    assert rates == pytest.approx(compute_learning_rates(0.01, 1, 8)[4:])
    assert Path(LAST_CHECKPOINT).read_bytes() == saved_checkpoint


def test_a_checkpoint_of_the_second_stage_skips_the_first(cli, rbi, rates):
    cli("fit", "--config", rbi, *CHECKPOINT_FLAGS, "--out", "run")
    rates.clear()
    cli("fit", "--config", rbi, "--ckpt_path", "saved/step=2.ckpt", "--out", "from_second_stage")
    assert len(rates) == 2
    cli("fit", "--config", rbi, "--ckpt_path", "run/checkpoints/pretraining.ckpt", "--out", "from_first_stage")
    assert len(rates) == 2 + 4
    assert_same_weights("run", "from_second_stage")
    assert_same_weights("run", "from_first_stage")


def test_an_unusable_checkpoint_or_validation_is_rejected(cli, recipe, trained_run):
    checkpoint = torch.load(LAST_CHECKPOINT)
    del checkpoint["optimizer_states"]
    torch.save(checkpoint, "weights.ckpt")
    checkpoint["hyper_parameters"]["config"]["training"]["optimizer"] = {"class_path": "absent.Optimizer"}
    torch.save(checkpoint, "untrusted.ckpt")
    torch.save({"state_dict": Path()}, "object.ckpt")
    torch.save({"weight": torch.ones(1)}, "tensors.ckpt")
    fit = ["fit", "--config", recipe, "--ckpt_path"]
    for arguments, message in [
        ([*fit, "absent.ckpt"], "absent.ckpt: not a file"),
        ([*fit, "object.ckpt"], "not plain tensors"),
        ([*fit, "tensors.ckpt"], "not a Lightning checkpoint"),
        ([*fit, "weights.ckpt"], "no optimizer state"),
        ([*fit, LAST_CHECKPOINT, "--training.lora_lr", 0.5], "training.lora_lr 0.01, but training.lora_lr is now 0.5"),
        ([*fit, LAST_CHECKPOINT, "--trainer.max_steps", 2], "is at step 4, but .* only 2 steps"),
        (["validate"], "needs --run, --config or --ckpt_path"),
        (["validate", "--run", "run"], "training.validation is empty"),
        (["validate", "--run", "run", "--ckpt_path", "best"], "has no best.ckpt"),
        (["validate", "--run", "run", "--out", "run"], "holds a trained model"),
        (["validate", "--ckpt_path", "untrusted.ckpt"], "--training.optimizer.class_path absent.Optimizer"),
    ]:
        with pytest.raises(InputError, match=message):
            cli(*arguments)
    assert not Path("runs").exists()


def test_a_detector_of_an_earlier_release_validates_with_its_recorded_score(cli, tmp_path):
    fixtures = ROOT / "tests/fixtures"
    shutil.copytree(fixtures / "format_2", tmp_path, dirs_exist_ok=True)
    shutil.copytree(fixtures / "format_1_dvdet/owl_vit", tmp_path / "owl_vit")
    cli("validate", "--run", "detector", "--out", "validated")
    summary = RunDirectory("detector").read_parts()["fit"]["training"]
    result = RunDirectory("validated").results()["boxes"]
    assert result["step"] == summary["step"]
    assert result["score"] == pytest.approx(summary["held_back"]["score"])


def test_a_detector_continues_from_a_checkpoint_with_another_optimizer_and_scheduler(cli, tmp_path):
    fixtures = ROOT / "tests/fixtures"
    shutil.copytree(fixtures / "format_2", tmp_path, dirs_exist_ok=True)
    shutil.copytree(fixtures / "format_1_dvdet/owl_vit", tmp_path / "owl_vit")
    fit = ["fit", "--config", "detector_recipe.yaml", "--trainer.max_steps", 3, "--training.keep_best", "false"]
    fit += ["--training.optimizer.class_path", "torch.optim.Adagrad", "--trainer.limit_val_batches", 1]
    fit += ["--training.lr_scheduler.class_path", "torch.optim.lr_scheduler.CosineAnnealingLR"]
    cli(*fit, *CHECKPOINT_FLAGS, "--out", "run")
    cli(*fit, "--ckpt_path", "saved/step=1.ckpt", "--out", "continued")
    assert "sum" in torch.load(LAST_CHECKPOINT)["optimizer_states"][0]["state"][0]
    assert (
        RunDirectory("continued").dvdet_weights_path.read_bytes() == RunDirectory("run").dvdet_weights_path.read_bytes()
    )
