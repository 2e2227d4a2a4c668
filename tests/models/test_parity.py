"""Prefix trees compared with unmodified transformers on separate sequences, in fp32."""

import itertools

import pytest
import stock
import torch
import transformers
from gpu import GPU_DEVICE, skip_without_gpu
from model_helpers import (
    CONVERSATIONS,
    DETECTION_SENTENCE,
    FAMILIES,
    PLAIN_FAMILIES,
    answer_prompts,
    create_model_builder,
    generate_stock_answers,
    make_prompt,
    prepare_stock_inputs,
)
from peft import inject_adapter_in_model
from scenes import draw_scene

from detinfuse.data.images import require_images
from detinfuse.models import attention, decoding, kv_cache
from detinfuse.models import vlm as vlm_module
from detinfuse.models.builder import ModelBuilder, get_tuned_parameters
from detinfuse.models.prompts.guarded_tokenizer import IMAGE_SLOT
from detinfuse.models.token_selection import select_tokens

# `smolvlm2` has 16 patches per image instead of 1,024, which are slow on a CPU without bf16 instructions.
BF16_FAMILIES = ["smolvlm2" if family == "small_smolvlm" else family for family in FAMILIES]
# By family, where it is not "<|im_end|>".
END_TOKENS = {"llava": "</s>", "llava_next": "</s>", "small_smolvlm": "<end_of_utterance>", "gemma3": "<end_of_turn>"}


@pytest.fixture
def images(tmp_path):
    return require_images([draw_scene(tmp_path / f"{index}.png", index) for index in (1, 2)])


def build_micro_batches(model_builder, images):
    """Pack all of `CONVERSATIONS` about each of `images`."""
    groups = [[make_prompt(image, turns) for turns in CONVERSATIONS] for image in images]
    return model_builder.create_packer().build_training_batch(groups, 4096).micro_batches


@pytest.mark.parametrize("family", FAMILIES)
def test_input_ids_match_the_processor_and_labels_match_the_answers(model, family, images):
    model_builder = create_model_builder(model(family))
    packer = model_builder.create_packer()
    processor = stock.load_processor(model(family))
    assert model_builder.execution_mode == ("plain" if family in PLAIN_FAMILIES else "shared prefix")
    for image in (*images, None):
        for turns in (*CONVERSATIONS, CONVERSATIONS[0][:1], CONVERSATIONS[1][:3]):
            prompt = make_prompt(image, turns, DETECTION_SENTENCE * 5)
            input_ids, loss_mask, _ = packer.encode_prompt(prompt)
            input_ids[input_ids == IMAGE_SLOT] = model_builder.family.hf_config.image_token_id
            if family in PLAIN_FAMILIES:
                input_ids = packer.build_generation_batch([prompt], 1).sequences[0].input_ids.numpy()
            assert input_ids.tolist() == prepare_stock_inputs(processor, prompt)["input_ids"][0].tolist()
            answers = processor.decode(input_ids[loss_mask].tolist()).split(END_TOKENS.get(family, "<|im_end|>"))
            assert [answer.strip() for answer in answers] == [*turns[1::2], ""]


@pytest.mark.parametrize(
    ("family", "use_gpu_code_path"), [*((family, False) for family in FAMILIES), ("llava", True), ("gemma3", True)]
)
def test_logits_loss_and_gradients_match_separate_sequences(model, family, images, monkeypatch, use_gpu_code_path):
    if use_gpu_code_path:
        monkeypatch.setattr(attention, "QUERY_BLOCK_SIZES", {})
        monkeypatch.setattr(ModelBuilder, "_use_cpu_kernels", lambda *_: None)
    monkeypatch.setattr(vlm_module, "LOSS_CHUNK_SIZE", 8)
    model_builder = create_model_builder(model(family), training=True)
    vlm = model_builder.build_model()
    packer = model_builder.create_packer()
    processor = stock.load_processor(model(family))
    reference = transformers.AutoModelForImageTextToText.from_pretrained(model(family), dtype=torch.float32)
    inject_adapter_in_model(model_builder.get_lora_config(), reference)
    parameters = {name.removeprefix("network."): parameter for name, parameter in get_tuned_parameters(vlm).items()}
    assert list(parameters) == [name for name, _ in reference.named_parameters() if ".lora_" in name]
    torch.manual_seed(0)
    for name, parameter in parameters.items():
        parameter.requires_grad_()
        reference.get_parameter(name).data.copy_(parameter.data.normal_(std=0.05))
    groups = [
        [make_prompt(images[0], turns) for turns in CONVERSATIONS[:2]],
        [make_prompt(None, CONVERSATIONS[0])],
        [make_prompt(images[1], turns, "") for turns in (*CONVERSATIONS, CONVERSATIONS[0])],
    ]

    expected_loss = 0
    expected_logits = []
    for prompt in itertools.chain(*groups):
        inputs = prepare_stock_inputs(processor, prompt)
        loss_mask = torch.from_numpy(packer.encode_prompt(prompt).loss_mask)
        outputs = reference(**inputs, labels=inputs["input_ids"].where(loss_mask, -100))
        (outputs.loss * loss_mask.sum()).backward()
        expected_loss += outputs.loss.item() * loss_mask.sum().item()
        expected_logits.append(outputs.logits[0, :-1][loss_mask[1:]].detach())
    sequences = list(itertools.chain(*packer.build_training_batch(groups, 4096).micro_batches))
    assert len(sequences) == (sum(map(len, groups)) if family in PLAIN_FAMILIES else len(groups))
    loss = vlm.compute_loss(sequences)
    loss.backward()

    assert loss.item() == pytest.approx(expected_loss, rel=1e-4)
    for name, parameter in parameters.items():
        expected_gradient = reference.get_parameter(name).grad
        assert (parameter.grad - expected_gradient).norm() < 2e-3 * expected_gradient.norm(), name
    with torch.no_grad():
        if family in PLAIN_FAMILIES:
            logits = torch.cat([vlm.compute_logits(sequence) for sequence in sequences])
        else:
            logits = vlm.network.lm_head(vlm(sequences, vlm.create_attention_backend(sequences)))
    # The trees have the labels in another order, so each expected row is matched with its nearest.
    distances = torch.cdist(torch.cat(expected_logits), logits, p=float("inf"))
    assert len(logits) == len(distances)
    assert distances.min(1).values.max() < 2e-3


