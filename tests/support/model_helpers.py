"""Builders, prompts and modified model directories for the tests of `detinfuse.models`."""

import json
import shutil
from pathlib import Path

import stock
import torch

from detinfuse.config.sources import make_override
from detinfuse.data.examples import Example
from detinfuse.data.images import load_image
from detinfuse.inference.config_loader import resolve_config
from detinfuse.models.builder import ModelBuilder, get_tuned_parameters
from detinfuse.models.decoding import create_decoder, generate_answers
from detinfuse.models.generation import DecodingOptions, Generation
from detinfuse.models.prompts.prompt import Prompt

PLAIN_FAMILIES = ["qwen3_5", "lfm2_vl", "llava_next", "mistral3"]
FAMILIES = ["llava", "qwen", "small_smolvlm", "qwen3_vl", "internvl", "gemma3", *PLAIN_FAMILIES]
DETECTION_SENTENCE = (
    "Here are the central coordinates of certain objects in this image: 2 people:{[0.25, 0.12], [0.11, 0.43]}."
)
CONVERSATIONS = [
    ("Is there a red square?", "Yes"),
    ("Is there a blue square?", "No, there is none.", "How many are there?", "0", "Sure?", "Yes"),
    ("How many?", "2"),
]


def _copy_with_json_changes(model_directory, file_name, changes):
    directory = Path(shutil.copytree(model_directory, "modified")).absolute()
    path = directory / file_name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(directory)


def copy_with_config(model_directory, **changes):
    """Copy a model to `modified`, with `changes` in its `config.json`, and return the absolute path."""
    return _copy_with_json_changes(model_directory, "config.json", changes)


def copy_with_generation_config(model_directory, changes):
    """Copy a model to `modified`, with `changes` in its `generation_config.json`, and return the absolute path."""
    return _copy_with_json_changes(model_directory, "generation_config.json", changes)


def create_model_builder(model_directory, training=False, device="cpu", **model_settings):
    lora = {"rank": 2, "alpha": 4, "dropout": 0.0}
    model = {"name": model_directory, "lora": lora, "precision": "fp32"} | model_settings
    return ModelBuilder(resolve_config([make_override("model", model)]), device, training)


def make_prompt(image, turns, sentence=DETECTION_SENTENCE):
    return Prompt(Example(image, tuple(turns)), {}, {"objects": sentence} if image and sentence else {}, {})


def answer_prompts(model_builder, prompts, max_new_tokens):
    batch = model_builder.create_packer().build_generation_batch(prompts, max_new_tokens)
    return generate_answers(model_builder.build_model(), batch)


def generate_outputs(vlm, batch, prefix_cache=None):
    """Return each prompt's greedy answer with its probabilities."""
    generations = [Generation(vlm.family, DecodingOptions(batch.max_new_tokens)) for _ in batch.prompts]
    decoder = create_decoder(vlm, batch.max_tokens, prefix_cache)
    decoder.add_generations(batch.sequences, batch.answer_indices, generations)
    while decoder.is_busy:
        decoder.run_step()
    return [generation.get_output() for generation in generations]


def prepare_stock_inputs(processor, prompt):
    first_turn, *later_turns = prompt.example.turns
    images = [load_image(image.path) for image in prompt.example.images]
    return stock.prepare_inputs(processor, images, [f"{prompt.detection_text}\n{first_turn}".lstrip(), *later_turns])


def generate_stock_answers(network, processor, prompts, max_new_tokens):
    """Return the answers of transformers' `generate`, called once for each prompt."""
    return [
        stock.generate_answer(network, processor, prepare_stock_inputs(processor, prompt), max_new_tokens)
        for prompt in prompts
    ]


def assert_loss_and_gradients_match(model_builder, vlm, reference, image):
    """Copy the LoRA weights of the transformers model `reference` to `vlm`, and compare both on `CONVERSATIONS`."""
    parameters = {name.removeprefix("network."): parameter for name, parameter in get_tuned_parameters(vlm).items()}
    assert list(parameters) == [name for name, _ in reference.named_parameters() if ".lora_" in name]
    for name, parameter in parameters.items():
        parameter.requires_grad_().data.copy_(reference.get_parameter(name))
    packer = model_builder.create_packer()
    processor = stock.load_processor(model_builder.config.model.name)
    prompts = [make_prompt(image, turns) for turns in CONVERSATIONS]
    expected_loss = 0
    for prompt in prompts:
        inputs = prepare_stock_inputs(processor, prompt)
        loss_mask = torch.from_numpy(packer.encode_prompt(prompt).loss_mask)
        expected_loss += reference(**inputs, labels=inputs["input_ids"].where(loss_mask, -100)).loss * loss_mask.sum()
    expected_loss.backward()

    loss = sum(map(vlm.compute_loss, packer.build_training_batch([prompts], 4096).micro_batches))
    loss.backward()

    torch.testing.assert_close(loss, expected_loss, atol=0, rtol=1e-5)
    for name, parameter in parameters.items():
        expected_gradient = reference.get_parameter(name).grad
        assert (parameter.grad - expected_gradient).norm() < 1e-3 * expected_gradient.norm(), name
