"""The modules and DataModules under a plain Lightning Trainer, without `detinfuse.fit` and `detinfuse.test`."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from environment import ROOT
from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from scenes import read_lines, write_boxes

import detinfuse
from detinfuse.callbacks.box_scores import BoxScore
from detinfuse.callbacks.predictions import PredictionWriter
from detinfuse.callbacks.scores import AggregateScore
from detinfuse.datamodules.detection import DetectionDataModule
from detinfuse.datamodules.vlm import VlmDataModule
from detinfuse.lightning_modules.dvdet import DvdetModule
from detinfuse.lightning_modules.predictor import PredictorModule
from detinfuse.lightning_modules.vlm import VlmModule
from detinfuse.runs.directory import RunDirectory
from detinfuse.utils import InputError

pytestmark = pytest.mark.filterwarnings("ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning")


def create_trainer(**options):
    return Trainer(accelerator="cpu", enable_progress_bar=False, enable_model_summary=False, **options)


def write_documented_script(trainer_arguments=""):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/lightning.md").read_text(), re.DOTALL)
    [script] = [block for block in blocks if "Trainer(" in block]
    assert len(script.splitlines()) < 30
    Path("train.py").write_text(script.replace("Trainer(", f"Trainer(accelerator='cpu', {trainer_arguments}"))


def load_checkpoint_weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def read_answers(directory):
    return [record["text"] for record in read_lines(Path(directory, "predictions/custom.jsonl"))]


def predict_answers(module, datamodule, **options):
    answers = {}
    for output in create_trainer(logger=False).predict(module, datamodule, **options):
        answers.update(zip(output["question_indices"], output["answers"], strict=True))
    return [answers[index] for index in sorted(answers)]


def test_the_documented_script_gives_the_weights_and_scores_of_fit_and_test(recipe, table, trained_run, monkeypatch):
    write_documented_script()
    monkeypatch.setattr(sys, "argv", ["train.py", str(recipe), str(table), str(table)])
    variables = runpy.run_path("train.py")
    expected_weights = load_checkpoint_weights(trained_run / "checkpoints/training.ckpt")
    torch.testing.assert_close(load_checkpoint_weights("out/model.ckpt"), expected_weights, atol=0, rtol=0)
    expected_test = detinfuse.test(run=trained_run, benchmarks=f"custom={table}")
    assert read_answers("out") == read_answers(expected_test)
    assert RunDirectory("out").results() == expected_test.results()
    assert variables["metrics"]["test/custom"] == pytest.approx(expected_test.results()["custom"]["score"])
    restored = variables["restored"]
    assert predict_answers(restored, VlmDataModule(restored.config)) == read_answers(expected_test)


@pytest.mark.slow
def test_the_documented_script_runs_on_two_devices(recipe, table, trained_run):
    write_documented_script("devices=2, ")
    subprocess.run([sys.executable, "train.py", recipe, table, table], check=True, timeout=600)
    expected_weights = load_checkpoint_weights(trained_run / "checkpoints/training.ckpt")
    torch.testing.assert_close(load_checkpoint_weights("out/model.ckpt"), expected_weights, atol=1e-3, rtol=0)
    assert len(read_answers("out")) == 14


def test_a_checkpoint_of_model_checkpoint_resumes_at_any_step_and_keeps_the_global_seed(recipe, table):
    settings = {"model.lora.dropout": 0.2, "training.validation": [f"custom={table}"]}
    config = detinfuse.load_config(recipe, settings=settings)

    def fit_module(directory, checkpoint_path=None):
        checkpoints = ModelCheckpoint(directory, "{step}", every_n_train_steps=2, save_top_k=-1)
        aggregate_score = AggregateScore()
        trainer = create_trainer(max_epochs=2, callbacks=[PredictionWriter(), aggregate_score, checkpoints])
        trainer.fit(VlmModule(config), VlmDataModule(config), ckpt_path=checkpoint_path)
        return aggregate_score.results

    torch.manual_seed(1234)
    results = fit_module("uninterrupted")
    assert torch.initial_seed() == 1234
    assert list(results) == [4, 8]
    expected_weights = load_checkpoint_weights("uninterrupted/step=8.ckpt")
    for step in (2, 4, 6):
        resumed_results = fit_module(f"from_{step}", f"uninterrupted/step={step}.ckpt")
        # `ModelCheckpoint` saves step 4 before its validation, which the resumed run then skips.
        assert resumed_results == ({8: results[8]} if step == 4 else results)
        actual_weights = load_checkpoint_weights(f"from_{step}/step=8.ckpt")
        torch.testing.assert_close(actual_weights, expected_weights, atol=0, rtol=0)


def test_a_checkpoint_restores_the_known_classes_of_the_evidence(recipe):
    config = detinfuse.load_config(recipe, settings={"detection.evidence": True})
    module = VlmModule(config)
    trainer = create_trainer(max_steps=1, logger=False)
    trainer.fit(module, VlmDataModule(config))
    trainer.save_checkpoint("model.ckpt")
    assert module.known_classes
    assert VlmModule.load_from_checkpoint("model.ckpt").known_classes == module.known_classes
    datamodule = VlmDataModule(config)
    predict_answers(VlmModule(config), datamodule, ckpt_path="model.ckpt")
    assert datamodule.test_prompt_builder.known_classes == module.known_classes


def test_a_checkpoint_cannot_name_an_unknown_detector_class_or_an_endpoint(trained_run, recipe, monkeypatch):
    checkpoint = torch.load(trained_run / "checkpoints/training.ckpt", weights_only=True)
    values = checkpoint["hyper_parameters"]["config"]
    assert "trainer" not in values and "endpoint" not in values["model"]
    values["model"]["endpoint"] = {"url": "http://127.0.0.1:9/v1"}
    values["trainer"] = {"callbacks": [{"class_path": "marker.Detector"}]}
    torch.save(checkpoint, "endpoint.ckpt")
    config = VlmModule.load_from_checkpoint("endpoint.ckpt").config
    assert not config.model.endpoint.url and not config.trainer

    Path("marker.py").write_text("open('imported', 'w').close()\n")
    monkeypatch.syspath_prepend(Path.cwd())
    values["detection"]["objects"]["class_path"] = "marker.Detector"
    torch.save(checkpoint, "foreign.ckpt")
    with pytest.raises(InputError, match="a class outside detinfuse"):
        VlmModule.load_from_checkpoint("foreign.ckpt")
    VlmModule.load_from_checkpoint("foreign.ckpt", config=detinfuse.load_config(recipe))
    assert not Path("imported").exists()


def test_a_checkpoint_that_lacks_a_tuned_weight_is_rejected(trained_run):
    checkpoint = torch.load(trained_run / "checkpoints/training.ckpt", weights_only=True)
    name, _ = checkpoint["state_dict"].popitem()
    torch.save(checkpoint, "incomplete.ckpt")
    with pytest.raises(InputError, match=name):
        VlmModule.load_from_checkpoint("incomplete.ckpt")


def test_the_predictor_module_tests_a_finished_run_in_the_log_directory(trained_run):
    config = detinfuse.load_config([], run=trained_run)
    trainer = create_trainer(callbacks=[PredictionWriter(), AggregateScore()])
    trainer.test(PredictorModule(config), VlmDataModule(config), verbose=False)
    assert read_answers(trainer.log_dir) == read_answers(detinfuse.test(run=trained_run))


def test_the_datamodule_yields_batches_with_detection_text_without_a_trainer(recipe):
    datamodule = VlmDataModule(detinfuse.load_config(recipe))
    datamodule.setup("fit")
    batches = list(datamodule.train_dataloader())
    assert [len(batch.prompts) for batch in batches] == [4, 4, 4, 2]
    assert any(prompt.detection_text for batch in batches for prompt in batch.prompts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "bf16-mixed"}, "Set model.precision"),
        ({"limit_train_batches": 2}, "Set max_steps"),
        ({"max_epochs": -1}, "needs a step count"),
        ({"callbacks": [AggregateScore()]}, "PredictionWriter"),
    ],
)
def test_an_unsupported_trainer_argument_is_rejected(recipe, options, message):
    config = detinfuse.load_config(recipe)
    with pytest.raises(InputError, match=message):
        create_trainer(**({"max_epochs": 1} | options)).fit(VlmModule(config), VlmDataModule(config))


def test_a_detector_trains_tests_on_unseen_images_and_reloads(model, tmp_path):
    labels = write_boxes(tmp_path / "boxes", image_count=30)
    settings = {
        "dvdet.host.model": model("smooth_owl_vit"),
        "dvdet.heads.precision": "fp32",
        # Only the command `fit` selects views.
        "dvdet.heads.view_tolerance": None,
        # These rates improve the validation score, without which `fit` would save the untrained weights.
        "dvdet.heads.lr": 0.005,
        "dvdet.heads.vector_lr": 0.01,
        "training.batch_size": 25,
        "training.data": [str(labels)],
        "testing.benchmarks": [f"boxes={labels}"],
        "trainer": {"accelerator": "cpu", "max_steps": 6, "min_steps": None},
    }
    config = detinfuse.load_config("own_detector.yaml", settings=settings)
    module = DvdetModule(config)
    datamodule = DetectionDataModule(config, output_directory="out")
    trainer = create_trainer(max_steps=6, val_check_interval=6, callbacks=[BoxScore()])
    trainer.fit(module, datamodule)
    trainer.test(module, datamodule, verbose=False)
    trainer.save_checkpoint("model.ckpt")

    run = detinfuse.fit("own_detector.yaml", settings=settings)
    expected_result = detinfuse.test(run=run).results()["boxes"]
    result = RunDirectory("out").results()["boxes"]
    assert result["n"] < 30
    assert {key: result[key] for key in ("n", "score", "threshold")}.items() <= expected_result.items()
    restored = DvdetModule.load_from_checkpoint("model.ckpt")
    expected_weights = safetensors.torch.load_file(run.dvdet_weights_path)
    assert torch.equal(restored.model.heads.class_vectors, expected_weights["heads.class_vectors"])
    outputs = create_trainer(logger=False).predict(restored, datamodule)
    assert len(outputs) == result["n"]
    image = datamodule.test_datasets["boxes"].images[0].image
    assert outputs[0]["detections"][0].to_bytes() == module.model.detect(image).to_bytes()