@pytest.mark.parametrize(
    ("family", "use_gpu_code_path"),
    [
        *((family, False) for family in FAMILIES),
        ("gemma3", True),
        pytest.param("smolvlm", False, marks=pytest.mark.slow),
    ],
)
def test_answers_match_generate(model, family, images, monkeypatch, use_gpu_code_path):
    if use_gpu_code_path:
        monkeypatch.setattr(decoding, "SYNC_INTERVALS", {"cpu": 8})
    monkeypatch.setattr(kv_cache, "MIN_CAPACITY_INCREMENT", 3)
    model_builder = create_model_builder(model(family))
    reference = transformers.AutoModelForImageTextToText.from_pretrained(model(family), dtype=torch.float32)
    # `smolvlm` is the real model, so it gets fewer and shorter prompts.
    sentence = DETECTION_SENTENCE * (1 if family == "smolvlm" else 8)
    questions = ["Is there a red square?", "Describe the image.", "Is there a red square?", "How many?", "Is there"]
    prompts = [make_prompt(images[0], [question], sentence) for question in questions]
    prompts += [make_prompt(images[1], [question], "") for question in questions]
    if family == "smolvlm":
        prompts = prompts[:2] + prompts[-2:-1]

    batch = model_builder.create_packer().build_generation_batch(prompts, 20)
    answers = decoding.generate_answers(model_builder.build_model(), batch)

    assert answers == generate_stock_answers(reference, stock.load_processor(model(family)), prompts, 20)
    assert len({len(answer) for answer in answers}) > 2
    branch_count = len(prompts) if family in PLAIN_FAMILIES else len({prompt.example for prompt in prompts})
    assert sum(len(sequence.logit_indices) for sequence in batch.sequences) == branch_count
    if family == "small_smolvlm":
        plain_builder = create_model_builder(model(family), shared_prefix=False)
        assert answer_prompts(plain_builder, prompts[::2], 20) == answers[::2]


