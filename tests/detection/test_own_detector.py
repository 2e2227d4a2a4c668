"""Fine-tuning a detector's heads on box annotations (own_detector.yaml), with a small random OWL-ViT."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
import yaml
from PIL import Image, ImageChops
from sample_images import SAMPLE_IMAGES
from scenes import draw_scene, read_lines, write_boxes, write_lines
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers.models.owlvit.modeling_owlvit import OwlViTVisionEmbeddings

from detinfuse.cli import run_command
from detinfuse.config.dvdet import DvdetConfig, HeadConfig
from detinfuse.data.detections import Detections
from detinfuse.data.drawing import draw_detections
from detinfuse.data.images import load_image, require_images
from detinfuse.detection.dvdet.heads import VisionEncoderHost
from detinfuse.detection.dvdet.serialization import build_host, build_untrained_model
from detinfuse.lightning_modules.dvdet import DvdetModule
from detinfuse.runs.directory import RunDirectory
from detinfuse.utils import InputError

MIN_IMAGES_TARGET = "detinfuse.training.detector_training.MIN_VIEW_SELECTION_IMAGES"
RENAME_FLAGS = ["--detection.class_names", "{red square: cherry}"]


@pytest.fixture
def annotations(tmp_path):
    return write_boxes(tmp_path / "boxes", image_count=30)


@pytest.fixture
def fit_command(model, annotations):
    config = {
        "base": "own_detector.yaml",
        "dvdet": {
            "host": {"model": model("smooth_owl_vit")},
            "heads": {"lr": 0.005, "vector_lr": 0.01, "precision": "fp32"},
        },
        "training": {"epochs": 2, "batch_size": 25, "checkpoint_steps": 1},
        "trainer": {"accelerator": "cpu", "min_steps": None},
    }
    Path("heads.yaml").write_text(yaml.safe_dump(config))
    return ["fit", "--config", "heads.yaml", "--train", str(annotations)]


def load_weights(run):
    return safetensors.torch.load_file(RunDirectory(run).dvdet_weights_path)


def read_validation_result(run):
    return RunDirectory(run).read_parts()["fit"]["training"]["held_back"]


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_untrained_heads_match_transformers(offline):
    offline("google/owlvit-base-patch32")
    [image] = require_images([SAMPLE_IMAGES / "coffee.png"])
    config = DvdetConfig(top_n=0, lr=None, heads=HeadConfig(precision="fp32"))
    detector = build_untrained_model(config, ["cup", "spoon"], build_host(config, [], 0, "cpu"))
    _, [regions] = detector.heads(detector.host.encode_views([(image, 0)]))
    directory = detector.host.source.fetch_directory()
    processor = transformers.AutoProcessor.from_pretrained(directory)
    inputs = processor(
        text=["a photo of a cup", "a photo of a spoon"], images=load_image(image.path), return_tensors="pt"
    )
    with torch.no_grad():
        expected = transformers.OwlViTForObjectDetection.from_pretrained(directory)(**inputs)
        scores = detector.classify_proposals(image, regions, slice(None))[0].sigmoid()
    assert expected.logits.max() > -2
    torch.testing.assert_close(scores, expected.logits[0].sigmoid(), atol=0.03, rtol=0)
    best_patches = expected.logits[0].argmax(0)
    expected_boxes = transformers.image_transforms.center_to_corners_format(expected.pred_boxes[0, best_patches])
    torch.testing.assert_close(regions.boxes[best_patches], expected_boxes, atol=0.01, rtol=0)


def test_fit_trains_a_usable_detector_without_reading_the_test_images(
    cli, fit_command, annotations, recipe, model, monkeypatch
):
    encoded_names = set()
    get_view_key = VisionEncoderHost._get_view_key

    def record_image(host, image_info, *arguments):
        encoded_names.add(Path(image_info.path).name)
        return get_view_key(host, image_info, *arguments)

    monkeypatch.setattr(MIN_IMAGES_TARGET, 3)
    monkeypatch.setattr(VisionEncoderHost, "_get_view_key", record_image)
    cli(*fit_command, *RENAME_FLAGS, "--training.epochs", 30, "--training.checkpoint_steps", 50, "--out", "run")
    cli("prepare", "--boxes", annotations, "--out", "questions")
    test_names = {Path(line.split(",")[0]).name for line in Path("questions/test.csv").read_text().splitlines()[1:]}
    assert len(encoded_names) == 24
    assert test_names and test_names.isdisjoint(encoded_names)

    events = EventAccumulator("run/tensorboard").Reload()
    validation_scores = [event.value for event in events.Scalars("val/boxes")]
    validation_result = read_validation_result("run")
    summary = RunDirectory("run").read_parts()["fit"]["training"]
    assert summary["view_scores"]["6"] == pytest.approx(max(validation_scores))
    assert validation_result["score"] == summary["view_scores"][str(summary["view_count"])]
    assert validation_result["score"] >= max(summary["view_scores"].values()) - 1
    assert validation_result["score"] > validation_scores[0] + 30
    assert "samples_boxes/1" in events.Tags()["images"]
    assert "val/boxes/cherry" in events.Tags()["scalars"]

    benchmark_flags = ["--benchmark", f"boxes={annotations}"]
    cli("test", "--config", "run/detector.yaml", *benchmark_flags, "--out", "tested")
    result = RunDirectory("tested").results()["boxes"]
    assert result["threshold"] == validation_result["threshold"]
    assert "cherry" in result["classes"]
    host_flags = ["--config", "detectors/owl_vit.yaml", "--detection.objects.init_args.model", model("smooth_owl_vit")]
    cli("test", *host_flags, *benchmark_flags, "--out", "host")
    assert result["score"] > RunDirectory("host").results()["boxes"]["score"] + 10
    assert {record["image"] for record in read_lines(Path("tested/predictions/boxes.jsonl"))} >= test_names
    assert result["n"] == 6
    cli("test", "--run", shutil.move("run", "moved"), *benchmark_flags, "--out", "retested")
    assert RunDirectory("retested").results()["boxes"] == result

    shutil.move("moved", "run")
    image_path = annotations.parent / "images/1.png"
    detection_text = json.loads(cli("detect", image_path, "--run", "run", "--json"))["prompt"]
    cli("fit", "--config", recipe, "--config", "run/detector.yaml", "--out", "vlm")
    assert json.loads(cli("ask", image_path, "What?", "--run", "vlm", "--json"))["detections"] == detection_text
    assert "cherr" in detection_text


def test_moved_export_gives_the_same_answers_without_its_runs_and_cache(
    cli, fit_command, recipe, model, table, tmp_path
):
    host_directory = shutil.copytree(model("smooth_owl_vit"), tmp_path / "smooth_owl_vit")
    vlm_directory = shutil.copytree(model("llava"), tmp_path / "llava")
    host_flags = ["--dvdet.host.model", host_directory]
    cli(*fit_command, *RENAME_FLAGS, *host_flags, "--training.epochs", 6, "--out", "runs/detector")
    vlm_flags = ["--config", recipe, "--config", "runs/detector/detector.yaml", "--model.name", vlm_directory]
    cli("fit", *vlm_flags, "--out", "runs/vlm")
    ask_command = ["ask", table.parent / "images", "What?", "How many?", "--json", "--run"]
    detect_command = ["detect", table.parent / "images", "--json", "--run"]
    expected_answers = cli(*ask_command, "runs/vlm")
    expected_detections = cli(*detect_command, "runs/detector")
    assert "cherr" in expected_answers

    for name in ("vlm", "detector"):
        cli("export", "--run", f"runs/{name}", "--out", f"exported/{name}")
    for directory in ("runs", "cache", host_directory, vlm_directory):
        shutil.rmtree(directory)
    files = read_files(shutil.move("exported", "moved"))
    assert not [path for path, content in files.items() if str(tmp_path.parent).encode() in content]
    assert cli(*ask_command, "moved/vlm") == expected_answers
    assert cli(*detect_command, "moved/detector") == expected_detections
    cli("test", "--run", "moved/vlm", "--benchmark", f"custom={table}")
    with pytest.raises(InputError, match="is inside the export"):
        cli(*ask_command, "moved/vlm", "--out", "moved/vlm/answers.csv")
    assert read_files("moved") == files


@pytest.mark.slow
def test_two_ranks_match_one_process(cli, process, fit_command):
    cli(*fit_command, "--out", "one")
    # With 126 views and batches of 25, rank 1 is idle in each epoch's last step.
    process(*fit_command, "--out", "two", "--trainer.devices", 2)
    torch.testing.assert_close(load_weights("one"), load_weights("two"), atol=2e-3, rtol=0)
    assert read_validation_result("one")["n"] == read_validation_result("two")["n"] == 3


def test_resumed_run_matches_an_uninterrupted_run(cli, fit_command, monkeypatch):
    cli(*fit_command, "--out", "uninterrupted")
    training_step = DvdetModule.training_step
    failure_steps = [4, 6, 9]

    def run_step_or_fail(module, batch, batch_idx):
        if module.global_step in failure_steps:
            raise InputError(f"killed at {failure_steps.pop(0)}")
        return training_step(module, batch, batch_idx)

    monkeypatch.setattr(DvdetModule, "training_step", run_step_or_fail)
    for _ in range(3):
        with pytest.raises(InputError, match="killed"):
            cli(*fit_command, "--out", "resumed")
    cli(*fit_command, "--out", "resumed")
    torch.testing.assert_close(load_weights("uninterrupted"), load_weights("resumed"), atol=0, rtol=0)
    assert read_validation_result("uninterrupted") == read_validation_result("resumed")


def test_heads_train_in_bf16_with_the_context_prompt_and_descriptors(cli, fit_command):
    Path("words.yaml").write_text("red square: [warm, bright]\n")
    flags = ["--dvdet.lr", 0.01, "--dvdet.top_n", 2, "--dvdet.descriptors", "words.yaml"]
    flags += ["--dvdet.update_steps", "null", "--dvdet.heads.precision", "bf16"]
    cli(*fit_command, *flags, "--detection.objects.threshold", 0.01, "--out", "run")
    weights = load_weights("run")
    assert weights["prompt"].any()
    assert weights["heads.class_vectors"].any()
    assert yaml.safe_load(Path("run/detector.yaml").read_text())["detection"]["objects"]["threshold"] == 0.01


def test_fit_warns_about_rare_classes_and_crowded_images_before_training(capsys, fit_command, annotations):
    coco = json.loads(annotations.read_text())
    coco["categories"].append({"id": 3, "name": "speck"})
    specks = [{"category_id": 3, "bbox": [3 * index, 50, 2, 2]} for index in range(20)]
    coco["annotations"] += [speck | {"image_id": image_id} for speck in specks for image_id in (0, 4, 8)]
    write_lines(annotations, [coco])
    run_command([*fit_command, "--trainer.fast_dev_run", "true"])
    stderr = capsys.readouterr().err.partition("Training 1/1")[0]
    assert "fewer than 10 boxes for training: blue square (" in stderr
    assert "10 boxes for testing" in stderr
    assert "returns at most 16 boxes, so it will undercount these images" in stderr
    assert ".png: 20" in stderr


def test_testing_only_on_training_images_is_rejected(cli, fit_command, annotations):
    cli(*fit_command, "--dvdet.heads.test_share", 0, "--training.epochs", 1, "--out", "run")
    with pytest.raises(InputError, match="was trained on all its images"):
        cli("test", "--run", "run", "--benchmark", f"boxes={annotations}")


def test_detect_warns_when_the_count_is_near_the_box_limit(capsys, annotations, monkeypatch):
    Path("limited.py").write_text(
        "from colour_detector import ColourDetector\nclass Limited(ColourDetector): most_boxes = lambda self: 6\n"
    )
    image_paths = [str(annotations.parent / f"images/{index}.png") for index in (2, 3)]
    monkeypatch.syspath_prepend(Path.cwd())
    run_command(["detect", *image_paths, "--detection.objects.class_path", "limited.Limited"])
    stderr = capsys.readouterr().err
    assert "3.png: 3 objects were detected, and Limited returns at most 6" in stderr
    assert "2.png" not in stderr


@pytest.mark.parametrize("init_args", ["{noun: circle}", "{copies: 12}"])
def test_calibrate_rejects_a_detector_with_low_f1(cli, untrained, annotations, init_args):
    with pytest.raises(InputError, match="Cannot calibrate ColourDetector on .*fit --config own_detector.yaml --train"):
        cli("calibrate", "--config", untrained, "--train", annotations, "--detection.objects.init_args", init_args)
    assert not Path("threshold.yaml").exists()


def test_drawn_captions_do_not_cover_small_objects():
    boxes = [[x, y, x + 0.03, y + 0.03] for x in np.arange(0.1, 0.9, 0.04) for y in np.arange(0.1, 0.9, 0.04)]
    detections = Detections(["cell"] * len(boxes), [0.9] * len(boxes), boxes)
    image = Image.new("RGB", (500, 500))
    difference = np.asarray(ImageChops.difference(draw_detections(image, [detections]), image))
    assert difference[:50].any()
    assert not any(difference[int(500 * y) + 7, int(500 * x) + 7].any() for x, y, _, _ in boxes)


@pytest.fixture
def encoder_calls(monkeypatch):
    """Return a list that receives the arguments of each call of OWL-ViT's vision encoder."""
    encoder_calls = []
    forward = OwlViTVisionEmbeddings.forward

    def record_and_forward(*arguments):
        encoder_calls.append(arguments)
        return forward(*arguments)

    monkeypatch.setattr(OwlViTVisionEmbeddings, "forward", record_and_forward)
    return encoder_calls


