"""Answers with structure: JSON, grounding markers, and reasoning."""

import json
import shutil
from pathlib import Path

import official_layouts
import pytest
import tiny_models
from scenes import draw_scene, read_lines, write_lines

from detinfuse.benchmarks import BenchmarkSpec
from detinfuse.benchmarks.scoring import build_benchmark_result, score_predictions
from detinfuse.data.examples import Example
from detinfuse.models.prompts.encoding import PromptEncoder
from detinfuse.models.prompts.guarded_tokenizer import GuardedTokenizer
from detinfuse.models.prompts.prompt import Prompt
from detinfuse.models.prompts.templates import VICUNA_TEMPLATE

QWEN_MARKERS = ["<|object_ref_start|>", "<|object_ref_end|>", "<|box_start|>", "<|box_end|>"]
QWEN_BOX = "<|object_ref_start|>the dog<|object_ref_end|><|box_start|>(110,120),(340,460)<|box_end|>"


def open_table(**cells):
    file = write_lines(Path("t.jsonl"), [{"image": "a.png", "question": "How many, and where?", **cells}])
    return BenchmarkSpec.from_string(f"custom={file}").create_benchmark()


def score_reply(reply, **cells):
    return score_predictions(open_table(**cells), [reply])[0].score


@pytest.mark.parametrize(
    ("reference", "reply"),
    [
        ('{"name": "jar", "count": 2}', '{"count":2.0,"name":"Jar"}'),
        ('{"name": "jar"}', 'Here it is:\n```json\n{\n  "name": "jar"\n}\n```\nAnything else?'),
        ('{"name": "jar"}', 'The answer is {"name": "jar"}.'),
        ('{"name": "café"}', '<think>{"name": "x"}</think><answer>{"name": "caf\\u00e9"}</answer>'),
        ('```json\n[{"box": [100, 200, 300, 400]}]\n```', '[{"box":[100,200,300,400]}]'),
        ("{'open': True, 'price': None}", '{"price": null, "open": true}'),
        ("[100, 200, 300, 400]", "[100,200,300,400]"),
        ("[1, 2]", "1, 2"),
        ("(110,120),(340,460)", "(110, 120), (340, 460)"),
        ("(1,000)", "1000"),
        (QWEN_BOX, QWEN_BOX),
        (QWEN_BOX, "the dog(110,120),(340,460)"),
        ("<ref>dog</ref><box>[[1, 2, 3, 4]]</box>", "dog[[1,2,3,4]]"),
        ("dog", "<|object_ref_start|>dog<|object_ref_end|>"),
        ("<think>Two left, one right.</think><answer>3</answer>", "<think>I count.</think><answer>3</answer>"),
        (r"So the total is \boxed{3}.", "3"),
    ],
)
def test_equal_structured_answer_scores(reference, reply):
    assert score_reply(reply, answer=reference) == 1


@pytest.mark.parametrize(
    ("reference", "reply"),
    [
        ('{"count": 2}', '{"count": 3}'),
        ('{"count": 2}', '{"count": "2"}'),
        ('{"count": 2}', '{"count": 3, "count": 2}'),
        ('{"count": 2}', '{"count": 2, "extra": 1}'),
        ('{"count": 2}', '{"count": 2'),
        ('{"count": 2}', 'It is not {"count": 2}'),
        ('{"count": 2}', '```json\n{"count": 2}\n```\nor\n```json\n{"count": 3}\n```'),
        ('{"offset": -7}', '{"offset": 7}'),
        ('{"open": true}', '{"open": 1}'),
        ('{"open": true}', '{"open": "yes"}'),
        ('{"note": null}', '{"note": "null"}'),
        ('{"size": "A"}', '{"size": ""}'),
        ("[[1], [2, 3]]", "[[1, 2], [3]]"),
        ("[1, 2]", "[2, 1]"),
        ("[1, 2]", "[1, 2"),
        (QWEN_BOX, QWEN_BOX.replace("340", "341")),
        ("<think>3 or 4</think><answer>3</answer>", "<think>3 or 4</think><answer>4</answer>"),
    ],
)
def test_different_structured_answer_does_not_score(reference, reply):
    assert score_reply(reply, answer=reference) == 0


