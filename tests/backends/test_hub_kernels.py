"""No model fetches a kernel from the hub, even where the environment enables them, as transformers does by default."""

import json
from pathlib import Path

import kernels
import pytest
import torch
import transformers
from model_helpers import copy_with_config
from safetensors.torch import load_file, save_file
from transformers.integrations import hub_kernels

from detinfuse.backends.pretrained import load_pretrained
from detinfuse.utils import InputError


@pytest.fixture(autouse=True)
def requested_kernels(monkeypatch):
    """Record each attempt to fetch a kernel, and fail it as on a machine without a network."""
    requests = []

    def fetch_kernel(repository, *arguments, **options):
        requests.append(str(repository))
        raise ValueError(f"cannot download {repository}")

    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetch_kernel)
    monkeypatch.setattr(kernels.LayerRepository, "load", fetch_kernel)
    return requests


@pytest.mark.parametrize(
    ("name", "class_name"),
    [
        ("llava", "AutoModelForImageTextToText"),
        ("language_model", "AutoModelForCausalLM"),
        ("grounding_dino", "GroundingDinoForObjectDetection"),
    ],
)
def test_changing_mode_on_cuda_fetches_no_kernel(model, name, class_name, requested_kernels, monkeypatch):
    network = load_pretrained(getattr(transformers, class_name), Path(model(name)), torch.float32)
    monkeypatch.setattr(type(network), "device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    network.train()
    network.eval()
    assert requested_kernels == []


@pytest.mark.parametrize("implementation", ["kernels-community/flash-attn2", "flash_attention_2"])
def test_config_cannot_select_an_attention_kernel(model, implementation, requested_kernels):
    text_config = json.loads(Path(model("llava"), "config.json").read_text())["text_config"]
    setting = {"attn_implementation": implementation}
    directory = Path(copy_with_config(model("llava"), text_config=text_config | setting, **setting))
    network = load_pretrained(transformers.AutoModelForImageTextToText, directory, torch.float32)
    assert network.config.text_config._attn_implementation == "sdpa"
    assert requested_kernels == []


def test_fp8_weights_are_dequantized_on_a_machine_with_a_gpu(model, requested_kernels, monkeypatch):
    quantization = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    directory = Path(copy_with_config(model("language_model"), quantization_config=quantization))
    weights = load_file(directory / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 2.0)
        weights[name] = weights[name].to(torch.float8_e4m3fn)
    save_file(weights, directory / "model.safetensors")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))

    network = load_pretrained(transformers.AutoModelForCausalLM, directory, torch.float32)

    name = "model.layers.0.mlp.up_proj"
    assert type(network.get_submodule(name)) is torch.nn.Linear
    assert torch.equal(network.get_submodule(name).weight, 2 * weights[f"{name}.weight"].float())
    assert requested_kernels == []


def test_quantization_that_needs_a_hub_kernel_is_rejected(model, requested_kernels, monkeypatch):
    directory = Path(copy_with_config(model("language_model"), quantization_config={"quant_method": "eetq"}))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(InputError, match="needs the kernel kernels-community/quantization-eetq"):
        load_pretrained(transformers.AutoModelForCausalLM, directory, torch.float32)
    assert requested_kernels == []
