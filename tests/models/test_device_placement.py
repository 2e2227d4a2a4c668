"""Training, decoding and detection on a fake CUDA device, which raises when an input is left on the CPU."""

import kernels
import numpy as np
import pytest
import torch
from fake_cuda import CudaTensor, FakeCudaMode, use_fake_cuda
from model_helpers import (
    CONVERSATIONS,
    copy_with_generation_config,
    create_model_builder,
    generate_outputs,
    make_prompt,
)
from scenes import draw_scene

from detinfuse.data.images import load_image, require_images
from detinfuse.detection import GroundingDino, OwlVit, Picture
from detinfuse.models.builder import get_tuned_parameters
from detinfuse.models.micro_batches import build_micro_batch
from detinfuse.models.prefix_cache import PrefixCache

pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")


@pytest.fixture(autouse=True)
def _forbid_hub_kernels(monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr(
        kernels.LayerRepository, "load", lambda repository, **options: pytest.fail(f"fetched {repository}")
    )


@pytest.fixture
def images(tmp_path):
    return require_images([draw_scene(tmp_path / f"{index}.png", index) for index in (1, 2)])


def test_the_fake_device_enforces_cuda_placement_rules():
    with use_fake_cuda():
        cpu_tensor = torch.arange(3)
        cuda_tensor = cpu_tensor.to("cuda")
        assert (cuda_tensor[cpu_tensor] + torch.tensor(1)).is_cuda
        assert torch.zeros(3, device=cuda_tensor.device).cpu().is_cpu
        with pytest.raises(RuntimeError, match="is on the CPU"):
            torch.cat([cuda_tensor, cpu_tensor])
        with pytest.raises(RuntimeError, match="is on the CPU"):
            cpu_tensor[cuda_tensor]
        with pytest.raises(TypeError, match="numpy"):
            cuda_tensor.numpy()


def train_and_answer(model_directory, images, device):
    """Return the LoRA gradients of one batch, and the answers without and with a cached prefix."""
    model_builder = create_model_builder(model_directory, True, device)
    packer = model_builder.create_packer()
    vlm = model_builder.build_model().to(device).train()
    assert vlm.device.type == device
    weights = [weight.requires_grad_() for weight in get_tuned_parameters(vlm).values()]
    batch = packer.build_training_batch(
        [[make_prompt(image, turns) for turns in CONVERSATIONS] for image in (images[0], None)], 4096
    )
    sum(vlm.compute_loss(sequences) for sequences in batch.micro_batches).backward()
    gradients = torch.cat([weight.grad.flatten() for weight in weights]).cpu()

    generation_batch = packer.build_generation_batch(
        [make_prompt(image, turns[:1]) for image in images for turns in CONVERSATIONS[1:]], 6
    )
    prefix_cache = PrefixCache()
    outputs = [generate_outputs(vlm.eval(), generation_batch, prefix_cache) for _ in range(2)]
    return gradients, [output.text for batch_outputs in outputs for output in batch_outputs]


@pytest.mark.parametrize(
    ("family", "generation_settings"),
    [
        ("llava", {}),
        ("smolvlm2", {}),
        ("qwen", {"repetition_penalty": 1.5}),
        ("qwen3_vl", {}),
        ("internvl", {"min_new_tokens": 2, "suppress_tokens": [1, 2]}),
        ("gemma3", {}),
        ("lfm2_vl", {}),
    ],
)
def test_gradients_and_answers_match_the_cpu(model, images, family, generation_settings):
    directory = copy_with_generation_config(model(family), generation_settings)
    expected_gradients, expected_answers = train_and_answer(directory, images, "cpu")
    with use_fake_cuda():
        gradients, answers = train_and_answer(directory, images, "cuda")
    assert (gradients - expected_gradients).norm() < 1e-2 * expected_gradients.norm()
    assert answers == expected_answers


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_a_training_pass_makes_one_transfer_and_reads_nothing_back(model, images, family, monkeypatch):
    model_builder = create_model_builder(model(family), True, "cuda")
    groups = [[make_prompt(image, turns) for turns in CONVERSATIONS] for image in (*images, None)]
    [sequences] = model_builder.create_packer().build_training_batch(groups, 4096).micro_batches
    micro_batch = build_micro_batch(sequences)
    events = []
    call_function = FakeCudaMode.__torch_function__

    def record_event(mode, function, types, arguments=(), options=None):
        outputs = call_function(mode, function, types, arguments, options)
        name = function.__name__
        was_on_device = bool(arguments) and isinstance(arguments[0], CudaTensor)
        if name in ("to", "cpu") and isinstance(outputs, CudaTensor) != was_on_device:
            events.append((name, options))
        elif was_on_device and name in ("item", "tolist", "nonzero", "__bool__", "__int__", "__float__", "__index__"):
            events.append(name)
        return outputs

    with use_fake_cuda():
        vlm = model_builder.build_model().to("cuda").train()
        monkeypatch.setattr(FakeCudaMode, "__torch_function__", record_event)
        sequences, tokens, _ = micro_batch.inputs.copy_to_device(vlm.device)
        vlm.compute_tree_loss(sequences, tokens, vlm.create_attention_backend(sequences))
    assert events == [("to", {"non_blocking": True})]


@pytest.mark.parametrize(("detector_class", "name"), [(OwlVit, "owl_vit"), (GroundingDino, "grounding_dino")])
def test_detector_boxes_match_the_cpu(model, images, detector_class, name):
    def detect_boxes(device):
        detector = detector_class(model=model(name))
        detector.load(device)
        return detector.detect([Picture(load_image(images[0].path), phrases=("red cup", "car"))])[0].boxes

    expected_boxes = detect_boxes("cpu")
    with use_fake_cuda():
        boxes = detect_boxes("cuda")
    assert len(boxes) > 0
    np.testing.assert_allclose(boxes, expected_boxes, atol=1e-3)
