"""The decoding loop: trees that join a running batch, the graph step and its fallback, and sampling."""

from collections import Counter

import fake_cuda
import pytest
import stock
import torch
import transformers
from fake_graphs import use_fake_graphs
from model_helpers import (
    DETECTION_SENTENCE,
    copy_with_generation_config,
    create_model_builder,
    generate_stock_answers,
    make_prompt,
    prepare_stock_inputs,
)
from scenes import draw_scene

from detinfuse.data.images import require_images
from detinfuse.models import cuda_graphs, decoding, decoding_step, kv_cache
from detinfuse.models.generation import DecodingOptions, Generation, Sampling
from detinfuse.utils import InputError

MAX_NEW_TOKENS = 24


@pytest.fixture
def prompt_groups(tmp_path):
    """Return the prompts of four images. They differ in length and in number."""
    images = require_images([draw_scene(tmp_path / f"{index}.png", index) for index in range(4)])
    questions = ["Why?", "Is there a red square?", "Describe the image."]
    return [
        [make_prompt(image, [question], DETECTION_SENTENCE * sentence_count) for question in questions[:question_count]]
        for image, question_count, sentence_count in zip(images, (1, 3, 2, 1), (0, 1, 2, 0), strict=True)
    ]


def copy_with_rare_stop_tokens(model_directory, **settings):
    """Return a copy of a tiny model whose answers are longer."""
    eos_token_id = transformers.GenerationConfig.from_pretrained(model_directory).eos_token_id
    return copy_with_generation_config(model_directory, {"eos_token_id": eos_token_id[::3], **settings})


def decode_groups(model_builder, prompt_groups, steps_between_groups, options=None, vlm=None):
    """Add each group to one decoder after some steps, and return all generations. `options` has one for each prompt."""
    vlm = vlm or model_builder.build_model()
    decoder = decoding.create_decoder(vlm, 4096)
    all_generations = []
    for prompts in prompt_groups:
        batch = model_builder.create_packer().build_generation_batch(prompts, 0)
        group_options = options or [DecodingOptions(MAX_NEW_TOKENS)] * len(prompts)
        generations = [Generation(vlm.family, prompt_options) for prompt_options in group_options]
        decoder.add_generations(batch.sequences, batch.answer_indices, generations)
        all_generations += generations
        for _ in range(steps_between_groups):
            decoder.run_step()
    while decoder.is_busy:
        decoder.run_step()
    return all_generations


def get_texts(generations):
    return [generation.get_text() for generation in generations]


def generate_expected_answers(model_directory, prompt_groups):
    network = transformers.AutoModelForImageTextToText.from_pretrained(model_directory, dtype=torch.float32)
    prompts = [prompt for prompts in prompt_groups for prompt in prompts]
    return generate_stock_answers(network, stock.load_processor(model_directory), prompts, MAX_NEW_TOKENS)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llava", {}),
        ("qwen", {"repetition_penalty": 1.5}),
        ("qwen3_vl", {}),
        ("internvl", {"no_repeat_ngram_size": 1, "min_new_tokens": 3}),
        ("gemma3", {}),
    ],
)
def test_trees_that_join_a_running_batch_match_generate(model, prompt_groups, monkeypatch, family, settings):
    directory = copy_with_rare_stop_tokens(model(family), **settings)
    expected = generate_expected_answers(directory, prompt_groups)
    monkeypatch.setattr(kv_cache, "MIN_CAPACITY_INCREMENT", 3)
    assert get_texts(decode_groups(create_model_builder(directory), prompt_groups, 5)) == expected

    # Built for a GPU, the model has transformers' own layers. With `compile` true, a failed capture raises.
    replays = use_fake_graphs(monkeypatch)
    model_builder = create_model_builder(directory, device="cuda", compile=True)
    assert get_texts(decode_groups(model_builder, prompt_groups, 7)) == expected
    assert len(replays) > 10
    assert len(set(replays)) > 1


