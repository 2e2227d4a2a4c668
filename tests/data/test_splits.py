"""Training and testing take disjoint rows of a file with splits, regardless of the split names."""

from pathlib import Path

import pytest
from scenes import draw_scene, make_conversation, write_lines

from detinfuse.benchmarks import BenchmarkSpec
from detinfuse.config.benchmarks import BenchmarkConfig
from detinfuse.data.annotations.reading import read_box_dataset
from detinfuse.data.tables.question_files import find_question_file
from detinfuse.datamodules.training_records import read_training_records
from detinfuse.utils import InputError

SPLIT_CASES = [
    # All split names, the expected training splits, and the expected test splits.
    (["train", "dev"], ["train"], ["dev"]),
    (["eval", "train"], ["train"], ["eval"]),
    (["train2014", "val2014"], ["train2014"], ["val2014"]),
    (["train", "unseen"], ["train"], ["unseen"]),
    (["seen", "test"], ["seen"], ["test"]),
    (["train", "train_dev"], ["train"], ["train_dev"]),
    (["not_train", "train"], ["train"], ["not_train"]),
    (["trainval", "test-dev"], ["trainval"], ["test-dev"]),
    (["Train", "dev", "test", "extra"], ["Train"], ["test"]),
]


def write_split_file(split_names, column="split", has_conversations=False):
    """Each record's answer is its split's name in brackets."""
    records = []
    for name in split_names:
        if has_conversations:
            records.append(make_conversation("a.png", "Why?", f"({name})") | {column: name})
        else:
            records.append({"image": "a.png", "question": "Why?", "answer": f"({name})", column: name})
    return write_lines(Path("t.jsonl"), records)


def read_training_splits(path):
    records = read_training_records(find_question_file(path, training=True), None, BenchmarkConfig())
    return [example.turns[1].strip("()") for _, example in records]


def read_test_splits(path):
    return [
        question.reference[0].strip("()")
        for question in BenchmarkSpec.from_string(f"custom={path}").create_benchmark().questions
    ]


@pytest.mark.parametrize("has_conversations", [False, True])
@pytest.mark.parametrize(
    ("names", "expected_training", "expected_test"),
    [
        *SPLIT_CASES,
        (["train", "dev", "ｄｅｖ"], ["train"], ["dev", "ｄｅｖ"]),
        (["", "test"], [""], ["test"]),
        (["train", "restval", "val", "testA", "testB"], ["train", "restval"], ["testA", "testB"]),
        (["dev", "dev"], ["dev", "dev"], ["dev", "dev"]),
    ],
)
def test_split_column_separates_training_from_test(names, expected_training, expected_test, has_conversations):
    file = write_split_file(names, has_conversations=has_conversations)
    assert read_training_splits(file) == expected_training
    assert read_test_splits(file) == expected_test


@pytest.mark.parametrize(("names", "expected_training", "expected_test"), SPLIT_CASES)
def test_split_directories_separate_training_from_test(names, expected_training, expected_test):
    for name in names:
        write_lines(Path("set", name, "metadata.jsonl"), [{"file_name": "a.png", "text": name}])
    assert read_training_splits(Path("set")) == expected_training
    assert read_test_splits(Path("set")) == expected_test


@pytest.mark.parametrize(("names", "expected_training", "expected_test"), SPLIT_CASES)
def test_split_column_separates_box_labels(names, expected_training, expected_test):
    lines = ["image,class,xmin,ymin,xmax,ymax,split"]
    for index, name in enumerate(names):
        lines.append(f"{draw_scene(Path(f'{name}.png'), index)},square,5,5,20,20,{name}")
    Path("boxes.csv").write_text("\n".join(lines))
    dataset = read_box_dataset(Path("boxes.csv"))
    assert [Path(annotated.image.path).stem for annotated in dataset.get_train_split().images] == expected_training
    assert [Path(annotated.image.path).stem for annotated in dataset.get_test_split().images] == expected_test


def test_two_directories_of_one_role_are_rejected():
    for name in ("train2014", "train2017"):
        write_lines(Path("set", name, "metadata.jsonl"), [{"file_name": "a.png", "text": name}])
    with pytest.raises(InputError, match="'train2014', 'train2017' each have a metadata file"):
        read_training_splits(Path("set"))


@pytest.mark.parametrize("names", [["test", "val"], ["0", "1"]])
def test_training_rejects_splits_without_a_training_split(names):
    file = write_split_file(names)
    with pytest.raises(InputError, match=f"t.jsonl: none of the splits '{names[0]}', '{names[1]}' is a training"):
        read_training_splits(file)
    assert read_test_splits(file) == names


def test_subset_column_counts_only_if_it_names_a_training_split():
    assert read_training_splits(write_split_file(["train", "dev"], column="subset")) == ["train"]
    assert read_training_splits(write_split_file(["charts", "maps"], column="subset")) == ["charts", "maps"]


def test_split_field_that_the_first_record_lacks_is_rejected():
    record = make_conversation("a.png", "Why?", "So")
    file = write_lines(Path("t.jsonl"), [record, record | {"split": "test"}])
    for read_splits in (read_training_splits, read_test_splits):
        with pytest.raises(InputError, match="line 2: 'split' is 'test', but line 1 has none"):
            read_splits(file)
