"""`model.quantization`, compared with the bitsandbytes layers of unmodified transformers and PEFT."""

import json
import sys
from pathlib import Path

import peft
import pytest
import stock
import torch
import transformers
from model_helpers import (
    CONVERSATIONS,
    answer_prompts,
    assert_loss_and_gradients_match,
    copy_with_config,
    create_model_builder,
    generate_stock_answers,
    make_prompt,
)
from scenes import draw_scene, read_lines

from detinfuse.backends.quantization import QuantizedLinear, preload_bitsandbytes
from detinfuse.config import memory_check
from detinfuse.data.images import require_images
from detinfuse.inference.config_loader import load_config
from detinfuse.models.builder import get_tuned_parameters
from detinfuse.models.families.llava import Llava
from detinfuse.utils import InputError

STOCK_OPTIONS = {"nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, "int8": {"load_in_8bit": True}}


@pytest.fixture
def image(tmp_path):
    return require_images([draw_scene(tmp_path / "1.png", 1)])[0]


def load_stock_model(model_directory, method):
    """Return the model in training mode, in which bitsandbytes on a CPU neither quantizes activations nor repacks."""
    preload_bitsandbytes()
    skipped_modules = ["model.vision_tower", "model.visual", "model.multi_modal_projector", "lm_head"]
    quantization = transformers.BitsAndBytesConfig(**STOCK_OPTIONS[method], llm_int8_skip_modules=skipped_modules)
    return transformers.AutoModelForImageTextToText.from_pretrained(
        model_directory, dtype=torch.float32, quantization_config=quantization, device_map="cpu"
    ).train()


@pytest.mark.parametrize(
    ("family", "method", "use_dora"),
    [
        ("llava", "nf4", False),
        ("llava", "int8", False),
        ("qwen", "nf4", True),
        ("llava_next", "nf4", False),
    ],
)
def test_loss_and_gradients_match_peft_on_bitsandbytes(model, image, family, method, use_dora):
    lora = {"rank": 3, "alpha": 5, "dropout": 0.0, "use_dora": use_dora}
    model_builder = create_model_builder(model(family), training=True, quantization=method, lora=lora)
    torch.manual_seed(0)
    lora_config = peft.LoraConfig(r=3, lora_alpha=5, use_dora=use_dora, target_modules=r".*language_model.*_proj")
    reference = peft.get_peft_model(load_stock_model(model(family), method), lora_config).get_base_model()
    for name, parameter in reference.named_parameters():
        if ".lora_" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)

    assert_loss_and_gradients_match(model_builder, model_builder.build_model(), reference, image)


@pytest.mark.parametrize(("method", "bits_per_weight"), [("nf4", 4), ("int8", 8)])
def test_only_the_language_models_blocks_are_quantized(model, image, method, bits_per_weight):
    model_builder = create_model_builder(model("llava"), quantization=method)
    base_builder = create_model_builder(model("llava"))
    prompts = [make_prompt(image, turns[:1]) for turns in CONVERSATIONS]
    processor = stock.load_processor(model("llava"))

    answers = answer_prompts(model_builder, prompts, 12)

    assert answers == generate_stock_answers(load_stock_model(model("llava"), method), processor, prompts, 12)
    modules = dict(model_builder.build_model().named_modules())
    layers = {path: module for path, module in modules.items() if isinstance(module, QuantizedLinear)}
    assert len(layers) == 2 * 7
    for path, layer in layers.items():
        assert "language_model.layers" in path
        assert 8 * layer.values.nbytes == bits_per_weight * layer.in_features * layer.out_features
    assert model_builder.get_cache_key() == base_builder.get_cache_key() | {"quantization": method}


