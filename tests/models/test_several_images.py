"""Conversations with two and three images, compared with unmodified transformers in fp32."""

import itertools

import pytest
import stock
import torch
import transformers
from model_helpers import (
    CONVERSATIONS,
    FAMILIES,
    PLAIN_FAMILIES,
    create_model_builder,
    generate_outputs,
    generate_stock_answers,
    make_prompt,
    prepare_stock_inputs,
)
from scenes import draw_scene

from detinfuse.data.images import require_images
from detinfuse.models.prefix_cache import PrefixCache
from detinfuse.utils import InputError
from detinfuse.utils.distributed import DistributedContext

NUMBERED_SENTENCES = "Image 1: Objects: 1 red square (left).\nImage 2: Objects: 2 people (left, right)."


@pytest.fixture
def images(tmp_path):
    """Return three images of different sizes."""
    return require_images([draw_scene(tmp_path / f"{index}.png", index) for index in (1, 2, 3)])


def make_images_prompt(images, turns):
    # Without detection text, the images are within reach of the tiny models' sliding window.
    prompt = make_prompt(images[0], turns, NUMBERED_SENTENCES if len(images) == 2 else "")
    return prompt._replace(example=prompt.example.replace_images(images))


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_loss_and_answers_match_transformers(model, family, images):
    model_builder = create_model_builder(model(family))
    vlm = model_builder.build_model()
    packer = model_builder.create_packer()
    processor = stock.load_processor(model(family))
    reference = transformers.AutoModelForImageTextToText.from_pretrained(model(family), dtype=torch.float32)
    # Each sequence then has both cached and uncached images.
    vlm.cache_image_features(images[1:2], model_builder.feature_cache, DistributedContext("cpu"))
    image_lists = [images[:2], images, images[::-1]]

    prompts = [make_images_prompt(image_list, turns) for image_list in image_lists[:2] for turns in CONVERSATIONS[:2]]
    expected_loss = 0
    for prompt in prompts:
        inputs = prepare_stock_inputs(processor, prompt)
        [[sequence]] = packer.build_training_batch([[prompt]], 4096).micro_batches
        input_ids = sequence.input_ids.where(sequence.input_ids >= 0, model_builder.family.image_token_id)
        assert input_ids.tolist() == inputs["input_ids"][0, :-1].tolist()
        label_text = processor.decode(sequence.labels)
        assert all(answer in label_text for answer in prompt.example.turns[1::2])
        labels = torch.full_like(inputs["input_ids"], -100)
        labels[0, sequence.logit_indices + 1] = inputs["input_ids"][0, sequence.logit_indices + 1]
        with torch.no_grad():
            expected_loss += reference(**inputs, labels=labels).loss.item() * len(sequence.labels)
    sequences = list(itertools.chain(*packer.build_training_batch([prompts], 4096).micro_batches))
    assert len(sequences) == (4 if family in PLAIN_FAMILIES else 2)
    with torch.no_grad():
        assert vlm.compute_loss(sequences).item() == pytest.approx(expected_loss, rel=1e-5)

    prefix_cache = PrefixCache()
    for question in ("Which?", "Why?"):
        prompts = [make_images_prompt(image_list, [question]) for image_list in image_lists]
        outputs = generate_outputs(vlm, packer.build_generation_batch(prompts, 5), prefix_cache)
        assert [output.text for output in outputs] == generate_stock_answers(reference, processor, prompts, 5)
        assert outputs[1].candidate_probabilities != outputs[2].candidate_probabilities


def test_images_that_exceed_the_length_limit_are_rejected(model, images):
    packer = create_model_builder(model("llava"), max_length=160).create_packer()
    example = make_images_prompt(images[:2], ["Why?"]).example
    assert packer.find_length_error(example) is None
    error = packer.find_length_error(example.replace_images((images * 3)[:8]))
    assert "the 8 images (128 tokens) and the question leave no room" in str(error)


def test_a_chat_template_for_one_image_rejects_several(model, images):
    model_builder = create_model_builder(model("qwen"))
    model_builder.family.chat_template = (
        "{% for message in messages %}{% if message.content[0].type == 'image' %}<|image_pad|>{% endif %}"
        "{{ message.content[-1].text }}<|im_end|>{% endfor %}"
    )
    del model_builder.family.template
    with pytest.raises(InputError, match="has 2 images, but the model's chat template supports only one"):
        model_builder.create_packer().encode_prompt(make_images_prompt(images[:2], ["Why?"]))
