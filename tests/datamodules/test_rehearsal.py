"""Rehearsal: general questions that `fit` adds, with the base model's answers as targets."""

from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pytest
import stock
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scenes import make_conversation, write_lines
from training_helpers import assert_same_weights, stop_at

from detinfuse.config.sources import read_config_sources
from detinfuse.data.images import ImageInfo, require_images
from detinfuse.data.instructions import OPTION_LETTER_INSTRUCTION, SHORT_ANSWER_INSTRUCTION
from detinfuse.datamodules.rehearsal import GENERAL_QUESTIONS, MAX_NEW_TOKENS, Rehearsal
from detinfuse.datamodules.vlm import VlmDataModule
from detinfuse.inference.config_loader import load_config, resolve_config
from detinfuse.models import decoding
from detinfuse.models.builder import ModelBuilder
from detinfuse.runs.directory import RunDirectory
from detinfuse.utils import InputError
from detinfuse.utils.distributed import DistributedContext


@given(st.integers(0, 12), st.integers(0, 200))
def test_questions_are_distributed_evenly_regardless_of_image_order(image_count, question_count):
    images = [ImageInfo("", f"{index:032x}", 1, 1) for index in range(image_count)]
    rehearsal = Rehearsal(images, question_count)
    reversed_rehearsal = Rehearsal(images[::-1], question_count)
    counts = [rehearsal.image_indices.count(index) for index in range(image_count)]
    assert sum(counts) == min(question_count, image_count * len(GENERAL_QUESTIONS))
    assert max(counts, default=0) - min(counts, default=0) <= 1
    assert all(len(set(questions)) == len(questions) for questions in rehearsal.questions.values())
    assert rehearsal.questions == {
        image_count - 1 - index: questions for index, questions in reversed_rehearsal.questions.items()
    }


def test_answers_match_transformers_generate_without_detections(recipe, model, table):
    images = require_images(sorted(table.parent.glob("images/*")))
    builder = ModelBuilder(resolve_config(read_config_sources(recipe)), "cpu", training=True)
    examples = Rehearsal(images, 60).generate_examples(builder.build_model(), builder, DistributedContext("cpu"))
    reference_model = transformers.AutoModelForImageTextToText.from_pretrained(model("llava"))
    processor = stock.load_processor(model("llava"))
    letters = Counter()
    for example in examples:
        prompt, answer = example.turns
        inputs = stock.prepare_inputs(
            processor, [Image.open(example.image.path)], [f"{example.question_text}\n{SHORT_ANSWER_INSTRUCTION}"]
        )
        expected = stock.generate_answer(reference_model, processor, inputs, MAX_NEW_TOKENS).removesuffix(".")
        if prompt.endswith(OPTION_LETTER_INSTRUCTION):
            assert f"\n{answer}. {expected.lower()}\n" in prompt and "\nD. " in prompt
            letters[answer] += 1
        else:
            assert (prompt, answer) == (f"{example.question_text}\n{SHORT_ANSWER_INSTRUCTION}", expected)
    assert letters.total() == 30 and letters.keys() == set("ABCD")


@pytest.mark.slow
def test_two_ranks_give_the_same_weights_as_one_process(cli, process, recipe):
    flags = ["--config", recipe, "--training.rehearsal", 0.5]
    process("fit", *flags, "--out", "ranks", "--trainer.devices", 2)
    cli("store", "--prune", "rehearsal")
    cli("fit", *flags, "--out", "single")
    assert_same_weights("single", "ranks", tolerance=1e-2)


def test_resumed_run_and_another_seed_reuse_the_cached_answers(cli, recipe, before_step, monkeypatch):
    generate_answers = Mock(wraps=decoding.generate_answers)
    monkeypatch.setattr(decoding, "generate_answers", generate_answers)
    flags = ["--config", recipe, "--training.rehearsal", 0.5, "--training.checkpoint_steps", 1]
    cli("fit", *flags, "--out", "uninterrupted")
    assert RunDirectory("uninterrupted").read_parts()["fit"]["training"]["tokens"]["conversations"] == 14 + 7
    cli("fit", *flags, "--out", "seeded", "--seed", 1)
    before_step(stop_at(2))
    with pytest.raises(InputError, match="stopped by the test"):
        cli("fit", *flags, "--out", "resumed")
    before_step(lambda module: None)
    cli("fit", *flags, "--out", "resumed")
    assert sum(len(call.args[1].prompts) for call in generate_answers.call_args_list) == 7
    assert_same_weights("uninterrupted", "resumed")
    with pytest.raises(InputError, match="training.rehearsal: was 0.5, is now 0.0"):
        cli("fit", "--config", recipe, "--out", "resumed")


def test_rehearsal_excludes_the_arbiters_validation_images(recipe):
    config = load_config([recipe], None, {"training.rehearsal": 1, "arbiter.held_back": 0.4})
    training_set = VlmDataModule(config).training_set
    rehearsal = training_set.rehearsal
    rehearsal_images = {rehearsal.images[index] for index in rehearsal.image_indices}
    validation_images = {example.image for example in training_set.arbiter_examples}
    assert len(validation_images) == 2 and len(rehearsal_images) == 3
    assert not rehearsal_images & validation_images
    assert len(rehearsal.image_indices) == 14 - len(training_set.arbiter_examples)


def test_text_only_data_gets_no_rehearsal_questions(cli, recipe):
    file = write_lines(Path("text_only.json"), [[make_conversation(None, "Hi", "Yes")]])
    cli("fit", "--config", recipe, "--train", file, "--training.rehearsal", 1, "--out", "run")
    assert RunDirectory("run").read_parts()["fit"]["training"]["tokens"]["conversations"] == 1
