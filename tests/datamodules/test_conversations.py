"""Conversations and tables in the formats of other tools."""

import base64
import json
from pathlib import Path

import official_layouts
import pyarrow
import pyarrow.parquet
import pytest
from scenes import draw_scene, make_conversation, write_lines

from detinfuse.benchmarks import BenchmarkSpec
from detinfuse.config import schema
from detinfuse.config.benchmarks import BenchmarkConfig
from detinfuse.config.training import TrainingConfig
from detinfuse.data.instructions import OPTION_LETTER_INSTRUCTION, SHORT_ANSWER_INSTRUCTION
from detinfuse.datamodules.conversation_dataset import ConversationDataset
from detinfuse.inference.datasets import EvalDataset, open_datasets
from detinfuse.models.prompts.prompt import Prompt
from detinfuse.tools.prepare.catalog import CATALOG
from detinfuse.utils import InputError

QUESTION_PART = {"type": "text", "text": "Why?"}
ASSISTANT_MESSAGE = {"role": "assistant", "content": [{"type": "text", "text": "So"}]}
USER_MESSAGE = {"role": "user", "content": "Why?"}
WORD_BOXES = [{"text": "Café", "bbox_2d": [1, 2, 30, 40]}, {"text": "OPEN", "bbox_2d": [5, 6, 70, 80]}]


def make_messages(*turns, roles=("user", "assistant")):
    return [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=True)]


@pytest.fixture(autouse=True)
def image_bytes():
    return draw_scene(Path("set/a.png").absolute(), 1).read_bytes()


def read_train_examples(path):
    """Return (image bytes, *turns) for each training example."""
    examples = ConversationDataset(TrainingConfig([str(path)]), BenchmarkConfig())
    return [(example.image and Path(example.image.path).read_bytes(), *example.turns) for example in examples]


def read_test_examples(path):
    """Return (image bytes, *turns, *references) for each test question."""
    dataset = EvalDataset(BenchmarkSpec.from_string(f"custom={path}").create_benchmark())
    pairs = zip(dataset.examples, dataset.questions, strict=True)
    return [(Path(example.image.path).read_bytes(), *example.turns, *question.reference) for example, question in pairs]


RECORDS_BY_FORMAT = {
    "sharegpt": make_conversation(None, "<image>Why?", "So") | {"images": ["a.png"]},
    "llama_factory": {"messages": make_messages("<image>Why?", "So"), "images": ["a.png"]},
    "alpaca": {"instruction": "<image>Why?", "input": "", "output": "So", "images": ["a.png"]},
    "swift": {"query": "Why?", "response": "So", "images": "set/a.png"},
    "trl": {
        "messages": [
            *make_messages([{"type": "image", "text": None}, QUESTION_PART], roles=["user"]),
            ASSISTANT_MESSAGE,
        ],
        "images": ["a.png"],
    },
    "trl_completion": {
        "prompt": make_messages("Why?", roles=["user"]),
        "completion": [ASSISTANT_MESSAGE],
        "image": {"path": "a.png"},
    },
    "qwen": {"messages": make_messages([{"type": "image", "image": "a.png"}, QUESTION_PART], "So")},
    "openai": {"messages": make_messages([QUESTION_PART, {"type": "image_url", "image_url": {"url": "DATA"}}], "So")},
    "separate_image_turn": {
        "messages": make_messages("<image>", "Why?", "So", roles=["user", "user", "assistant"]),
        "image": "a.png",
    },
    "llama_factory_v1": {
        "messages": [
            {
                "role": "user",
                "content": [{"type": "image_url", "value": "a.png"}, {"type": "text", "value": "Why?"}],
                "loss_weight": 0.0,
            },
            {"role": "assistant", "content": [{"type": "text", "value": "So"}], "loss_weight": 1.0},
        ]
    },
    "no_loss_on_question": {
        "messages": [USER_MESSAGE | {"loss": False}, ASSISTANT_MESSAGE],
        "images": ["a.png"],
        "tools": "[]",
    },
    "ollama": {"messages": [USER_MESSAGE | {"images": ["a.png"]}, ASSISTANT_MESSAGE]},
    "image_alias": {"messages": [USER_MESSAGE, ASSISTANT_MESSAGE], "img_path": "a.png"},
    "image_in_system": {
        "messages": [{"role": "system", "content": [{"image": "a.png"}]}, USER_MESSAGE, ASSISTANT_MESSAGE]
    },
    "messages_as_text": {"messages": json.dumps([USER_MESSAGE, ASSISTANT_MESSAGE]), "image": "a.png"},
    "answer_beside_messages": {"messages": [USER_MESSAGE], "image": "a.png", "answer": "So"},
    "empty_final_turn": {"messages": make_messages("Why?", ""), "image": "a.png", "answer": "So"},
    "swift_grpo": {"messages": [USER_MESSAGE], "images": ["a.png"], "solution": "So"},
    "trl_grpo": {"prompt": [USER_MESSAGE], "images": ["a.png"], "answer": "So"},
    "open_r1": {"problem": "<image>Why?", "images": ["a.png"], "solution": "So"},
}


