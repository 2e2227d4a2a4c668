"""DVDet through the command line, with small random host models."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from environment import ROOT
from PIL import Image, ImageDraw
from sample_images import SAMPLE_IMAGES
from scenes import read_lines, write_boxes, write_lines
from training_helpers import compute_learning_rates

from detinfuse.callbacks.checkpoints import StepCheckpoints
from detinfuse.config.dvdet import DvdetConfig, HostConfig
from detinfuse.data.drawing import draw_detections
from detinfuse.data.images import load_image
from detinfuse.detection import Detections, Dvdet, OwlVit, Picture
from detinfuse.detection.dvdet.hosts import OwlVitHost
from detinfuse.detection.dvdet.model import DvdetModel
from detinfuse.detection.dvdet.two_stage_host import TwoStageHost
from detinfuse.runs.directory import RunDirectory
from detinfuse.utils import InputError


@pytest.fixture
def annotations(tmp_path):
    return write_boxes(tmp_path / "boxes", image_count=7)


@pytest.fixture
def prompts():
    """The prompts that the mock language model of `dvdet_recipe` has received."""
    return []


@pytest.fixture
def dvdet_recipe(model, annotations, chat_server, prompts):
    """A config file for the two-stage host. With 7 images and batches of 3, rank 1 is idle in an epoch's last step."""

    def generate_reply(body):
        prompt = body["messages"][0]["content"]
        prompts.append(prompt)
        return f"- mark {len(prompt)}\n- {prompt.split()[-12]} edge"

    descriptors = {
        "red square": ["warm", "a bright field", "zzz"],
        "green square": ["leaves", "cool", "quiet"],
        "blue square": ["sky"],
    }
    Path("initial.yaml").write_text(yaml.safe_dump(descriptors))
    config = {
        "base": "dvdet.yaml",
        "dvdet": {
            "host": {
                "model": model("clip_with_text"),
                "proposals": {"class_path": "colour_detector.ColourDetector"},
                "crop_size": 28,
            },
            "descriptors": "initial.yaml",
            "language_model": {"name": "served", "endpoint": {"url": chat_server(generate_reply)}},
            "top_n": 2,
            "keep": 1,
            "classes_per_box": 1,
            "min_gain": None,
            "held_back": None,
            "lr": 0.003,
            "update_steps": 4,
            "merge_above": 0.9999,
            "name_weight": 0.0,
        },
        "detection": {"objects": {"threshold": 0.15}},
        "ov_coco": {"novel_classes": ["blue square"]},
        "training": {"data": [str(annotations)], "batch_size": 3, "epochs": 4, "checkpoint_steps": 1},
        "testing": {"benchmarks": [f"ov_coco={annotations}"]},
        "trainer": {"accelerator": "cpu"},
    }
    Path("small.yaml").write_text(yaml.safe_dump(config))
    return "small.yaml"


def load_weights(run):
    return safetensors.torch.load_file(RunDirectory(run).dvdet_weights_path)


def load_descriptor_statistics(run):
    return torch.load(f"{run}/checkpoints/training.ckpt")["callbacks"]["DescriptorUpdate"]


def assert_same_training_result(first_run, second_run):
    weights = load_weights(first_run)
    assert weights["prompt"].abs().max() > 1e-3
    torch.testing.assert_close(weights, load_weights(second_run), atol=2e-5, rtol=0)
    statistics = load_descriptor_statistics(first_run)
    assert statistics["uses"].sum() > 0
    torch.testing.assert_close(statistics, load_descriptor_statistics(second_run))


def test_untrained_dvdet_without_descriptors_matches_its_host(model, offline):
    offline()
    config = DvdetConfig(top_n=0, host=HostConfig(model=model("owl_vit")))
    path = SAMPLE_IMAGES / "coffee.png"
    classes = ["saucer", "spoon", "cup"]

    def run_detector(detector):
        detector.load("cpu")
        return detector.detect([Picture(load_image(path), str(path), tuple(classes))])[0].filter_by_score(0.05)

    actual = run_detector(Dvdet(classes=classes, settings=config))
    expected = run_detector(OwlVit(model=model("owl_vit")))
    assert actual.labels == expected.labels
    assert len(set(actual.labels)) > 1
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
    np.testing.assert_array_equal(actual.boxes, expected.boxes)


