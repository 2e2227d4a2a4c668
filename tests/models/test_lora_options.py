"""`model.lora`'s options and stock adapters, compared with unmodified PEFT on separate sequences."""

import json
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
    create_model_builder,
    generate_stock_answers,
    make_prompt,
)
from scenes import draw_scene

from detinfuse.data.images import require_images
from detinfuse.models import decoding
from detinfuse.models.adapters import save_adapter
from detinfuse.models.builder import ModelBuilder, get_tuned_parameters
from detinfuse.models.control_adapter import write_control_adapter
from detinfuse.models.fused_llama import FusedLlamaLayer
from detinfuse.models.lora import find_lora_layers
from detinfuse.utils import InputError
from detinfuse.utils.distributed import DistributedContext

LORA = {"rank": 3, "alpha": 5, "dropout": 0.0}
ALL_PROJECTIONS = r".*language_model.*_proj"
MAX_NEW_TOKENS = 8


@pytest.fixture
def image(tmp_path):
    return require_images([draw_scene(tmp_path / "1.png", 1)])[0]


@pytest.fixture
def prompts(image):
    return [make_prompt(image, turns[:1]) for turns in CONVERSATIONS]


def create_stock_model(model_directory, **options):
    """Return a PEFT model with noise on all of its LoRA parameters."""
    torch.manual_seed(0)
    network = transformers.AutoModelForImageTextToText.from_pretrained(model_directory, dtype=torch.float32)
    lora_config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": ALL_PROJECTIONS} | options)
    reference = peft.get_peft_model(network, lora_config).eval()
    for name, parameter in reference.named_parameters():
        if ".lora_" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return reference


def copy_with_random_biases(model_directory):
    """Save a copy of a model whose biases are not zero, as they are after initialization, and return its path."""
    torch.manual_seed(0)
    network = transformers.AutoModelForImageTextToText.from_pretrained(model_directory)
    for name, parameter in network.named_parameters():
        if name.endswith("_proj.bias"):
            parameter.data.normal_()
    network.save_pretrained("biased")
    transformers.AutoProcessor.from_pretrained(model_directory).save_pretrained("biased")
    return str(Path("biased").absolute())


@pytest.mark.parametrize(
    ("family", "options", "stock_targets", "kernels"),
    [
        ("llava", {"use_dora": True}, ALL_PROJECTIONS, "fused"),
        ("llava", {"use_dora": True}, ALL_PROJECTIONS, "gpu"),
        ("llava", {"use_rslora": True, "target_modules": "all-linear"}, ALL_PROJECTIONS, "fused"),
        ("llava", {"target_modules": ["q_proj", "v_proj"]}, r".*language_model.*[qv]_proj", "cpu"),
        ("llava", {"use_dora": True, "use_rslora": True, "target_modules": ["mlp.down_proj"]}, ["down_proj"], "fused"),
        ("llava", {"target_modules": r".*\.1\.mlp\.(up|gate)_proj"}, r".*\.1\.mlp\.(up|gate)_proj", "fused"),
        ("qwen", {"use_dora": True}, ALL_PROJECTIONS, "cpu"),
        ("llava_next", {"use_dora": True, "target_modules": ["o_proj"]}, ["o_proj"], "cpu"),
    ],
)
def test_loss_and_gradients_match_peft(model, image, monkeypatch, family, options, stock_targets, kernels):
    if kernels == "gpu":
        monkeypatch.setattr(ModelBuilder, "_use_cpu_kernels", lambda *_: None)
    directory = copy_with_random_biases(model(family)) if family == "qwen" else model(family)
    model_builder = create_model_builder(directory, training=True, lora=LORA | options)
    vlm = model_builder.build_model()
    reference = create_stock_model(directory, **options | {"target_modules": stock_targets})

    assert isinstance(vlm.language_model.layers[0], FusedLlamaLayer) == (kernels == "fused")
    assert_loss_and_gradients_match(model_builder, vlm, reference.get_base_model(), image)


def test_dora_with_dropout_matches_peft_for_the_same_mask(model):
    directory = copy_with_random_biases(model("qwen"))
    lora = LORA | {"dropout": 0.4, "use_dora": True}
    vlm = create_model_builder(directory, training=True, lora=lora).build_model().train()
    reference = create_stock_model(directory, use_dora=True, lora_dropout=0.4).get_base_model().train()
    path = "model.language_model.layers.0.self_attn.q_proj"
    layers = [vlm.network.get_submodule(path), reference.get_submodule(path)]
    names = [name for name, _ in layers[1].named_parameters() if "lora_" in name]
    for name in names:
        layers[0].get_parameter(name).requires_grad_().data.copy_(layers[1].get_parameter(name))
    inputs = torch.randn(1, 7, layers[1].in_features, requires_grad=True)

    results = []
    for layer in layers:
        torch.manual_seed(1)
        outputs = layer(inputs)
        gradients = torch.autograd.grad(outputs.square().sum(), [inputs, *map(layer.get_parameter, names)])
        results.append([outputs, *gradients])

    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("family", ["llava", "qwen"])