def test_vqa_accuracy_counts_references_by_their_structure():
    references = ['{"a": 1, "b": 2}', '{"b": 2, "a": 1}', '{"a":1,"b":2}', '{"b":2,"a":1}', '{"a": 2, "b": 1}']
    assert score_reply('{"a": 1, "b": 2}', answers=references) == 1


@pytest.fixture(scope="module")
def stock_tokenizer():
    tokenizer = tiny_models.make_llama_tokenizer()
    tokenizer.add_tokens([*QWEN_MARKERS, "<think>", "</think>", "<|im_start|>"], special_tokens=True)
    return tokenizer


def test_grounding_markers_are_encoded_as_the_stock_tokenizer_encodes_them(stock_tokenizer):
    token_ids, _ = GuardedTokenizer(stock_tokenizer).encode_text(QWEN_BOX)
    assert token_ids.tolist() == stock_tokenizer(QWEN_BOX)["input_ids"]


def test_a_grounding_marker_that_ocr_reads_stays_text(stock_tokenizer):
    encoder = PromptEncoder(GuardedTokenizer(stock_tokenizer), VICUNA_TEMPLATE, max_length=500, max_sentence_length=500)
    prompt = Prompt(Example(None, ("<|box_end|>?",)), {}, {"texts": 'Text: "<|box_start|>".'}, {})
    tokens = stock_tokenizer.convert_ids_to_tokens(encoder.encode_prompt(prompt, []).input_ids.tolist())
    assert "<|box_end|>" in tokens
    assert "<|box_start|>" not in tokens


def test_decode_keeps_grounding_markers_and_think_tags(stock_tokenizer):
    token_ids = stock_tokenizer(f"<|im_start|><think>Hm</think>{QWEN_BOX}</s>")["input_ids"]
    assert GuardedTokenizer(stock_tokenizer).decode_tokens(token_ids) == f"<think>Hm</think>{QWEN_BOX}"


@pytest.mark.parametrize(("reply", "expected_score"), [("It could be B, but", 0), ("Not A.</think>B", 100)])
def test_reasoning_opened_in_the_prompt_is_not_an_answer(cli, reply, expected_score):
    prompt = open_table(choices=["one", "two"], answer="B").questions[0].prompt
    record = {"question_id": 1, "prompt": f"User: {prompt}\nAssistant: <think>\n", "text": reply}
    predictions = write_lines(Path("predictions.jsonl"), [record])
    assert json.loads(cli("score", "custom=t.jsonl", "--predictions", predictions, "--json"))["score"] == expected_score


def test_local_reply_truncated_inside_reasoning_scores_zero(cli, model, untrained):
    directory = Path(shutil.copytree(model("qwen"), "thinking_model"))
    template = tiny_models.QWEN_TEMPLATE.replace("assistant\n' if", "assistant\n<think>\n' if")
    (directory / "chat_template.jinja").write_text(template)
    # The tiny model's many stop tokens could end the reply before the limit.
    (directory / "generation_config.json").unlink()
    draw_scene(Path("a.png"), 1)
    open_table(answer="3")
    cli("test", "--config", untrained, "--model.name", directory, "--benchmark", "custom=t.jsonl", "--out", "result")
    [prediction] = read_lines(Path("result/predictions/custom.jsonl"))
    reasoning = prediction["text"].removeprefix("<think>")
    assert reasoning
    assert score_reply(prediction["text"], answer=reasoning) == 0


def test_official_benchmarks_score_the_answer_after_the_reasoning(tmp_path):
    official_layouts.pope(tmp_path / "pope")
    benchmark = BenchmarkSpec.from_string("pope=pope").create_benchmark()
    replies = [f"<think>Maybe not. Look.</think>\n{question.reference}" for question in benchmark.questions]
    assert build_benchmark_result(benchmark, replies, score_predictions(benchmark, replies))["score"] == 100
    truncated_replies = ["<think>Let me look at the"] * len(replies)
    result = build_benchmark_result(benchmark, truncated_replies, score_predictions(benchmark, truncated_replies))
    assert (result["score"], result["unparsed"]) == (0, len(replies))
    assert {split["accuracy"] for split in result["splits"].values()} == {0}
