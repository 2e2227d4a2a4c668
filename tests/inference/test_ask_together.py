"""Several images in one conversation, through `fit`, `test`, `ask`, `Assistant` and `serve`."""

import json
from pathlib import Path

import pytest
from PIL import Image
from scenes import make_conversation, read_lines, write_lines
from serving_helpers import build_messages, make_openai_client

from detinfuse import Assistant, InputError
from detinfuse.config.benchmarks import BenchmarkConfig
from detinfuse.config.training import TrainingConfig
from detinfuse.datamodules.conversation_dataset import ConversationDataset
from detinfuse.inference.arbitration.arbiter import Arbiter
from detinfuse.models.vlm import Vlm
from detinfuse.runs.directory import RunDirectory


@pytest.fixture
def image_paths(table):
    """Return the scenes with 0 to 3 squares."""
    return [table.parent / f"images/{index}.png" for index in range(4)]


def build_images_message(paths, question):
    image_parts = [build_messages(path, "")[0]["content"][0] for path in paths]
    return {"role": "user", "content": [*image_parts, {"type": "text", "text": question}]}


def test_fit_test_ask_and_serve_agree_and_process_each_image_once(
    cli, recipe, table, image_paths, detected, monkeypatch
):
    encoded_counts = []
    encode_images = Vlm.encode_images
    monkeypatch.setattr(
        Vlm, "encode_images", lambda vlm, pixels: encoded_counts.append(len(pixels)) or encode_images(vlm, pixels)
    )
    # Only its further images decide a row's answer.
    answers = {(1, 0): "Yes", (1, 2): "No", (1, 0, 3): "2", (1,): "0"}
    rows = [
        {"images": [f"images/{index}.png" for index in indices], "question": "Which?", "answer": answer}
        for indices, answer in answers.items()
    ]
    path = write_lines(table.with_name("pairs.jsonl"), rows)
    cli("fit", "--config", recipe, "--train", path, "--training.epochs", 4, "--out", "run")
    cli("test", "--run", "run", "--benchmark", f"custom={path}", "--out", "run")
    assert detected() == ["0.png", "1.png", "2.png", "3.png"]
    assert sum(encoded_counts) == 4
    manifest = RunDirectory("run").read_parts()
    losses = [epoch["loss"] for epoch in manifest["fit"]["training"]["epochs"]]
    assert losses[-1] < losses[0]
    assert len(manifest["test/custom"]["training_images"]) == 4

    record = read_lines(Path("run/predictions/custom.jsonl"))[2]
    assert record["images"] == rows[2]["images"]
    paths = [table.parent / name for name in record["images"]]
    assistant = Assistant.from_run("run")
    texts = [assistant.ask(path, "Why?")[0].detections for path in paths]
    assert record["detections"] == f"Image 1: {texts[0]}\nImage 3: {texts[2]}"
    assert (
        json.loads(cli("ask", *paths, record["prompt"], "--together", "--run", "run", "--json"))["answer"]
        == record["text"]
    )
    [reply] = assistant.ask([paths[0], Image.open(paths[1]), str(paths[2])], record["prompt"])
    assert reply.answer == record["text"]
    assert [len(boxes["objects"]) for boxes in reply.image_boxes] == [1, 0, 3]
    messages = [build_images_message(paths, record["prompt"])]
    completion = make_openai_client(assistant).chat.completions.create(model="any", messages=messages)
    assert completion.choices[0].message.content == record["text"]
    assert [len(boxes["objects"]) for boxes in completion.detinfuse["image_boxes"]] == [1, 0, 3]


@pytest.mark.parametrize("answer_with", ["model", "detector"])
def test_the_boxes_compare_images_for_an_untrained_model(cli, untrained, image_paths, answer_with):
    assistant = Assistant.from_recipe(untrained, {"testing.answer_with": answer_with})
    questions = ["Which has more pieces?", "How many red squares in total?", "Is there a green square in image 1?"]
    for paths, expected in ((image_paths[1::2], ["Image 2", "2", "No"]), (image_paths[:0:-1], ["Image 1", "3", "Yes"])):
        replies = assistant.ask(paths, *questions)
        assert [(reply.answer, reply.answered_by) for reply in replies] == [(text, "boxes") for text in expected]