@pytest.mark.parametrize("name", RECORDS_BY_FORMAT)
def test_every_conversation_format_gives_the_same_example(image_bytes, name):
    text = json.dumps(RECORDS_BY_FORMAT[name]).replace(
        "DATA", f"data:image/png;base64,{base64.b64encode(image_bytes).decode()}"
    )
    file = write_lines(Path("set/conversations.jsonl"), [json.loads(text)])
    assert read_train_examples(file) == [(image_bytes, "Why?", "So")]
    assert read_test_examples(file) == read_train_examples(file)


@pytest.mark.parametrize(
    "answer", [WORD_BOXES, WORD_BOXES[0], [WORD_BOXES[0] | {"type": "text"}], [[1, 2], [3, 4]], {"type": "cat"}]
)
@pytest.mark.parametrize("record_format", ["messages", "output", "answer_beside_messages", "table"])
def test_structured_answer_becomes_json_text(record_format, answer):
    records = {
        "messages": {"messages": make_messages("Why?", answer)},
        "output": {"instruction": "Why?", "output": answer},
        "answer_beside_messages": {"messages": [USER_MESSAGE], "answer": answer},
        "table": {"question": "Why?", "answer": answer},
    }
    file = write_lines(Path("set/conversations.jsonl"), [records[record_format] | {"image": "a.png"}])
    [(_, _, target)] = read_train_examples(file)
    assert json.loads(target) == answer and "\\u" not in target
    assert read_test_examples(file) == read_train_examples(file)


def test_list_of_numbers_in_answer_column_is_rejected_as_ambiguous():
    file = write_lines(Path("set/t.jsonl"), [{"image": "a.png", "question": "Where?", "answer": [1, 2, 30, 40]}])
    with pytest.raises(InputError, match="line 1: 'answer' is .* one answer or several alternatives"):
        read_train_examples(file)


@pytest.mark.parametrize(
    "record",
    [
        {
            "messages": [*make_messages("<image>Why?", "So"), *make_messages("How?<image>", "Thus")],
            "images": ["a.png", "./a.png"],
        },
        {
            "messages": [
                *make_messages([{"image": "a.png"}, QUESTION_PART], "So"),
                *make_messages([{"image": "a.png"}, {"text": "How?"}], "Thus"),
            ]
        },
        {"history": json.dumps([["Why?", "So"]]), "query": "How?", "response": "Thus", "image": "a.png"},
        {"history": make_messages("Why?", "So"), "query": "How?", "response": "Thus", "image": "a.png"},
        {
            "messages": [*make_messages("Why?", "So"), USER_MESSAGE | {"content": "How?"}],
            "answer": "Thus",
            "image": "a.png",
        },
    ],
)
def test_two_questions_on_one_image_are_one_conversation(image_bytes, record):
    file = write_lines(Path("set/conversations.jsonl"), [record])
    assert read_train_examples(file) == [(image_bytes, "Why?", "So", "How?", "Thus")]
    assert read_test_examples(file) == [(image_bytes, "Why?", "So"), (image_bytes, "Why?", "So", "How?", "Thus")]