def test_fit_reduces_the_loss_updates_descriptors_and_saves_a_usable_detector(
    cli, dvdet_recipe, annotations, recipe, model, prompts, monkeypatch
):
    cli("fit", "--config", dvdet_recipe, "--training.epochs", 20, "--dvdet.update_steps", 25, "--out", "run")
    training = RunDirectory("run").read_parts()["fit"]["training"]
    assert training["epochs"][-1]["loss"] < training["epochs"][0]["loss"] / 2
    assert [update["step"] for update in training["updates"]] == [25, 50]
    descriptors = yaml.safe_load(Path("run/descriptors.yaml").read_text())
    assert any(text.startswith("mark") for text in descriptors["red square"])
    assert descriptors["blue square"] == ["sky"]
    assert prompts and not any("blue" in prompt for prompt in prompts)

    with monkeypatch.context() as patch:
        # A test on the same images must read the host's features from the cache.
        patch.setattr(TwoStageHost, "encode_image", None)
        # Only the base classes are tested, because a random host's novel class can outscore them.
        class_flags = ["--ov_coco.base_classes", "[red square, green square]", "--ov_coco.novel_classes", "[]"]
        cli("test", "--run", "run", *class_flags, "--out", "tested")
    assert RunDirectory("tested").results()["ov_coco"]["base"] > 90

    image_path = annotations.parent / "images" / "2.png"
    shutil.move("run", "moved")
    result = json.loads(cli("detect", image_path, "--run", "moved", "--json", "--draw", "drawn"))
    assert {record["label"] for record in result["objects"]} == {"red square", "green square"}
    for record in result["objects"]:
        assert len(record["descriptors"]) == 2
        assert set(record["descriptors"]) <= set(descriptors[record["label"]])
    assert Image.open("drawn/2.boxes.jpg").size == Image.open(image_path).size
    shutil.move("moved", "run")
    assert json.loads(cli("detect", image_path, "--config", "run/detector.yaml", "--json")) == result

    cli("fit", "--config", recipe, "--config", "run/detector.yaml", "--out", "vlm")
    cli("test", "--run", "vlm", "--out", "answers")
    predictions = read_lines(Path("answers/predictions/custom.jsonl"))
    detection_texts = {record["image"]: record["detections"] for record in predictions}
    assert detection_texts["images/2.png"] == result["prompt"]
    assert "1 green square" in result["prompt"]
    for flags in (["--run", "vlm"], ["--run", "run", "--model.name", model("llava")]):
        assert json.loads(cli("ask", image_path, "What?", *flags, "--json"))["detections"] == result["prompt"]


@pytest.mark.parametrize("lowers_score", [False, True])
def test_fit_saves_the_untrained_weights_if_training_lowers_the_validation_score(
    cli, dvdet_recipe, monkeypatch, caplog, lowers_score
):
    if lowers_score:
        # Each box is trained as the other base class.
        build_targets = DvdetModel._build_targets

        def build_swapped_targets(self, ground_truth):
            boxes, class_ids = build_targets(self, ground_truth)
            return boxes, 1 - class_ids

        monkeypatch.setattr(DvdetModel, "_build_targets", build_swapped_targets)
    annotations = write_boxes(Path("more_boxes").absolute(), image_count=24)
    flags = ["--train", annotations, "--dvdet.held_back", 0.3, "--dvdet.update_steps", "null", "--training.epochs", 6]
    flags += ["--ov_coco.base_classes", "[red square, green square]", "--ov_coco.novel_classes", "[]"]
    cli("fit", "--config", dvdet_recipe, *flags, "--detection.objects.threshold", "null", "--out", "run")
    summary = RunDirectory("run").read_parts()["fit"]["training"]
    scores = summary["validation_scores"]
    assert (scores["trained"] < scores["host"]) == lowers_score
    assert summary["held_back"]["score"] == scores[summary["kept"]] >= scores["host"]
    assert ("Keeping the untrained weights" in caplog.text) == lowers_score
    assert load_weights("run")["prompt"].any() != lowers_score
    saved_threshold = yaml.safe_load(Path("run/detector.yaml").read_text())["detection"]["objects"]["threshold"]
    assert saved_threshold == summary["held_back"]["threshold"]


