"""A model's citation of the evidence, as in "Present: Yes", never reaches a user or a scorer."""

from pathlib import Path

import pytest
import torch
from scenes import read_lines
from serving_helpers import build_messages, join_deltas, make_openai_client

from detinfuse import Assistant
from detinfuse.inference.serving.forwarding import CitationFilter
from detinfuse.models import decoding
from detinfuse.models.token_selection import select_tokens

SETTINGS = {"detection.evidence": True, "testing.max_new_tokens": 20}
QUESTION = "Is there a red square?"


@pytest.fixture
def script_answer(monkeypatch):
    """Return a function that makes the model generate `text` and then stop, whatever the prompt."""

    def set_answer(text):
        def select_scripted_tokens(logits, generations):
            scripted_logits = torch.full_like(logits, -30)
            for row, generation in zip(scripted_logits, generations, strict=True):
                family = generation.family
                token_ids = family.tokenizer.encode_text(text, add_special_tokens=False)[0].tolist()
                # The tiny models also stop at some ordinary tokens.
                family.stop_token_ids = family.stop_token_ids[:1]
                row[[*token_ids, family.stop_token_ids[0]][len(generation.steps)]] = 0
            return select_tokens(scripted_logits, generations)

        monkeypatch.setattr(decoding, "select_tokens", select_scripted_tokens)

    return set_answer


def test_ask_and_test_report_only_the_value(cli, untrained, table, script_answer):
    script_answer("Present: Yes")
    image_path = table.parent / "images/1.png"
    with_evidence, without_evidence = Assistant.from_recipe(untrained, SETTINGS).ask(image_path, QUESTION, "Why?")
    assert (with_evidence.answer, with_evidence.confidence) == ("Yes", 0.995)
    assert without_evidence.answer == "Present: Yes"
    flags = ["--detection.evidence", "true", "--testing.max_new_tokens", 1]
    cli("test", "--config", untrained, *flags, "--out", "out")
    records = read_lines(Path("out/predictions/custom.jsonl"))
    assert {record["text"] for record in records if record["image"] == "images/1.png"} == {"Yes"}


@pytest.mark.parametrize(
    ("generated", "max_tokens", "expected", "finish_reason"),
    [
        ("Present: Yes", 20, "Yes", "stop"),
        ("Present: Yes", 1, "Yes", "length"),
        ("Present: red square", 20, "Present: red square", "stop"),
        ("left", 20, "left", "stop"),
        ("at least one", 1, "a", "length"),
    ],
)
def test_serve_sends_only_the_value(untrained, table, script_answer, generated, max_tokens, expected, finish_reason):
    script_answer(generated)
    client = make_openai_client(Assistant.from_recipe(untrained, SETTINGS))
    messages = build_messages(table.parent / "images/1.png", QUESTION)
    options = {"model": "any", "messages": messages, "max_tokens": max_tokens}
    completion = client.chat.completions.create(**options, logprobs=True)
    [choice] = completion.choices
    assert (choice.message.content, choice.finish_reason) == (expected, finish_reason)
    assert "".join(entry.token for entry in choice.logprobs.content).strip() == expected
    assert completion.usage.completion_tokens == len(choice.logprobs.content) <= max_tokens
    assert join_deltas(client.chat.completions.create(**options, stream=True)) == expected


def test_an_endpoints_citation_is_removed(untrained, table, chat_server):
    settings = SETTINGS | {"model.endpoint.url": chat_server(lambda body: "Present: Yes")}
    image_path = table.parent / "images/1.png"
    assistant = Assistant.from_recipe(untrained, settings)
    assert assistant.ask(image_path, QUESTION)[0].answer == "Yes"
    messages = build_messages(image_path, QUESTION)
    completion = make_openai_client(assistant).chat.completions.create(model="any", messages=messages)
    assert completion.choices[0].message.content == "Yes"


@pytest.mark.parametrize(
    ("deltas", "expected"),
    [
        (["", "few", "er:", " Yes"], ["", "", "", "", "Yes"]),
        (["Pre", "tty", " left: 2"], ["", "Pretty", " left: 2", ""]),
    ],
)
def test_a_proxied_stream_withholds_only_what_can_be_a_citation(deltas, expected):
    choices = [{"delta": {"content": delta}} for delta in deltas] + [{"delta": {}, "finish_reason": "stop"}]
    citation_filter = CitationFilter()
    for choice in choices:
        citation_filter.filter_chunk({"choices": [choice]})
    assert [choice["delta"].get("content", "") for choice in choices] == expected