def test_each_tested_question_keeps_the_system_text_id_and_category():
    record = make_conversation("a.png", "Why?", "So", "How?", "Thus")
    record |= {"system_prompt": "Be brief.", "question_id": "q7", "category": "cause", "answer": "Somehow"}
    file = write_lines(Path("set/conversations.jsonl"), [record])
    questions = BenchmarkSpec.from_string(f"custom={file}").create_benchmark().questions
    assert [(question.id, question.prompt, question.category, question.reference) for question in questions] == [
        ("q7-1", "Be brief.\nWhy?", "cause", ["So"]),
        ("q7-2", "Be brief.\nHow?", "cause", ["Somehow", "Thus"]),
    ]


@pytest.mark.parametrize(
    "cells",
    [
        {"question_id": 4, "text": "Why?", "label": "So"},
        {"text": "Why?", "answer": "So"},
        {"question": "Why?", "response": "So"},
        {"question": "Why?", "ground_truth": "So", "response": "A model's reply"},
    ],
)
def test_table_columns_of_other_tools_are_question_and_answer(image_bytes, cells):
    file = write_lines(Path("set/t.jsonl"), [cells | {"image": "a.png"}])
    assert (
        read_test_examples(file)
        == read_train_examples(file)
        == [(image_bytes, f"Why?\n{SHORT_ANSWER_INSTRUCTION}", "So")]
    )


@pytest.mark.parametrize(
    "record", [RECORDS_BY_FORMAT["sharegpt"], {"image": "a.png", "question": "Why?", "answer": "So"}]
)
def test_image_root_applies_to_tests(image_bytes, record):
    other_image = draw_scene(Path("json/a.png"), 2).read_bytes()
    training = TrainingConfig([str(write_lines(Path("json/train.jsonl"), [record]))], image_root="set")
    write_lines(Path("json/test.jsonl"), [record])
    write_lines(Path("bare/test.jsonl"), [record])

    def read_image(path, training=None, image_root=None):
        [dataset] = open_datasets([f"custom={path}"], schema.TestingConfig(image_root=image_root), training)
        return Path(dataset.examples[0].image.path).read_bytes()

    assert read_image("json/test.jsonl", image_root="set") == image_bytes
    assert read_image("json/train.jsonl", training) == image_bytes
    assert read_image("bare/test.jsonl", training) == image_bytes
    assert read_image("json/test.jsonl", training) == other_image
    [example] = ConversationDataset(training, BenchmarkConfig(image_root="json"))
    assert Path(example.image.path).read_bytes() == image_bytes


def test_validation_and_test_use_the_runs_image_root(cli, recipe):
    file = write_lines(Path("json/conversations.jsonl"), [RECORDS_BY_FORMAT["sharegpt"]])
    flags = ["--training.image_root", "set", "--training.validation", f"[custom={file}]"]
    cli("fit", "--config", recipe, "--train", file, *flags, "--out", "run")
    cli("test", "--run", "run", "--benchmark", f"custom={file}", "--out", "result")
    assert json.loads(Path("result/scores.json").read_text())["benchmarks"]["custom"]["n"] == 1


def test_parquet_with_embedded_images(image_bytes):
    record = {"messages": make_messages("Why?", "So"), "images": [{"bytes": image_bytes, "path": None}]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), "conversations.parquet")
    assert (
        read_train_examples("conversations.parquet")
        == read_test_examples("conversations.parquet")
        == [(image_bytes, "Why?", "So")]
    )