def raise_capture_error(function, device):
    raise RuntimeError("operation not permitted when stream is capturing")


def capture_constant_logits(function, device):
    logits = function()
    return lambda: logits


@pytest.mark.parametrize(
    ("capture_graph", "cause"), [(raise_capture_error, "not permitted"), (capture_constant_logits, "MismatchError")]
)
def test_a_faulty_graph_falls_back_to_eager_steps(model, prompt_groups, monkeypatch, capsys, capture_graph, cause):
    directory = copy_with_rare_stop_tokens(model("llava"))
    expected = generate_expected_answers(directory, prompt_groups)
    use_fake_graphs(monkeypatch)
    monkeypatch.setattr(cuda_graphs, "capture_graph", capture_graph)
    model_builder = create_model_builder(directory)
    vlm = model_builder.build_model()
    capsys.readouterr()
    for _ in range(2):
        assert get_texts(decode_groups(model_builder, prompt_groups, 7, vlm=vlm)) == expected
    assert capsys.readouterr().err.count(cause) == 1
    assert get_texts(decode_groups(create_model_builder(directory, compile=False), prompt_groups, 7)) == expected
    assert cause not in capsys.readouterr().err
    with pytest.raises(InputError, match=f"model.compile is true.*{cause}"):
        decode_groups(create_model_builder(directory, compile=True), prompt_groups, 7)


def test_a_host_read_is_rejected_before_a_capture():
    with fake_cuda.use_fake_cuda():
        tensor = torch.ones(2).to("cuda")
        with cuda_graphs.RejectHostReads():
            assert torch.ones(2).sum() == 2
            with pytest.raises(RuntimeError, match="Tensor.__bool__"):
                bool(tensor.max() > 0)


@pytest.mark.parametrize("shared_prefix", [True, False])
def test_samples_follow_the_distribution_of_generate(model, prompt_groups, shared_prefix):
    [prompt] = prompt_groups[0]
    parameters = {"temperature": 1.7, "top_k": 12, "top_p": 0.8, "min_p": 0.1}
    network = transformers.AutoModelForImageTextToText.from_pretrained(model("qwen"))
    inputs = prepare_stock_inputs(stock.load_processor(model("qwen")), prompt)
    output_options = {"output_scores": True, "return_dict_in_generate": True}
    [scores] = network.generate(**inputs, do_sample=True, max_new_tokens=1, **parameters, **output_options).scores
    expected = {token_id: value for token_id, value in enumerate(scores[0].softmax(-1).tolist()) if value}

    sample_count = 600 if shared_prefix else 30
    options = [DecodingOptions(1, Sampling(seed=seed, **parameters)) for seed in range(sample_count)]
    model_builder = create_model_builder(model("qwen"), shared_prefix=shared_prefix)
    generations = decode_groups(model_builder, [[prompt] * sample_count], 0, options)
    counts = Counter(generation.steps[0].token_id for generation in generations)
    assert 2 < len(counts) <= len(expected) < 12
    assert counts.keys() <= expected.keys()
    for token_id, probability in expected.items():
        standard_error = (probability * (1 - probability) / sample_count) ** 0.5
        assert counts[token_id] / sample_count == pytest.approx(probability, abs=3.5 * standard_error)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("family", ["llava", "smolvlm2", "qwen", "qwen3_vl", "internvl", "gemma3"])
def test_cuda_graphs_give_the_eager_answers(model, prompt_groups, monkeypatch, family):
    monkeypatch.setattr(decoding_step, "EAGER_STEPS_BEFORE_CAPTURE", 1)
    directory = copy_with_rare_stop_tokens(model(family))
    answers = {}
    for mode in (False, True):
        model_builder = create_model_builder(directory, device="cuda", compile=mode)
        vlm = model_builder.build_model().to("cuda")
        answers[mode] = get_texts(decode_groups(model_builder, prompt_groups, 7, vlm=vlm))
    assert answers[True] == answers[False]
