"""Packed weights and fused layers on a CPU, compared with plain PyTorch and PEFT."""

import shutil
import weakref

import pytest
import stock
import torch
import transformers
from model_helpers import answer_prompts, create_model_builder, generate_stock_answers, make_prompt
from peft import LoraConfig, get_peft_model
from scenes import draw_scene

from detinfuse.backends import cpu_kernels
from detinfuse.data.images import require_images
from detinfuse.models import decoding
from detinfuse.models.fused_llama import FusedLlamaLayer

WEIGHT_TRANSFORMS = {
    "published in bf16": lambda weight: weight.bfloat16().float(),
    "trained in fp32": lambda weight: weight,
    "above the range of fp16": lambda weight: (weight * 1e6).bfloat16().float(),
    "below the range of fp16": lambda weight: (weight * 1e-8).bfloat16().float(),
}
MAX_NEW_TOKENS = 12


@pytest.fixture
def prompts(tmp_path):
    images = require_images([draw_scene(tmp_path / f"{index}.png", index) for index in (1, 2)])
    return [make_prompt(image, [question]) for image in images for question in ("Why?", "How many are there?")][:3]


def assert_close(actual, expected):
    assert (actual - expected).norm() < 1e-6 * expected.norm()


@pytest.mark.parametrize("weight_kind", WEIGHT_TRANSFORMS)
@pytest.mark.parametrize("engine", ["x86", "none"])
def test_linear_kernels_keep_fp32_accuracy(weight_kind, engine, monkeypatch):
    if engine == "none":
        monkeypatch.setattr(cpu_kernels, "_can_store_in_fp16", lambda _: False)
        monkeypatch.setattr(cpu_kernels, "_has_onednn", lambda _: False)
    torch.manual_seed(0)
    weight = WEIGHT_TRANSFORMS[weight_kind](torch.randn(70, 33))
    inputs = torch.randn(2, 5, 33)
    gradient = torch.randn(2, 5, 70)
    bias = weight[:, 0].clone()
    expected = inputs.double() @ weight.double().T + bias

    assert_close(cpu_kernels.build_packed_linear(weight, bias)(inputs), expected)
    expected_activations = torch.nn.functional.gelu(expected, approximate="tanh")
    assert_close(cpu_kernels.build_packed_linear(weight, bias, with_gelu=True)(inputs), expected_activations)
    outputs = cpu_kernels.build_differentiable_linear(weight, bias, may_pack=True)(inputs.requires_grad_())
    outputs.backward(gradient)
    assert_close(outputs, expected)
    assert_close(inputs.grad, gradient.double() @ weight.double())


@pytest.mark.parametrize("pack", [True, False])
def test_a_shared_linear_layer_is_replaced_everywhere_and_packing_frees_its_weight(pack):
    network = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()).requires_grad_(False)
    network.append(network[0])
    inputs = torch.randn(3, 8)
    expected = network(inputs)
    weight_reference = weakref.ref(network[0].weight)

    cpu_kernels.use_fast_linears(network, pack)

    assert isinstance(network[0], cpu_kernels.PackedLinear if pack else cpu_kernels.FrozenLinear)
    assert network[2] is network[0]
    assert (weight_reference() is None) == pack
    assert network[0].weight.dtype == torch.float32
    assert_close(network(inputs), expected)


def save_bf16_copy(model_directory):
    """Save the model in bf16 as `published`, and return that copy loaded in fp32."""
    shutil.copytree(model_directory, "published")
    network = transformers.AutoModelForImageTextToText.from_pretrained(model_directory, dtype=torch.bfloat16)
    network.save_pretrained("published")
    return transformers.AutoModelForImageTextToText.from_pretrained("published", dtype=torch.float32)


@pytest.mark.parametrize("family", ["qwen", "qwen3_vl", "internvl", "gemma3"])
def test_answers_with_fp16_storage_match_generate(model, family, prompts):
    reference = save_bf16_copy(model(family))
    expected_answers = generate_stock_answers(reference, stock.load_processor(model(family)), prompts, MAX_NEW_TOKENS)
    assert answer_prompts(create_model_builder("published"), prompts, MAX_NEW_TOKENS) == expected_answers


@pytest.mark.parametrize(
    ("projections", "lora_bias", "is_fused"),
    [("q|k|v|o|gate|up|down", False, True), ("o", False, True), ("q|v", False, False), ("o", True, False)],
)
@pytest.mark.filterwarnings("ignore:`lora_bias=True` was passed")
def test_answers_match_peft_with_the_adapter_enabled_and_disabled(model, prompts, projections, lora_bias, is_fused):
    torch.manual_seed(0)
    targets = rf".*language_model.*\.({projections})_proj"
    lora_config = LoraConfig(
        r=3, lora_alpha=5, lora_dropout=0.1, target_modules=targets, init_lora_weights=False, lora_bias=lora_bias
    )
    reference = get_peft_model(save_bf16_copy(model("llava")), lora_config).eval()
    reference.save_pretrained("adapter")
    processor = stock.load_processor(model("llava"))
    tuned_answers = generate_stock_answers(reference, processor, prompts, MAX_NEW_TOKENS)
    with reference.disable_adapter():
        base_answers = generate_stock_answers(reference, processor, prompts, MAX_NEW_TOKENS)

    model_builder = create_model_builder("published", adapter="adapter")
    model_builder.merges_lora = False
    vlm = model_builder.build_model()
    batch = model_builder.create_packer().build_generation_batch(prompts, MAX_NEW_TOKENS)

    assert isinstance(vlm.language_model.layers[0], FusedLlamaLayer) == is_fused
    with vlm.disable_adapter():
        assert decoding.generate_answers(vlm, batch) == base_answers
    assert decoding.generate_answers(vlm, batch) == tuned_answers != base_answers
    assert not any(parameter.requires_grad for parameter in vlm.parameters())