def test_a_system_text_is_kept_and_logged(image_bytes, capsys):
    record = {
        "messages": make_messages("Be brief.", "Why?", "So", roles=["system", "user", "assistant"]),
        "images": ["a.png"],
    }
    [example] = ConversationDataset(
        TrainingConfig([str(write_lines(Path("set/conversations.jsonl"), [record]))]), BenchmarkConfig()
    )
    assert (example.system, example.turns) == ("Be brief.", ("Why?", "So"))
    assert Prompt(example, {}, {}, {}).build_turns() == ["Be brief.\nWhy?", "So"]
    assert "1 records have a system text" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (RECORDS_BY_FORMAT["sharegpt"] | {"images": ["gone.png"]}, "gone.png: No such file"),
        (RECORDS_BY_FORMAT["sharegpt"] | {"images": ["a.png", "b.png"]}, "b.png: No such file"),
        ({"messages": make_messages("<image><image>Why?", "So"), "image": "a.png"}, "<image> 2 times"),
        (RECORDS_BY_FORMAT["qwen"] | {"images": ["b.png"]}, "have different images"),
        (RECORDS_BY_FORMAT["sharegpt"] | {"images": []}, "names no image"),
        (RECORDS_BY_FORMAT["sharegpt"] | {"images": ["https://example.invalid/a.png"]}, "URLs are not downloaded"),
        (RECORDS_BY_FORMAT["sharegpt"] | {"videos": ["a.mp4"]}, "only images are supported"),
        (RECORDS_BY_FORMAT["sharegpt"] | {"tools": "[...]"}, "'tools', which detinfuse does not read"),
        ({"messages": make_messages([{"type": "video"}], "So")}, "a part of the type video"),
        ({"messages": make_messages("Why?", [{"type": "reasoning", "value": "Hm"}])}, "a part of the type reasoning"),
        ({"messages": make_messages([QUESTION_PART | {"bbox_2d": [1, 2, 3, 4]}], "So")}, "has the field 'bbox_2d'"),
        (
            {"messages": make_messages("Why?", [QUESTION_PART, {"type": "image", "image": "a.png"}])},
            "an answer has an image",
        ),
        ({"messages": [USER_MESSAGE, ASSISTANT_MESSAGE | {"loss_weight": 0.0}]}, "'loss_weight' is 0.0"),
        ({"messages": [USER_MESSAGE, ASSISTANT_MESSAGE | {"loss_scale": 2}]}, "'loss_scale' is 2"),
        ({"messages": [USER_MESSAGE, ASSISTANT_MESSAGE | {"weight": 0}]}, "'weight' is 0"),
        ({"messages": [USER_MESSAGE, ASSISTANT_MESSAGE | {"loss": False}]}, "'loss' is False"),
        (
            {"messages": [USER_MESSAGE, ASSISTANT_MESSAGE | {"reasoning_content": "Hm"}]},
            "'reasoning_content', which detinfuse",
        ),
        (
            {"messages": [USER_MESSAGE, ASSISTANT_MESSAGE | {"function_call": {"name": "zoom"}}]},
            "'function_call', which detinfuse",
        ),
        (RECORDS_BY_FORMAT["sharegpt"] | {"label": False}, "'label' is false"),
        (RECORDS_BY_FORMAT["sharegpt"] | {"kto_tag": False}, "'kto_tag' is false"),
        (RECORDS_BY_FORMAT["sharegpt"] | {"choices": ["So", "Not so"]}, "does not list the options in 'choices'"),
        (RECORDS_BY_FORMAT["swift"] | {"history": ["Hi", "Ho"]}, "each item of 'history' must be a"),
        (RECORDS_BY_FORMAT["swift"] | {"response": ["So", "Thus"]}, "'response' is a list"),
    ],
)
def test_unsupported_record_is_rejected_with_its_line(record, cause):
    with pytest.raises(InputError, match=f"conversations.jsonl, line 2.*{cause}"):
        read_train_examples(write_lines(Path("set/conversations.jsonl"), [RECORDS_BY_FORMAT["sharegpt"], record]))


def test_tables_of_other_tools(image_bytes):
    row = {"question": "Why?", "answer": "So"}
    expected = [(image_bytes, f"Why?\n{SHORT_ANSWER_INSTRUCTION}", "So")]
    assert read_test_examples(write_lines(Path("set/t.jsonl"), [row | {"images": ["a.png"]}])) == expected
    write_lines(Path("set/metadata.jsonl"), [row | {"file_name": "a.png"}])
    assert (
        read_test_examples("set") == read_train_examples("set") == read_train_examples("set/metadata.jsonl") == expected
    )
    write_lines(Path("set/metadata.jsonl"), [{"file_name": "a.png", "text": "A square"}])
    assert read_train_examples("set") == [(image_bytes, "Describe the image briefly.", "A square")]
    rows = [row | {"image": "a.png", "answer": split, "split": split} for split in ("train", "val", "test")]
    file = write_lines(Path("set/t.jsonl"), rows)
    assert [answer for _, _, answer in read_train_examples(file)] == ["train"]
    assert [answer for _, _, answer in read_test_examples(file)] == ["test"]