def test_ask_together_writes_one_row_and_rejects_too_many_images(cli, untrained, image_paths):
    flags = ["Which has fewer objects?", "--together", "--config", untrained]
    cli("ask", *image_paths[1:3], *flags, "--out", "answers.jsonl")
    [record] = read_lines(Path("answers.jsonl"))
    assert (record["answer"], record["images"]) == ("Image 1", list(map(str, image_paths[1:3])))
    assert [len(boxes["objects"]) for boxes in record["image_boxes"]] == [1, 2]
    with pytest.raises(InputError, match="1 to 8 images together, but there are 9"):
        cli("ask", *image_paths, *image_paths, image_paths[0], *flags)


def test_a_model_that_reads_evidence_gets_only_the_image_that_a_question_names(untrained, image_paths):
    assistant = Assistant.from_recipe(untrained, {"detection.evidence": True})
    assistant.predictor.arbiter = Arbiter(reads_evidence=True)
    [expected] = assistant.ask(image_paths[2], "In the image, why is a red square?")
    questions = ["In the second photo, why is a red square?", "In the image, why is a red square?"]
    named, unnamed = assistant.ask(image_paths[1:3], *questions)
    assert (named.answer, named.evidence) == (expected.answer, expected.evidence)
    assert unnamed.answer != expected.answer


def test_a_question_in_a_chat_concerns_the_image_that_it_was_sent_with(untrained, image_paths):
    client = make_openai_client(Assistant.from_recipe(untrained))
    for first_index, second_index, expected in ((1, 2, "Yes"), (2, 1, "No")):
        messages = [
            *build_messages(image_paths[first_index], "Why?"),
            {"role": "assistant", "content": "So"},
            *build_messages(image_paths[second_index], "Is there a green square?"),
        ]
        assert client.chat.completions.create(model="any", messages=messages).choices[0].message.content == expected


def test_an_endpoint_gets_every_image_in_order_with_the_numbered_text(untrained, image_paths, chat_server):
    bodies = []
    url = chat_server(lambda body: bodies.append(body) or "most: image 2")
    assistant = Assistant.from_recipe(untrained, {"model.endpoint.url": url, "detection.evidence": True})
    for path in image_paths[1:3]:
        assistant.ask(path, "Why?")
    expected_parts = [body["messages"][0]["content"][0] for body in bodies]
    question = "Where are more green squares?"
    [reply] = assistant.ask(image_paths[1:3], question)
    messages = [build_images_message(image_paths[1:3], question)]
    completion = make_openai_client(assistant).chat.completions.create(model="any", messages=messages)
    assert reply.answer == completion.choices[0].message.content == "image 2"
    assert "\nImage 2: " in reply.detections and "most: image 2" in reply.evidence
    text_part = {"type": "text", "text": f"{reply.detections}\n{reply.evidence}\n{question}"}
    assert [body["messages"][0]["content"] for body in bodies[2:]] == [[*expected_parts, text_part]] * 2


@pytest.mark.parametrize(
    ("indices", "turns", "expected_indices", "expected_questions"),
    [
        ([1, 2], ["<image>\n<image>\nWhich?", "A"], [1, 2], ("Which?",)),
        ([2, 1], ["Which?", "A"], [2, 1], ("Which?",)),
        ([1, 2], ["Is <image> like <image>?", "A"], [1, 2], ("Is [Image 1] like [Image 2]?",)),
        (
            [1, 2, 1],
            ["<image>Why?", "A", "<image>And?", "B", "<image>So?", "C"],
            [1, 2],
            ("[Image 1]Why?", "[Image 2]And?", "[Image 1]So?"),
        ),
    ],
)
def test_image_markers_become_labels(table, image_paths, indices, turns, expected_indices, expected_questions):
    record = make_conversation([f"images/{index}.png" for index in indices], *turns)
    path = write_lines(table.with_name("chat.jsonl"), [record])
    [example] = ConversationDataset(TrainingConfig([str(path)]), BenchmarkConfig())
    assert [Path(image.path) for image in example.images] == [image_paths[index] for index in expected_indices]
    assert example.turns[::2] == expected_questions


def test_a_record_with_a_missing_further_image_can_be_skipped(table):
    records = [make_conversation(["images/1.png", name], "Why?", name) for name in ("gone.png", "images/2.png")]
    path = write_lines(table.with_name("chat.jsonl"), records)
    dataset = ConversationDataset(TrainingConfig([str(path)], skip_broken_images=True), BenchmarkConfig())
    assert [Path(example.images[1].path).name for example in dataset] == ["2.png"]
    assert "gone.png" in dataset.skipped_records[0]
