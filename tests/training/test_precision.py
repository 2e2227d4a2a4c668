"""`precision: auto` on processors with and without bf16, compared with fp32."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sample_images import SAMPLE_IMAGES
from scenes import read_lines, write_boxes, write_lines
from study_helpers import write_study
from training_helpers import assert_same_weights, stop_at

from detinfuse.backends.cpu_attention import use_per_head_attention
from detinfuse.data.images import require_images
from detinfuse.detection import TransformersDetector
from detinfuse.detection.cached_detector import CachedDetector
from detinfuse.inference.config_loader import load_config
from detinfuse.runs.directory import RunDirectory
from detinfuse.utils import InputError, device
from detinfuse.utils.cache import get_store_directory

AUTO = ["--model.precision", "auto"]


@pytest.fixture
def processor(monkeypatch, tmp_path):
    """Return a function that makes this process see a processor with or without bf16."""

    def simulate_processor(bf16):
        device.CPU_INFO.write_text("flags : avx2 avx512f avx512_bf16" if bf16 else "flags : avx2")
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bf16)
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")

    monkeypatch.setattr(device, "CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return simulate_processor


def read_precision(run, part):
    return RunDirectory(run).read_parts()[part]["identity"]["model"]["precision"]


def test_a_run_records_its_resolved_precision_and_features_are_cached_per_precision(cli, untrained, processor):
    cache_file_counts = []
    for bf16, name in ((False, "fp32"), (True, "bf16")):
        processor(bf16)
        cli("test", "--config", untrained, *AUTO, "--out", name)
        assert read_precision(name, "test") == name
        cache_file_counts.append(sum(path.is_file() for path in (get_store_directory() / "features").rglob("*")))
    assert cache_file_counts == [5, 10]


def get_precision_name(bf16):
    return "bf16" if bf16 else "fp32"


@pytest.mark.parametrize("out_flags", [[], ["--out", "runs/stopped"]], ids=["without_out", "with_out"])
@pytest.mark.parametrize("starts_in_bf16", [False, True])
def test_a_stopped_fit_resumes_in_its_precision(cli, recipe, processor, before_step, starts_in_bf16, out_flags):
    fit = ["fit", "--config", recipe, *AUTO, "--training.checkpoint_steps", 1]
    processor(starts_in_bf16)
    cli(*fit, "--out", "uninterrupted")
    before_step(stop_at(2))
    with pytest.raises(InputError, match="stopped by the test"):
        cli(*fit, *out_flags)
    processor(not starts_in_bf16)
    resumed_steps = []
    before_step(lambda module: resumed_steps.append(module.global_step))
    cli(*fit, *out_flags)
    [run] = Path("runs").iterdir()
    assert resumed_steps == [2, 3]
    assert_same_weights("uninterrupted", run)
    assert read_precision(run, "fit") == get_precision_name(starts_in_bf16)
    assert (run / "config.yaml").read_text() == Path("uninterrupted/config.yaml").read_text()
    assert device.choose_precision("auto", "cpu") == get_precision_name(not starts_in_bf16)


@pytest.mark.parametrize("out_flags", [[], ["--out", "run/tests/stopped"]], ids=["without_out", "with_out"])
@pytest.mark.parametrize("starts_in_bf16", [False, True])
def test_a_stopped_test_resumes_in_its_precision(cli, recipe, processor, starts_in_bf16, out_flags):
    processor(starts_in_bf16)
    cli("fit", "--config", recipe, *AUTO, "--trainer.max_steps", 1, "--out", "run")
    cli("test", "--run", "run", *out_flags)
    [predictions] = Path("run/tests").glob("*/predictions/custom.jsonl")
    records = read_lines(predictions)
    # A changed answer shows that it is not generated again.
    records[0]["text"] += "?"
    write_lines(predictions, records[:5])
    processor(not starts_in_bf16)
    cli("test", "--run", "run", *out_flags)
    [test_directory] = Path("run/tests").iterdir()
    resumed_records = read_lines(predictions)
    assert (len(resumed_records), resumed_records[0]) == (14, records[0])
    assert read_precision(test_directory, "test") == get_precision_name(starts_in_bf16)


def test_auto_does_not_resume_a_run_whose_precision_was_explicit(cli, recipe, processor):
    processor(bf16=False)
    fit = ["fit", "--config", recipe, "--trainer.max_steps", 1]
    explicit_run = cli(*fit, "--model.precision", "bf16").strip()
    auto_run = cli(*fit, *AUTO).strip()
    assert [read_precision(run, "fit") for run in (explicit_run, auto_run)] == ["bf16", "fp32"]
    with pytest.raises(InputError, match="model.precision: was fp32, is now bf16"):
        cli(*fit, "--model.precision", "bf16", "--out", auto_run)


@pytest.fixture
def auto_detector(tmp_path):
    """Flags for a tiny random DETR with `precision: auto`."""
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 1, "decoder_layers": 1}
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=4, **sizes)
    torch.manual_seed(0)
    transformers.DetrForObjectDetection(config).save_pretrained(tmp_path / "detr")
    transformers.DetrImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "detr")
    arguments = {"model": str(tmp_path / "detr"), "precision": "auto"}
    choice = {"class_path": "detinfuse.detection.TransformersDetector", "init_args": arguments}
    return ["--detection.objects", json.dumps(choice)]


@pytest.mark.parametrize("starts_in_bf16", [False, True])
def test_a_fit_keeps_its_detectors_precision_too(cli, recipe, processor, auto_detector, starts_in_bf16):
    fit = ["fit", "--config", recipe, *AUTO, *auto_detector, "--trainer.max_steps", 1]
    processor(starts_in_bf16)
    run = cli(*fit)
    identity = RunDirectory(run.strip()).read_parts()["fit"]["identity"]
    assert ("encoder_precision" in identity["detection"]["objects"]) == starts_in_bf16
    processor(not starts_in_bf16)
    assert cli(*fit) == run


@pytest.mark.parametrize("starts_in_bf16", [False, True])
def test_a_test_of_boxes_keeps_its_detectors_precision(
    cli, untrained, processor, auto_detector, tmp_path, starts_in_bf16
):
    benchmark = f"boxes={write_boxes(tmp_path / 'boxes')}"
    for bf16 in (starts_in_bf16, not starts_in_bf16):
        processor(bf16)
        cli("test", "--config", untrained, *AUTO, *auto_detector, "--benchmark", benchmark)
    [test_directory] = Path("runs").iterdir()
    identity = RunDirectory(test_directory).read_parts()["test"]["identity"]
    assert ("encoder_precision" in identity["detection"]["objects"]) == starts_in_bf16


@pytest.mark.slow
@pytest.mark.parametrize("starts_in_bf16", [False, True])
def test_a_resumed_study_is_not_trained_again_and_its_new_arms_follow(
    cli, recipe, processor, monkeypatch, starts_in_bf16
):
    # The arms' processes do not have the simulated processor, so `has_bf16` is patched in them.
    Path("patches").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(Path("patches").absolute()), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    arms = {"infused": None}
    for bf16 in (starts_in_bf16, not starts_in_bf16):
        processor(bf16)
        Path("patches/sitecustomize.py").write_text(
            f"from detinfuse.utils import device\ndevice.has_bf16 = lambda device: {bf16}\n"
        )
        cli("study", "--config", write_study(recipe, arms=arms), *AUTO)
        arms["plain"] = {"at_test": {"detection.in_testing": False}}
    assert len(list(Path("runs").glob("*/adapter"))) == 1
    assert {read_precision(f"runs/study/arms/{arm}/seed0", "test") for arm in arms} == {
        get_precision_name(starts_in_bf16)
    }


@pytest.mark.parametrize(
    ("model_precision", "detector_precision"), [("auto", "auto"), ("bf16", "auto"), ("fp32", None)]
)
def test_fp32_also_applies_to_the_detector(model_precision, detector_precision):
    recipe = load_config(["smolvlm_tfi"], None, {"model.precision": model_precision})
    assert recipe.detection.objects.init_args.get("precision") == detector_precision


def test_detr_in_bf16_finds_the_same_objects_and_is_cached_separately(processor):
    processor(bf16=True)
    size = {"shortest_edge": 320, "longest_edge": 640}
    [image] = require_images([SAMPLE_IMAGES / "coffee.png"])
    detectors = [CachedDetector(TransformersDetector(size=size, precision=name), 0.9) for name in ("fp32", "auto")]
    for detector in detectors:
        detector.populate_cache([(image, "")])
    exact, rounded = (detector.get_unfiltered_detections(image).filter_by_score(0.9) for detector in detectors)
    assert list(exact.labels) == list(rounded.labels) != [] and not np.array_equal(exact.boxes, rounded.boxes)
    np.testing.assert_allclose(rounded.boxes, exact.boxes, atol=0.01)
    assert detectors[0].get_portable_cache_key() == detectors[1].get_portable_cache_key()


def test_per_head_attention_gives_the_features_of_transformers():
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = transformers.SiglipVisionConfig(**sizes, image_size=64, vision_use_head=False)
    vision_encoder, pixels = transformers.SiglipVisionModel(config).eval(), torch.randn(2, 3, 64, 64)
    with torch.no_grad():
        exact = vision_encoder(pixels).last_hidden_state
        use_per_head_attention(vision_encoder.bfloat16())
        actual = vision_encoder(pixels.bfloat16()).last_hidden_state
    assert config._attn_implementation != "sdpa" and (actual - exact).norm() < 0.02 * exact.norm()


def test_without_bf16_detrs_cache_key_needs_no_torch(processor, monkeypatch):
    processor(bf16=False)
    exact = TransformersDetector().identity()
    monkeypatch.setitem(sys.modules, "torch", None)
    assert TransformersDetector(precision="auto").identity() == exact