def test_vlmevalkit_tables(image_bytes):
    header = "index\tquestion\thint\tA\tB\tanswer"
    expected = [(image_bytes, f"Look\nWhy?\nA. x\nB. y\n{OPTION_LETTER_INSTRUCTION}", "B")] * 2
    for column, cells in (
        ("image_path", ["a.png", "['a.png']"]),
        ("image", [base64.b64encode(image_bytes).decode(), "7"]),
    ):
        rows = [f"{index}\tWhy?\tLook\tx\ty\tB\t{cell}" for index, cell in enumerate(cells, 7)]
        Path("set/t.tsv").write_text("\n".join([f"{header}\t{column}", *rows]))
        assert read_test_examples("set/t.tsv") == read_train_examples("set/t.tsv") == expected


@pytest.mark.parametrize(("name", "content"), [("t.json", '[{"image_id": 1, "question": "Why?"}]'), ("t.xml", "<a/>")])
def test_unsupported_file_format_is_rejected(name, content):
    Path(name).write_text(content)
    for read_examples in (read_train_examples, read_test_examples):
        with pytest.raises(InputError, match="not a format that detinfuse reads"):
            read_examples(name)


def test_mme_archive_layout_and_official_answer_files(cli, tmp_path):
    official_layouts.mme(tmp_path / "packed")
    Path("mme/MME_Benchmark_release_version").mkdir(parents=True)
    Path("packed/MME_Benchmark_release_version").rename("mme/MME_Benchmark_release_version/MME_Benchmark")
    for directory in ("mme", "mme/MME_Benchmark_release_version"):
        assert len(EvalDataset(BenchmarkSpec.from_string(f"mme={directory}").create_benchmark()).examples) == 6
    Path("answers").mkdir()
    for subtask, image, second_answer in (
        ("count", "1.png", "No"),
        ("artwork", "2.jpg", "Yes"),
        ("code_reasoning", "3.png", ""),
    ):
        lines = ["red?  Please answer yes or no.\tYes\tYes", f"blue? Please answer yes or no.\tNo\t{second_answer}"]
        Path(f"answers/{subtask}.txt").write_text("".join(f"{image}\tIs it {line}\n" for line in lines))
    assert json.loads(cli("score", "mme=mme", "--predictions", "answers", "--json"))["score"] == 200 + 50 + 50


def test_missing_images_and_unanswered_records_of_the_llava_mix_can_be_skipped(cli, capsys, recipe):
    for part in CATALOG["mix665k"].parts[1:]:
        draw_scene(Path("data", part.target, "1.jpg"), 1)
    records = [make_conversation(f"ocr_vqa/images/{index}.jpg", "<image>\nWhy?", "So") for index in range(1, 300)]
    records += [make_conversation(None, "Only a question"), make_conversation(None, "Hi", "")]
    mix = write_lines(Path("data/llava_v1_5_mix665k.json"), [records])
    output = cli("prepare", "mix665k")
    assert all(
        part in output for part in ("ready, with 1 conv", "2 records have no answer", "298 records lack their image")
    )
    with pytest.raises(InputError, match=r"(?s)298 in .*ocr_vqa/images.*skip_broken_images true.*skip_unanswered true"):
        cli("fit", "--config", recipe, "--train", mix)
    cli(
        "fit",
        "--config",
        recipe,
        "--train",
        mix,
        "--training.skip_broken_images=true",
        "--training.skip_unanswered=true",
    )
    write_lines(mix, [[*records, make_conversation("coco/train2017/2.jpg", "Why?", "So")]])
    with pytest.raises(InputError, match="Not ready"):
        cli("prepare", "mix665k")
