"""The detectors and the server on a GPU, each against its result on a CPU."""

import base64
import json
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from environment import build_command
from gpu import GPU_DEVICE, skip_without_gpu
from scenes import draw_scene, write_boxes

from detinfuse.data.images import load_image
from detinfuse.detection import GroundingDino, OwlVit, Picture, TransformersDetector

pytestmark = [pytest.mark.gpu, skip_without_gpu]


@pytest.fixture(autouse=True)
def _disable_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    # For subprocesses.
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")


def write_detr(directory):
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=4, init_std=0.3, **sizes)
    transformers.DetrForObjectDetection(config).save_pretrained(directory)
    transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 128}).save_pretrained(directory)
    return str(directory)


@pytest.mark.parametrize(
    ("detector_class", "name"), [(TransformersDetector, "detr"), (OwlVit, "owl_vit"), (GroundingDino, "grounding_dino")]
)
def test_a_detector_finds_the_boxes_of_a_cpu_in_a_batch_of_mixed_sizes(model, tmp_path, detector_class, name):
    directory = write_detr(tmp_path / name) if name == "detr" else model(name)
    images = [load_image(draw_scene(tmp_path / f"{index}.png", index)) for index in (1, 2, 4)]
    pictures = [Picture(image, phrases=("red cup", "car")) for image in images]

    def detect_boxes(device, batch):
        detector = detector_class(model=directory)
        detector.load(device)
        # Rounding can reorder boxes with nearly equal scores.
        return [np.sort(detections.boxes, axis=0) for detections in detector.detect(batch)]

    for picture, boxes in zip(pictures, detect_boxes(GPU_DEVICE, pictures), strict=True):
        assert len(boxes) > 0
        np.testing.assert_allclose(boxes, detect_boxes("cpu", [picture])[0], atol=5e-3)


def test_a_detector_trains_with_the_losses_of_a_cpu(cli, model, tmp_path):
    pytest.importorskip("scipy")
    arguments = ["fit", "--config", "own_detector.yaml", "--train", write_boxes(tmp_path / "labels", 12)]
    arguments += ["--dvdet.host.model", model("smooth_owl_vit"), "--dvdet.heads.precision", "fp32"]
    arguments += ["--trainer.min_steps", "null", "--trainer.max_steps", 4, "--trainer.devices", 1]
    losses = []
    for run, device in {"expected": "cpu", "actual": GPU_DEVICE}.items():
        cli(*arguments, "--trainer.accelerator", device, "--out", run)
        losses.append(torch.load(f"{run}/checkpoints/training.ckpt")["callbacks"]["Throughput"]["losses"])
    assert len(losses[0]) == 4
    assert losses[1] == pytest.approx(losses[0], rel=0.05)


def request_answer(base_url, image_path, question):
    image_url = f"data:image/png;base64,{base64.b64encode(image_path.read_bytes()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": image_url}}, {"type": "text", "text": question}]
    body = json.dumps({"model": "any", "messages": [{"role": "user", "content": content}]}).encode()
    request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=300) as response:
        return json.load(response)["choices"][0]["message"]["content"]


def test_the_server_gives_concurrent_clients_the_answers_of_a_cpu(model, tmp_path, monkeypatch):
    image_paths = [draw_scene(Path(f"{index}.png"), index) for index in (1, 2, 3)]
    requests = [(path, question) for question in ("Is there a red square?", "How many?") for path in image_paths]
    flags = ["--model.name", model("llava"), "--model.precision", "fp32", "--testing.max_new_tokens", 40]
    flags += ["--detection.objects.class_path", "colour_detector.ColourDetector"]

    def request_answers(client_count):
        with subprocess.Popen(build_command("serve", "--port", 0, *flags), stdout=subprocess.PIPE, text=True) as server:
            try:
                base_url = server.stdout.readline().strip()
                with ThreadPoolExecutor(client_count) as executor:
                    return list(executor.map(lambda request: request_answer(base_url, *request), requests))
            finally:
                server.kill()

    answers = request_answers(client_count=4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert answers == request_answers(client_count=1)
    assert len(set(answers)) > 1