@pytest.mark.parametrize("family", ["llava", "qwen3_vl", "internvl", "gemma3"])
def test_changing_one_question_does_not_affect_other_branches(model, images, family):
    model_builder = create_model_builder(model(family))
    vlm = model_builder.build_model()
    hidden_states = []
    for first_question in ("Is there a red square?", "Is there a very different thing here?"):
        prompts = [make_prompt(images[0], [question]) for question in (first_question, "Is there a cat?", "Why?")]
        batch = model_builder.create_packer().build_generation_batch(prompts, 1)
        hidden_states.append(vlm(batch.sequences, vlm.create_attention_backend(batch.sequences))[batch.answer_indices])
    torch.testing.assert_close(hidden_states[0][1:], hidden_states[1][1:], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(hidden_states[0][0], hidden_states[1][0], atol=1e-2)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_flex_attention_loss_matches_sdpa(model, images, family):
    losses = {}
    for backend in ("sdpa", "flex"):
        model_builder = create_model_builder(model(family), attention=backend)
        [sequences] = build_micro_batches(model_builder, images)
        with torch.no_grad():
            losses[backend] = model_builder.build_model().compute_loss(sequences).item()
    assert losses["flex"] == pytest.approx(losses["sdpa"], rel=1e-5)


@pytest.mark.parametrize("family", BF16_FAMILIES)
def test_bf16_training_has_fp32_gradients_and_a_loss_close_to_fp32(model, images, family):
    losses = {}
    for precision in ("fp32", "bf16"):
        model_builder = create_model_builder(model(family), training=True, precision=precision)
        vlm = model_builder.build_model()
        parameters = [parameter.requires_grad_() for parameter in get_tuned_parameters(vlm).values()]
        losses[precision] = sum(map(vlm.compute_loss, build_micro_batches(model_builder, images[:1])))
        losses[precision].backward()
        assert {parameter.grad.dtype for parameter in parameters} == {torch.float32}
    assert losses["bf16"].item() == pytest.approx(losses["fp32"].item(), rel=0.05)


@pytest.mark.parametrize("family", BF16_FAMILIES)
def test_bf16_logits_are_close_to_fp32(model, images, family, monkeypatch):
    def compute_first_step_logits(precision):
        model_builder = create_model_builder(model(family), precision=precision)
        prompts = [make_prompt(images[0], turns[:1]) for turns in CONVERSATIONS]
        first_step_logits = []

        def record_logits(logits, generations):
            if not generations[0].steps:
                first_step_logits.append(logits.float().clone())
            return select_tokens(logits, generations)

        monkeypatch.setattr(decoding, "select_tokens", record_logits)
        answer_prompts(model_builder, prompts, 3)
        return torch.cat(first_step_logits)

    expected_logits = compute_first_step_logits("fp32")
    assert (compute_first_step_logits("bf16") - expected_logits).norm() < 0.1 * expected_logits.norm()


def test_decoding_limits_padding_and_halves_the_batch_when_out_of_memory(model, tmp_path, monkeypatch):
    images = require_images([draw_scene(tmp_path / f"{index}.png", index) for index in range(9)])
    model_builder = create_model_builder(model("llava"))
    prompts = [make_prompt(image, ["Why?"]) for image in images]
    prompts[4] = make_prompt(images[4], ["Why?"], DETECTION_SENTENCE * 12)
    vlm = model_builder.build_model()
    batch = model_builder.create_packer().build_generation_batch(prompts, 9)
    expected_answers = decoding.generate_answers(vlm, batch._replace(max_tokens=10**6))
    token_count = sum(len(sequence.input_ids) for sequence in batch.sequences)
    padded_token_counts = []
    advance_step = kv_cache.TreeKVCache.advance_step

    def advance_or_run_out_of_memory(cache, token_ids):
        padded_token_counts.append(len(cache.lengths) * max(cache.lengths))
        if len(cache.lengths) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return advance_step(cache, token_ids)

    monkeypatch.setattr(kv_cache.TreeKVCache, "advance_step", advance_or_run_out_of_memory)
    assert decoding.generate_answers(vlm, batch._replace(max_tokens=token_count)) == expected_answers
    assert len(set(expected_answers)) > 2
    assert token_count / 2 < max(padded_token_counts) <= 1.25 * token_count


def test_building_a_model_is_seeded_and_leaves_the_global_random_state_unchanged(model):
    model_builder = create_model_builder(model("llava"), training=True)
    all_parameters = []
    for global_seed in (1, 2):
        random_state = torch.manual_seed(global_seed).get_state()
        all_parameters.append(get_tuned_parameters(model_builder.build_model()))
        assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(*all_parameters, atol=0, rtol=0)


@pytest.mark.gpu
@skip_without_gpu
@pytest.mark.parametrize(
    ("family", "gpu_backend"), [*((family, "sdpa") for family in BF16_FAMILIES), ("gemma3", "flex")]
)
def test_gpu_gradients_and_answers_match_the_cpu(model, images, family, gpu_backend, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model_directory = model(family)
    gradients = []
    answers = []
    for device, backend in (("cpu", "sdpa"), (GPU_DEVICE, gpu_backend)):
        model_builder = create_model_builder(model_directory, True, device, attention=backend)
        vlm = model_builder.build_model().to(device)
        parameters = [parameter.requires_grad_() for parameter in get_tuned_parameters(vlm).values()]
        sum(map(vlm.compute_loss, build_micro_batches(model_builder, images))).backward()
        gradients.append(torch.cat([parameter.grad.flatten().cpu() for parameter in parameters]))
        prompts = [make_prompt(image, turns[:1]) for turns in CONVERSATIONS for image in images]
        batch = model_builder.create_packer().build_generation_batch(prompts, 10)
        answers.append(decoding.generate_answers(vlm, batch))
    assert (gradients[1] - gradients[0]).norm() < 1e-2 * gradients[0].norm()
    assert answers[1] == answers[0]