def test_trained_detector_reuses_the_cached_features_of_its_training_images(
    cli, fit_command, encoder_calls, monkeypatch
):
    cli(*fit_command, "--out", "run")
    image_paths = sorted(Path("boxes").rglob("*.png"))[:3]
    encoder_calls.clear()
    cached_output = cli("detect", "--config", "run/detector.yaml", "--json", *image_paths)
    assert not encoder_calls
    monkeypatch.setenv("DETINFUSE_CACHE", "empty_cache")
    assert cli("detect", "--config", "run/detector.yaml", "--json", *image_paths) == cached_output
    assert encoder_calls


@pytest.mark.parametrize(("tolerance", "min_images", "view_count"), [(100, 3, 1), (100, 4, 6), ("null", 3, 6)])
def test_trained_detector_encodes_only_the_kept_views(
    capsys, cli, fit_command, encoder_calls, monkeypatch, tolerance, min_images, view_count
):
    # There are three validation images.
    monkeypatch.setattr(MIN_IMAGES_TARGET, min_images)
    cli(*fit_command, "--training.epochs", 1, "--dvdet.heads.view_tolerance", tolerance, "--out", "run")
    image_paths = [str(draw_scene(Path(f"new/{index}.png"), 100 + index)) for index in range(10)]
    encoder_calls.clear()
    run_command(["detect", "--config", "run/detector.yaml", *image_paths])
    assert len(encoder_calls) == 10 * view_count
    progress_lines = [line for line in capsys.readouterr().err.splitlines() if re.search(r" \d+/\d+$", line)]
    assert progress_lines == [f"Detecting with own_detector {count}/10" for count in range(1, 11)]