@pytest.mark.parametrize(("min_gain", "is_updated"), [(0, True), (1000, False)])
def test_update_adds_only_descriptors_with_a_gain(cli, dvdet_recipe, min_gain, is_updated):
    annotations = write_boxes(Path("more_boxes").absolute(), image_count=24)
    flags = ["--train", annotations, "--dvdet.min_gain", min_gain, "--dvdet.lr", 1e-6, "--training.epochs", 1]
    flags += ["--dvdet.top_n", 1, "--dvdet.keep", 3]
    cli("fit", "--config", dvdet_recipe, *flags, "--out", "run")
    [update] = RunDirectory("run").read_parts()["fit"]["training"]["updates"]
    initial, final = (yaml.safe_load(Path(name).read_text()) for name in ("initial.yaml", "run/descriptors.yaml"))
    added_count = sum(len(set(final[name]) - set(initial[name])) for name in initial)
    assert update["added"] == added_count
    assert (added_count > 0) == is_updated


def test_drawn_captions_include_the_descriptors(monkeypatch):
    captions = []
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda self, position, text, *_, **__: captions.append(text))
    detections = Detections(["cat", "cup"], [0.5, 0.9], [[0, 0, 1, 1]] * 2, descriptors=[["fur", "paws"], []])
    draw_detections(Image.new("RGB", (99, 99)), [Detections.from_bytes(detections.to_bytes()).filter_by_score(0)])
    assert captions == ["cup 0.90", "cat 0.50\n+ fur\n+ paws"]


def test_novel_class_boxes_do_not_affect_training(cli, dvdet_recipe, annotations):
    cli("fit", "--config", dvdet_recipe, "--out", "with")
    coco = json.loads(annotations.read_text())
    coco["annotations"] = [box for box in coco["annotations"] if box["category_id"] != 2]
    base_annotations = write_lines(annotations.with_name("base.json"), [coco])
    cli("fit", "--config", dvdet_recipe, "--train", base_annotations, "--out", "without")
    assert_same_training_result("with", "without")
    identities = [RunDirectory(run).read_parts()["fit"]["identity"] for run in ("with", "without")]
    assert identities[0] == identities[1]


@pytest.mark.slow
def test_two_ranks_match_one_process(cli, process, dvdet_recipe, prompts):
    process("fit", "--config", dvdet_recipe, "--out", "two", "--trainer.devices", 2)
    assert len(prompts) == len(set(prompts)) > 0
    cli("fit", "--config", dvdet_recipe, "--out", "one")
    assert_same_training_result("one", "two")
    assert len(prompts) == len(set(prompts))


def test_resumed_run_matches_an_uninterrupted_run(cli, dvdet_recipe, monkeypatch):
    cli("fit", "--config", dvdet_recipe, "--out", "uninterrupted")
    save_checkpoint = StepCheckpoints.on_train_batch_start
    failure_steps = [3, 4, 10]

    def save_and_fail(self, trainer, *_):
        save_checkpoint(self, trainer)
        if trainer.global_step in failure_steps:
            raise RuntimeError(f"killed at {failure_steps.pop(0)}")

    monkeypatch.setattr(StepCheckpoints, "on_train_batch_start", save_and_fail)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="killed"):
            cli("fit", "--config", dvdet_recipe, "--out", "resumed")
    cli("fit", "--config", dvdet_recipe, "--out", "resumed")
    assert_same_training_result("uninterrupted", "resumed")


def test_owl_vit_host_trains_with_generated_initial_descriptors(cli, dvdet_recipe, model, prompts):
    host_flags = ["--dvdet.host.model", model("owl_vit"), "--dvdet.host.proposals", "null"]
    descriptor_flags = ["--dvdet.descriptors", "null", "--dvdet.update_steps", "null"]
    cli("fit", "--config", dvdet_recipe, *host_flags, *descriptor_flags, "--out", "run")
    assert len(prompts) == 3
    assert all(yaml.safe_load(Path("run/descriptors.yaml").read_text()).values())
    assert load_weights("run")["prompt"].any()
    with pytest.raises(InputError, match="trained on another host"):
        cli("test", "--run", "run", "--dvdet.host.model", model("clip_with_text"))
    with pytest.raises(InputError, match="has the model type 'clip', but 'owlvit' is required. Use an OWL-ViT"):
        cli("fit", "--config", dvdet_recipe, "--dvdet.host.proposals", "null")