@pytest.mark.parametrize("method", ["nf4", "int8"])
def test_bf16_training_keeps_no_dequantized_weight_for_the_backward_pass(model, image, method):
    model_builder = create_model_builder(model("llava"), training=True, quantization=method, precision="bf16")
    vlm = model_builder.build_model()
    parameters = [parameter.requires_grad_() for parameter in get_tuned_parameters(vlm).values()]
    batch = model_builder.create_packer().build_training_batch([[make_prompt(image, CONVERSATIONS[0])]], 4096)
    saved_shapes = set()

    def record_shape(tensor):
        saved_shapes.add(tuple(sorted(tensor.shape)))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_shape, lambda tensor: tensor):
        vlm.compute_loss(batch.micro_batches[0]).backward()

    assert saved_shapes and tuple(sorted(vlm.language_model.layers[0].mlp.up_proj.weight.shape)) not in saved_shapes
    assert all(parameter.grad.dtype == torch.float32 and parameter.grad.isfinite().all() for parameter in parameters)


def test_ask_gives_the_quantized_answers_of_test_and_shares_its_image_features(cli, untrained, table, monkeypatch):
    flags = ["--config", untrained, "--model.quantization", "nf4"]
    cli("test", "--config", untrained, "--out", "fp32")
    monkeypatch.setattr(Llava, "encode_images", None)
    cli("test", *flags, "--out", "nf4")
    records = read_lines(Path("nf4/predictions/custom.jsonl"))
    assert records != read_lines(Path("fp32/predictions/custom.jsonl"))

    for row, record in list(zip(read_lines(table), records, strict=True))[:3]:
        reply = json.loads(cli("ask", table.parent / row["image"], row["question"], *flags, "--short", "--json"))
        assert reply["answer"] == record["text"]


def test_unsupported_quantization_is_rejected_before_loading(model, cli, recipe, monkeypatch):
    quantized_directory = copy_with_config(model("llava"), quantization_config={"quant_method": "fp8"})
    with pytest.raises(InputError, match="model.quantization is nf4, but model.name .* is already quantized"):
        create_model_builder(quantized_directory, quantization="nf4")
    with pytest.raises(InputError, match="model.quantization int8 cannot be combined with trainer.strategy fsdp"):
        cli("fit", "--config", recipe, "--model.quantization", "int8", "--trainer.strategy", "fsdp")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(InputError, match=r"pip install '.\[quantization\]'"):
        create_model_builder(model("llava"), quantization="nf4")


def test_importing_bitsandbytes_cannot_reach_hub_kernels(tmp_path, monkeypatch):
    import kernels

    preload_bitsandbytes()
    monkeypatch.delitem(sys.modules, "bitsandbytes")
    # As bitsandbytes does on a CPU with AVX-512 bf16.
    Path("bitsandbytes.py").write_text("try:\n from kernels import get_kernel\nexcept Exception:\n get_kernel = None")
    monkeypatch.syspath_prepend(tmp_path)

    preload_bitsandbytes()

    assert sys.modules["bitsandbytes"].get_kernel is None
    assert sys.modules["kernels"] is kernels


@pytest.mark.parametrize(
    ("settings", "training", "message"),
    [
        ({}, False, "at least 14 GB of memory in bf16.*--model.quantization nf4"),
        ({"model.quantization": "int8"}, False, None),
        ({"model.quantization": "int8"}, True, "at least 13 GB of memory in int8.*--model.quantization nf4"),
        ({"model.quantization": "nf4"}, True, None),
        ({"model.quantization": "nf4", "model.lora.rank": 256}, True, r"--model.lora.rank \(now 256\)"),
    ],
)
def test_memory_check_of_a_7b_model_on_a_12_gb_gpu(monkeypatch, settings, training, message):
    monkeypatch.setattr(memory_check, "get_total_memory_bytes", lambda device: 12e9)
    config = load_config("base_7b.yaml", settings={"model.precision": "bf16"} | settings)
    if message:
        with pytest.raises(InputError, match=message):
            memory_check.check_memory(config, "cuda", training)
    else:
        memory_check.check_memory(config, "cuda", training)
