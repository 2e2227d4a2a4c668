"""The int8 image encoders, compared with the same layers in fp32."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from model_helpers import create_model_builder
from sample_images import SAMPLE_IMAGES
from torch import nn

from detinfuse.backends.int8 import Int8Linear, compute_channel_statistics, quantize_weight
from detinfuse.data.images import load_image, require_images
from detinfuse.detection import TransformersDetector, transformers_detector
from detinfuse.detection.cached_detector import CachedDetector
from detinfuse.inference.config_loader import load_config
from detinfuse.runs.directory import RunDirectory
from detinfuse.utils import InputError
from detinfuse.utils.cache import get_store_directory
from detinfuse.utils.device import has_int8_kernels
from detinfuse.utils.workarounds import build_onednn_int8_linear

pytestmark = pytest.mark.skipif(not has_int8_kernels("cpu"), reason="needs an x86 CPU")

# Not one of the calibration images.
IMAGE_PATH = SAMPLE_IMAGES / "camera.png"


def compute_relative_error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


def test_the_largest_inputs_do_not_saturate_the_integer_product():
    torch.manual_seed(0)
    weight, scales = quantize_weight(torch.cat([torch.ones(1, 64), -torch.ones(1, 64), torch.randn(30, 64)]))
    inputs = torch.full((8, 64), 255, dtype=torch.uint8)

    actual = build_onednn_int8_linear(weight, scales, 0)(inputs)

    torch.testing.assert_close(actual, (inputs.long() @ weight.long().t()) * scales)


@pytest.mark.parametrize(("input_size", "output_size"), [(128, 256), (256, 128), (33, 7)])
def test_a_linear_layer_tolerates_an_outlier_channel_and_an_outlier_token(input_size, output_size):
    torch.manual_seed(0)
    layer = nn.Linear(input_size, output_size).requires_grad_(False)
    calibration_inputs, inputs = torch.randn(2, 2, 150, input_size)
    for tokens in (calibration_inputs, inputs):
        tokens[..., 3] += 200
    inputs[0, 0] *= 1000
    int8_layer = Int8Linear(layer, compute_channel_statistics(calibration_inputs))

    errors = (int8_layer(inputs) - layer(inputs)).norm(dim=-1)

    centered_outputs = layer(inputs) - layer(calibration_inputs).mean((0, 1))
    assert (errors / centered_outputs.norm(dim=-1)).max() < 0.05
    # A token's output does not depend on the other tokens.
    assert torch.equal(int8_layer(inputs[1, 5:9]), int8_layer(inputs)[1, 5:9])


@pytest.mark.parametrize(
    ("family", "precision"),
    [*((family, "fp32") for family in ("llava", "qwen", "qwen3_vl", "internvl", "gemma3")), ("small_smolvlm", "bf16")],
)
def test_image_features_are_close_to_the_unquantized_ones(model, family, precision):
    features = []
    for method in (None, "int8"):
        builder = create_model_builder(model(family), precision=precision, vision_quantization=method)
        features += builder.build_model().encode_images([builder.family.preprocess_image(load_image(IMAGE_PATH))])
    expected, actual = features

    assert actual.dtype == expected.dtype and 0 < compute_relative_error(actual, expected.float()) < 0.05


def test_a_run_records_int8_and_its_features_are_cached_separately(cli, untrained):
    cli("test", "--config", untrained, "--out", "fp32")
    cli("test", "--config", untrained, "--model.vision_quantization", "int8", "--out", "int8")

    fp32_identity, int8_identity = (RunDirectory(name).get_identity("test")["model"] for name in ("fp32", "int8"))
    assert "vision_quantization" not in fp32_identity
    assert int8_identity == fp32_identity | {"vision_quantization": "int8"}
    assert len(list((get_store_directory() / "features").iterdir())) == 2


def test_int8_is_not_in_the_cache_keys_on_a_gpu(model, monkeypatch):
    monkeypatch.setattr(transformers_detector, "select_device", lambda: "cuda")
    builders = [
        create_model_builder(model("llava"), device="cuda", vision_quantization=name) for name in (None, "int8")
    ]

    assert builders[0].get_cache_key() == builders[1].get_cache_key()
    assert TransformersDetector(quantization="int8").identity() == TransformersDetector().identity()


@pytest.mark.skipif(torch.cuda.is_available(), reason="int8 applies only without a GPU")
def test_detr_in_int8_finds_the_same_objects_and_is_cached_separately():
    size = {"shortest_edge": 320, "longest_edge": 640}
    [image] = require_images([IMAGE_PATH])
    detectors = [CachedDetector(TransformersDetector(size=size, quantization=name), 0.9) for name in (None, "int8")]
    for detector in detectors:
        detector.populate_cache([(image, "")])

    expected, actual = (detector.get_unfiltered_detections(image).filter_by_score(0.9) for detector in detectors)
    assert list(actual.labels) == list(expected.labels) != [] and not np.array_equal(actual.boxes, expected.boxes)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.02)
    assert detectors[0].get_portable_cache_key() == detectors[1].get_portable_cache_key()


def test_the_int8_option_keeps_the_recipes_detector_and_threshold():
    default, int8 = (
        load_config(["smolvlm_tfi", *options]).detection.objects for options in ([], ["options/int8.yaml"])
    )

    assert int8.init_args == default.init_args | {"quantization": "int8"}
    assert int8.threshold == default.threshold


@pytest.mark.skipif(torch.cuda.is_available(), reason="int8 applies only without a GPU")
def test_unsupported_models_are_rejected(model):
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    config = transformers.DetrConfig(backbone_config=backbone, d_model=32, encoder_layers=1, decoder_layers=1)
    transformers.DetrForObjectDetection(config).save_pretrained("detr")
    transformers.DetrImageProcessor().save_pretrained("detr")

    with pytest.raises(InputError, match="quantization is int8, but .*detr is not a DETR with a timm ResNet"):
        TransformersDetector(model=str(Path("detr").absolute()), quantization="int8").load("cpu")
    with pytest.raises(InputError, match="model.vision_quantization is int8, but .* runs without prefix sharing"):
        create_model_builder(model("llava_next"), vision_quantization="int8")
