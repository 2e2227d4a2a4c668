"""The `ask` command and `Assistant` agree with `test`."""

import json
from pathlib import Path

from PIL import Image
from scenes import read_lines

from detinfuse import Assistant
from detinfuse.models.families.llava import Llava


def test_ask_and_assistant_give_the_answers_of_test_and_process_an_image_once(
    cli, untrained, table, detected, monkeypatch
):
    cli("test", "--config", untrained, "--out", "out")
    image_path = table.parent / "images/2.png"
    questions = []
    expected_answers = []
    for row, record in zip(read_lines(table), read_lines(Path("out/predictions/custom.jsonl")), strict=True):
        if row["image"] == "images/2.png":
            questions.append(row["question"])
            expected_answers.append(record["text"])

    assistant = Assistant.from_recipe(untrained)
    replies = assistant.ask(Image.open(image_path), *questions, short=True)
    assert [reply.answer for reply in replies] == expected_answers
    assert replies[0].objects.labels == ("red square", "green square")

    # From here on, the detections and the image features must come from the cache.
    detected()
    monkeypatch.setattr(Llava, "encode_images", None)
    assert assistant.ask(Image.open(image_path), "Another question?")[0].detections == replies[0].detections
    output = cli("ask", image_path, *questions, "--config", untrained, "--short", "--json")
    assert [json.loads(line)["answer"] for line in output.splitlines()] == expected_answers
    assert detected() == []
    assert f"Detections: {replies[0].detections}" in cli("ask", image_path, "Why?", "--config", untrained)