def test_untrusted_run_imports_no_class_and_keeps_no_endpoint(cli, dvdet_recipe, annotations, monkeypatch, tmp_path):
    cli("fit", "--config", dvdet_recipe, "--out", "run")
    monkeypatch.setenv("DETINFUSE_CACHE", str(tmp_path / "another user's"))
    for flags in (["--run", "run"], ["--config", "run/detector.yaml"]):
        with pytest.raises(InputError, match="name it yourself: --dvdet.host.proposals.class_path"):
            cli("detect", annotations.parent / "images", *flags)
    trust_flags = ["--dvdet.host.proposals.class_path", "colour_detector.ColourDetector"]
    assert "127.0.0.1" in Path("run/config.yaml").read_text()
    assert "127.0.0.1" not in cli("test", "--run", "run", *trust_flags, "--print_config")


def test_detector_study_has_confidence_intervals_and_a_report(cli, dvdet_recipe, page):
    arms = {"host": {"settings": {"training": None, "dvdet.top_n": 0}}, "full": {"settings": {"training.epochs": 12}}}
    # A random host only memorizes, and a study excludes the training files. So it is tested on re-encoded copies.
    test_annotations = write_boxes(Path("test_boxes").absolute(), image_count=7)
    for path in test_annotations.parent.glob("images/*.png"):
        Image.open(path).copy().save(path, compress_level=0)
    study = {"recipe": dvdet_recipe, "settings": {"testing.benchmarks": [f"ov_coco={test_annotations}"]}, "arms": arms}
    Path("study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    cli("study", "--config", "study.yaml", "--out", "out")
    rows = csv.DictReader(Path("out/intervals.csv").read_text().splitlines())
    [row] = [row for row in rows if (row["Arm"], row["Category"]) == ("full", "base")]
    host_score, full_score = (RunDirectory(f"out/arms/{arm}/seed0").results()["ov_coco"]["base"] for arm in arms)
    lower_bound, gain, upper_bound = (float(row[column]) for column in ("95% low", "Less the baseline", "95% high"))
    assert gain == pytest.approx(full_score - host_score, abs=0.01)
    assert lower_bound <= gain <= upper_bound
    assert gain > 0
    page.goto(Path(cli("report", "out").strip()).absolute().as_uri())
    assert page.errors == []
    assert row["Score"] in page.inner_text("body")


def test_format_1_runs_and_feature_cache_load_and_resume(cli, rates, monkeypatch, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format_1_dvdet", tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(OwlVitHost, "encode_image", None)
    cli("test", "--run", "finished", "--out", "retested")
    records = read_lines(Path("retested/predictions/ov_coco.jsonl"))
    expected_records = read_lines(Path("finished/predictions/ov_coco.jsonl"))
    for record, expected_record in zip(records, expected_records, strict=True):
        scores = [box.pop("score") for box in record["objects"]]
        expected_scores = [box.pop("score") for box in expected_record["objects"]]
        assert record == expected_record
        assert expected_scores and scores == pytest.approx(expected_scores, abs=1e-5)
    with pytest.raises(InputError, match="training.schedule: was constant"):
        cli("fit", "--config", "recipe.yaml", "--out", "finished")

    initial_checkpoint = torch.load("stopped/checkpoints/training.ckpt")
    cli("fit", "--config", "recipe.yaml", "--out", "stopped")
    # The fixture's two steps used a constant learning rate. The remaining two follow the cosine schedule.
    assert rates == pytest.approx([0.003 * 0.75, 0.003 * 0.25])
    final_checkpoint = torch.load("stopped/checkpoints/training.ckpt")
    initial_weight = initial_checkpoint["state_dict"]["model.prompt.weight"]
    final_weight = final_checkpoint["state_dict"]["model.prompt.weight"]
    assert 0 < (final_weight - initial_weight).abs().max() < 1.1 * sum(rates)
    assert final_checkpoint["optimizer_states"][0]["state"][0]["step"] == 4
    cli("test", "--run", "stopped")


def test_learning_rate_follows_the_schedule_at_each_step(cli, dvdet_recipe, rates):
    cli("fit", "--config", dvdet_recipe, "--training.warmup", 0.25)
    assert rates == pytest.approx(compute_learning_rates(0.003, 3, 12))
