"""The `ask` command and `Assistant.ask_many` on directories and multiple images."""

import csv
import json
from pathlib import Path

import openpyxl
import pytest
from PIL import Image
from scenes import draw_scene, read_lines

from detinfuse import Assistant
from detinfuse.models.packing import Packer
from detinfuse.utils import InputError

QUESTIONS = ["=Why?", "Is there a cat?"]


@pytest.fixture
def image_paths():
    return [str(draw_scene(Path("inbox", f"{index}.png"), index % 5)) for index in range(6)]


def test_each_output_format_has_the_answers_of_single_image_calls(cli, untrained, image_paths):
    assistant = Assistant.from_recipe(untrained)
    expected = [
        [image_path, reply.question, reply.answer, reply.detections, "model", reply.disagreement, reply.confidence, ""]
        for image_path in image_paths
        for reply in assistant.ask(image_path, *QUESTIONS)
    ]
    columns = ["image", "question", "answer", "detections", "answered_by", "disagreement", "confidence", "evidence"]
    cli("ask", "inbox", *QUESTIONS, "--config", untrained, "--out", "answers.jsonl")
    records = read_lines(Path("answers.jsonl"))
    assert [[record[name] for name in columns] for record in records] == expected
    assert [box["label"] for box in records[4]["objects"]] == ["red square", "green square"]
    output = cli("ask", *image_paths, *QUESTIONS, "--config", untrained, "--out", "answers.xlsx", "--json")
    assert [list(json.loads(line).values()) for line in output.splitlines()] == expected
    header, *rows = openpyxl.load_workbook("answers.xlsx").active.rows
    assert [cell.value for cell in header] == columns
    assert [row[1].value for row in rows] == QUESTIONS * 6
    assert {row[1].data_type for row in rows} == {"s"}
    cli("ask", "inbox", *QUESTIONS, "--config", untrained, "--out", "new/answers.csv")
    with Path("new/answers.csv").open(newline="") as file:
        assert [(row["image"], row["question"]) for row in csv.DictReader(file)][:2] == [
            (image_paths[0], "'=Why?"),
            (image_paths[0], QUESTIONS[1]),
        ]


def test_ask_resumes_and_lists_unreadable_images(cli, untrained, image_paths, monkeypatch):
    Path("inbox/2.png").write_text("not an image file")
    answered_paths = []
    build_generation_batch = Packer.build_generation_batch

    def pack_or_interrupt(packer, prompts, **options):
        if len(answered_paths) == 2 and not Path("interrupted").exists():
            Path("interrupted").touch()
            raise KeyboardInterrupt
        answered_paths.extend(prompt.example.image.path for prompt in prompts)
        return build_generation_batch(packer, prompts, **options)

    monkeypatch.setattr(Packer, "build_generation_batch", pack_or_interrupt)
    command = ["ask", "inbox", "Why?", "--config", untrained, "--testing.batch_tokens", 1, "--out", "answers.jsonl"]
    with pytest.raises(KeyboardInterrupt):
        cli(*command)
    with pytest.raises(InputError, match=r"1 of 6 images have no answers:\n  .*inbox/2.png: not an image"):
        cli(*command)
    assert [record["image"] for record in read_lines(Path("answers.jsonl"))] == image_paths[:2] + image_paths[3:]
    # The last image is a copy of the first.
    assert len(answered_paths) == len(set(answered_paths)) == 4


def test_endpoint_answers_are_cached_only_until_the_job_completes(cli, untrained, image_paths, chat_server):
    replies = [400, "b", "a", "c", "d"]
    command = ["ask", *image_paths[:2], "Why?", "--config", untrained, "--json", "--model.endpoint.concurrency", 1]
    command += ["--model.endpoint.url", chat_server(lambda body: replies.pop(0))]
    with pytest.raises(InputError, match="0.png: a request failed"):
        cli(*command)
    assert ["".join(json.loads(line)["answer"] for line in cli(*command).splitlines()) for _ in range(2)] == [
        "ab",
        "cd",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inbox/0.png", "inbox/gone.JPG", "Why?"], "inbox/gone.JPG: no such file"),
        (["inbx", "Why?"], "inbx: no such file or directory"),
        (["inbox/0.png", "Why?", "inbox/1.png"], "paths must precede the questions"),
        (["inbox", "dya2", "data", "Why?"], "dya2: no such file or directory, but data exists"),
        (["inbox", "last week", "data", "Why?"], "last week: no such file or directory"),
        (["inbox", "tuesday", "Why?"], "tuesday: no such file or directory"),
        (["inbox", "data/day 2", "Why?"], "data/day 2: no such file or directory"),
        (["inbox", "Why?", "archive/2024"], "archive/2024: no such file or directory"),
        (["inbox", "dtaa"], "dtaa: no such file or directory"),
        (["inbox/0.png", "inbox/1.png"], "There is no question"),
        (["inbox", "Why?", "--out", "answers.doc"], "must end in .csv"),
        (["inbox", "Why?", "--out", "mine.csv"], "Refusing to overwrite"),
    ],
)
def test_invalid_arguments_are_reported_before_detection(cli, untrained, image_paths, detected, arguments, message):
    Path("mine.csv").write_text("image,question,answer,detections\n")
    with pytest.raises(InputError, match=message):
        cli("ask", *arguments, "--config", untrained)
    assert detected() == []


@pytest.mark.parametrize(
    "questions", [["Describe"], ["Describe.", "Caption"], ["Is it red and/or blue", "inbox?"], ["\u732b\uff1f", "Why"]]
)
def test_short_questions_are_not_mistaken_for_paths(cli, untrained, image_paths, questions):
    output = cli(
        "ask", image_paths[0], *questions, "--config", untrained, "--testing.answer_with", "detector", "--json"
    )
    assert [json.loads(line)["question"] for line in output.splitlines()] == questions


def test_an_image_that_the_model_rejects_does_not_end_the_job(untrained, model, image_paths):
    Image.new("RGB", (603, 3)).save("strip.png")
    assistant = Assistant.from_recipe(untrained, {"model.name": model("qwen")})
    rejected, answered = assistant.ask_many(["strip.png", image_paths[1]], "Why?")
    assert "strip.png: Qwen takes no image" in rejected.problem
    assert len(answered.replies) == 1
