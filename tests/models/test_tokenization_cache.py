"""Each prompt is tokenized once, and its cached encoding is reused only for the same content and limits."""

import pickle
import queue
from pathlib import Path

import pytest
from model_helpers import create_model_builder, make_prompt
from scenes import read_lines

from detinfuse import Assistant
from detinfuse.data.examples import Example
from detinfuse.data.images import ImageInfo, require_images
from detinfuse.inference.serving.batcher import Batcher
from detinfuse.inference.serving.jobs import Job, JobResult
from detinfuse.models.generation import DecodingOptions
from detinfuse.models.prompts.guarded_tokenizer import GuardedTokenizer

IMAGE = ImageInfo("image.png", "0" * 32, 400, 200)


@pytest.fixture
def tokenized_prompts(monkeypatch):
    """The text of each call to the tokenizer for a complete prompt, as opposed to a single sentence."""
    texts = []
    encode_text = GuardedTokenizer.encode_text

    def record_text(tokenizer, text, add_special_tokens=True):
        if add_special_tokens:
            texts.append(text)
        return encode_text(tokenizer, text, add_special_tokens)

    monkeypatch.setattr(GuardedTokenizer, "encode_text", record_text)
    return texts


def test_ask_tokenizes_each_question_once(cli, untrained, table, tokenized_prompts):
    cli("ask", table.parent / "images/2.png", "How many?", "Why?", "--config", untrained, "--json")
    assert len(tokenized_prompts) == 2


def test_the_server_tokenizes_each_request_once(untrained, table, tokenized_prompts):
    [image] = require_images([table.parent / "images/2.png"])
    events = queue.SimpleQueue()
    job = Job(Example(image, ("Why?",)), DecodingOptions(2), events.put)
    Batcher(Assistant.from_recipe(untrained)).submit_jobs([job])
    while not isinstance(events.get(timeout=60), JobResult):
        pass
    assert len(tokenized_prompts) == 1


def test_test_with_an_arbiter_tokenizes_no_prompt_twice(cli, recipe, tokenized_prompts):
    cli("fit", "--config", recipe, "--config", "options/arbiter.yaml", "--trainer.max_steps", 1, "--out", "run")
    Path("questions.csv").write_text("image,question,answer\ndata/images/1.png,Why?,a\ndata/images/2.png,Who?,b\n")
    tokenized_prompts.clear()

    cli("test", "--run", "run", "--testing.benchmarks", "[custom=questions.csv]", "--out", "tested")

    assert all("answered_by" in record for record in read_lines(Path("tested/predictions/custom.jsonl")))
    assert len(set(tokenized_prompts)) == len(tokenized_prompts) >= 2


def test_a_shortened_prompt_keeps_its_encoding_across_processes(model, tokenized_prompts):
    prompt = make_prompt(IMAGE, ["Why?"], "OCR " * 100)._replace(encoding_cache={})
    encoded = create_model_builder(model("llava"), max_length=100).create_packer().encode_prompt(prompt)
    assert encoded.prompt.sentences == {}
    tokenized_prompts.clear()

    packer = create_model_builder(model("llava"), max_length=100).create_packer()
    for cached_prompt in (prompt, pickle.loads(pickle.dumps(encoded.prompt))):
        reused = packer.encode_prompt(cached_prompt)
        assert reused.input_ids.tolist() == encoded.input_ids.tolist()
        assert reused.prompt.sentences == {}
        assert reused.prompt.token_counts == encoded.prompt.token_counts
    assert tokenized_prompts == []


def test_changed_content_or_limits_are_tokenized_again(model):
    prompt = make_prompt(IMAGE, ["Why?"])._replace(encoding_cache={})
    packer = create_model_builder(model("llava")).create_packer()
    original_ids = packer.encode_prompt(prompt).input_ids.tolist()
    shorter_packer = create_model_builder(model("llava"), max_length=len(original_ids) - 1).create_packer()
    for changed_packer, changed_prompt in [
        (packer, prompt._replace(example=prompt.example._replace(turns=("Who?",)))),
        (packer, prompt._replace(sentences={"objects": "Objects: 1 cup."})),
        (packer, prompt._replace(evidence=("1 cup.",))),
        (shorter_packer, prompt),
    ]:
        expected_ids = changed_packer.encode_prompt(changed_prompt._replace(encoding_cache=None)).input_ids.tolist()
        assert changed_packer.encode_prompt(changed_prompt).input_ids.tolist() == expected_ids != original_ids