def test_new_dora_in_bf16_equals_the_base_model_and_has_gradients(model, image, family):
    model_builder = create_model_builder(model(family), training=True, precision="bf16", lora=LORA | {"use_dora": True})
    vlm = model_builder.build_model()
    parameters = {name: parameter.requires_grad_() for name, parameter in get_tuned_parameters(vlm).items()}
    batch = model_builder.create_packer().build_training_batch([[make_prompt(image, CONVERSATIONS[1])]], 4096)
    loss = vlm.compute_loss(batch.micro_batches[0])
    loss.backward()

    with vlm.disable_adapter():
        assert loss == vlm.compute_loss(batch.micro_batches[0])
    # A's gradient is zero while B is.
    assert all(parameter.grad.any() != (".lora_A." in name) for name, parameter in parameters.items())


@pytest.mark.parametrize("merges_lora", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True, "use_rslora": True},
        # These also match the vision encoder, and `all-linear` the projector.
        {"target_modules": ["q_proj", "v_proj"]},
        {"use_dora": True, "target_modules": "all-linear"},
    ],
)
def test_a_stock_adapter_gives_the_answers_of_peft(model, image, prompts, options, merges_lora):
    reference = create_stock_model(model("llava"), **options)
    reference.save_pretrained("adapter")
    expected_answers = generate_stock_answers(reference, stock.load_processor(model("llava")), prompts, MAX_NEW_TOKENS)
    # The base model's cached features must not be used for an adapter that changes them.
    base_builder = create_model_builder(model("llava"))
    base_builder.build_model().cache_image_features([image], base_builder.feature_cache, DistributedContext("cpu"))

    model_builder = create_model_builder(model("llava"), adapter="adapter")
    model_builder.merges_lora = merges_lora

    assert answer_prompts(model_builder, prompts, MAX_NEW_TOKENS) == expected_answers
    assert answer_prompts(base_builder, prompts, MAX_NEW_TOKENS) != expected_answers


def test_a_saved_dora_adapter_loads_in_peft_and_its_control_is_the_base_model(model, prompts):
    lora = LORA | {"use_dora": True, "use_rslora": True, "target_modules": ["q_proj", "down_proj"]}
    model_builder = create_model_builder(model("llava"), training=True, lora=lora)
    vlm = model_builder.build_model()
    torch.manual_seed(0)
    for parameter in get_tuned_parameters(vlm).values():
        parameter.data += 0.2 * torch.randn_like(parameter)
    batch = model_builder.create_packer().build_generation_batch(prompts, MAX_NEW_TOKENS)
    for name in ("adapter", "control"):
        Path(name).mkdir()
    save_adapter(Path("adapter"), model_builder.get_lora_config(), get_tuned_parameters(vlm), {})
    write_control_adapter(Path("adapter"), None, Path("control"))

    network = transformers.AutoModelForImageTextToText.from_pretrained(model("llava"))
    processor = stock.load_processor(model("llava"))
    base_answers = generate_stock_answers(network, processor, prompts, MAX_NEW_TOKENS)
    reference = peft.PeftModel.from_pretrained(network, "adapter")
    tuned_answers = generate_stock_answers(reference, processor, prompts, MAX_NEW_TOKENS)
    assert list(find_lora_layers(network)) == list(find_lora_layers(vlm.network))
    assert decoding.generate_answers(vlm, batch) == tuned_answers != base_answers
    control_builder = create_model_builder(model("llava"), adapter="control")
    assert answer_prompts(control_builder, prompts, MAX_NEW_TOKENS) == base_answers


@pytest.mark.parametrize(
    ("target_modules", "message"),
    [
        (["q_proj", "v_prj"], r"v_prj matches no linear layer.*\[q_proj, k_proj"),
        (["lm_head"], "lm_head matches no linear layer"),
        ("q_proj", "q_proj matches no linear layer"),
        (["embed_tokens"], "(?s)can be trained.*language_model.embed_tokens"),
        (".*q_proj", "(?s)can be trained.*vision_tower"),
        ("(q_proj", "not a regular expression"),
        ([], "target_modules"),
    ],
)
def test_unsupported_target_modules_are_rejected_before_loading(model, target_modules, message):
    with pytest.raises(InputError, match=message):
        create_model_builder(model("llava"), training=True, lora={"target_modules": target_modules})


@pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|aLoRA)")
@pytest.mark.parametrize(
    ("options", "saved_options", "lora", "message"),
    [
        ({}, {"alora_invocation_tokens": [5]}, None, "uses PEFT's alora_invocation_tokens"),
        ({"target_modules": ["o_proj", "lm_head"]}, {}, None, "LoRA on the embeddings"),
        ({"target_modules": ["embed_tokens"]}, {}, None, "LoRA on the embeddings"),
        ({"target_modules": ["q_proj"]}, {}, {}, "outside the language model cannot be trained"),
        ({}, {}, {"use_dora": True}, "model.lora.use_dora is True, but .* model.adapter"),
        ({}, {}, {"target_modules": ["q_proj"]}, "model.lora.target_modules is .* model.adapter"),
    ],
)
def test_an_adapter_is_rejected_if_an_option_would_be_ignored(model, options, saved_options, lora, message):
    create_stock_model(model("llava"), **options).save_pretrained("adapter")
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | saved_options))
    with pytest.raises(InputError, match=message):
        create_model_builder(model("llava"), training=lora is not None, adapter="adapter", lora=lora or {})


def test_only_options_that_are_set_enter_the_identity(model):
    for options in ({}, {"use_dora": True}, {"use_rslora": True}, {"target_modules": ["q_proj"]}):
        model_builder = create_model_builder(model("llava"), training=True, lora=LORA | options)
        assert model_builder.get_cache_key()["lora"] == LORA | options
