"""The `compare` command, and the count error that it reports."""

import json
import re
import shutil
from pathlib import Path

import pytest
from scenes import read_lines, write_lines, write_table

from detinfuse.benchmarks import BenchmarkSpec
from detinfuse.benchmarks.answer_matching import parse_count
from detinfuse.benchmarks.benchmark import ScoredPrediction
from detinfuse.runs.directory import RunDirectory
from detinfuse.tools.studies.comparison import Comparison
from detinfuse.tools.studies.verdict import (
    CONTROL_ARM,
    DETECTOR_ARM,
    TEXT_ONLY_ARM,
    TRAINED_ARM,
    UNTRAINED_ARM,
    RunComparison,
)
from detinfuse.utils import InputError


@pytest.fixture
def overlapping_table(tmp_path):
    """Questions on nine images, of which the first five are copies of those in `table`."""
    return write_table(tmp_path / "test_data", 9)


def parse_table(output):
    """Map each category to its scores, in the order of the columns."""
    rows = [line.split() for line in output.splitlines() if "count error" not in line]
    return {row[0]: row[1:] for row in rows if row and row[0] in ("all", "count", "existence")}


def test_compare_scores_every_arm_on_the_images_outside_training(cli, recipe, overlapping_table):
    cli("fit", "--config", recipe, "--training.epochs", 25, "--out", "run")
    flags = ["--run", "run", "--benchmark", f"custom={overlapping_table}"]
    output = cli("compare", *flags)
    rows = parse_table(output)
    assert "5 of 9 images were used in training, and are excluded." in output
    # On images 5 to 8, the most common training answers are right for 3 of 4 counts and 7 of 9 existence questions.
    assert rows["count"][3:] == ["100.0", "75.0"]
    assert rows["all"][1:] == ["0.0", "0.0", "100.0", "76.9"]
    assert f"{rows['all'][0]} points above the untrained model" in output.splitlines()[-1]
    assert len(RunDirectory("run").list_tests()) == 5

    unseen_table = write_lines(overlapping_table.with_name("unseen.jsonl"), read_lines(overlapping_table)[14:])
    output = cli("test", "--run", "run", "--benchmark", f"custom={unseen_table}")
    existence_row = next(line.split() for line in output.splitlines() if "existence" in line)
    assert f"{float(existence_row[2]):.1f}" == rows["existence"][0] and "overlap" not in output
    assert "overlap: 5 images were used in training" in cli("test", *flags)
    assert len(RunDirectory("run").list_tests()) == 6

    assert cli("compare", "--run", "run").startswith("On custom, there is no verdict: all 5 images were used in")
    with pytest.raises(InputError, match="needs an untrained model as a baseline"):
        cli("compare", "--run", "run", "--model.adapter", "null")


def test_the_detectors_gain_is_not_attributed_to_fine_tuning(cli, recipe, overlapping_table):
    cli("fit", "--config", recipe, "--training.lora_lr", 1e-12, "--arbiter.held_back", 0.4, "--out", "run")
    output = cli("compare", "--run", "run", "--benchmark", f"custom={overlapping_table}")
    assert "training helped" not in output
    assert "Fine-tuning adds +0.0 points (95%: +0.0 to +0.0). The detector adds +100.0 points" in output
    arm_names = [name.partition(" (")[0] for name in Comparison.from_directory(Path("run")).arms]
    assert "the run before fine-tuning, with detections" in arm_names


def test_an_initial_adapters_gain_is_not_attributed_to_fine_tuning(cli, recipe, overlapping_table):
    flags = ["--config", recipe, "--detection.objects", "null"]
    cli("fit", *flags, "--training.epochs", 15, "--out", "first")
    cli("fit", *flags, "--model.adapter", "first", "--training.lora_lr", 1e-12, "--out", "second")
    command = ["compare", "--run", "second", "--benchmark", f"custom={overlapping_table}"]
    gains = re.search(r"Fine-tuning adds (\S+) points.* The initial adapter adds (\S+) points", cli(*command))
    assert float(gains[1]) == 0 and float(gains[2]) > 0
    shutil.rmtree("first")
    assert "its effect counts as fine-tuning" in cli(*command)


def build_comparison(correct_counts, **options):
    """Compare arms that answer the first `correct_counts[arm]` of 40 single-question images correctly."""
    rows = [{"image": f"{index}.png", "question": "Why?", "answer": "So"} for index in range(40)]
    benchmark = BenchmarkSpec.from_string(f"custom={write_lines(Path('table.jsonl'), rows)}").create_benchmark()
    candidates = {
        arm: [
            [
                ScoredPrediction(question, "text", float(index < count))
                for index, question in enumerate(benchmark.questions)
            ]
        ]
        for arm, count in correct_counts.items()
    }
    return RunComparison(benchmark, candidates, **options)


@pytest.mark.parametrize(
    ("correct_counts", "options", "expected"),
    [
        ((30, 20, 10, 30, 15), {}, "training helped. Fine-tuning adds +25.0 points"),
        ((30, 20, 10, 30, 15), {}, "The detector adds +25.0 points"),
        ((30, 20, 10, 30, 30), {}, "training did not help"),
        ((30, 29, 10, 30, 15), {}, "no gain from fine-tuning. Fine-tuning adds +2.5 points"),
        ((30, 10, 30, 30, 15), {}, "no gain over the untrained model"),
        ((20, 30, 10, 20, 15), {}, "made the model worse. Fine-tuning adds -25.0 points"),
        ((20, 20, 30, 40, 15), {}, "The detector alone does better on: all.\nThe untrained model does better on: all."),
        # The arbiter selects the untuned model, although the boxes score as high as the tuned one.
        ((30, 10, 10, 30, 15), {"uses_arbiter": True}, "no gain from fine-tuning. Fine-tuning adds +0.0 points"),
        ((20, 20, 10, 40, 15), {"uses_arbiter": True}, "no gain from fine-tuning. Fine-tuning adds +0.0 points"),
        # The entire gain is on training images.
        ((20, 10, 10, 20, 5), {"training_images": {f"{index}.png" for index in range(20)}}, "no gain from fine-tuning"),
        ((40, 0, 0, 40, 0), {"training_images": {f"{index}.png" for index in range(39)}}, "there is no verdict"),
    ],
)
def test_the_verdict_follows_the_intervals(correct_counts, options, expected):
    arms = dict(
        zip((TRAINED_ARM, CONTROL_ARM, UNTRAINED_ARM, DETECTOR_ARM, TEXT_ONLY_ARM), correct_counts, strict=True)
    )
    assert expected in build_comparison(arms, **options).format_verdict()


def test_count_error_covers_only_numeric_answers_to_count_questions(cli, table):
    answers = {"3": "There are five.", "0": "There are no squares", "12": "11", "2": "Many", "Yes": "7"}
    rows = [read_lines(table)[0] | {"answer": answer} for answer in answers]
    prediction_path = write_lines(
        Path("replies.jsonl"), [{"question_id": index, "text": text} for index, text in enumerate(answers.values(), 1)]
    )
    result = json.loads(cli("score", f"custom={write_lines(table, rows)}", "--predictions", prediction_path, "--json"))
    assert (result["count_error"], result["counts"], result["counts_with_a_number"]) == (1, 4, 3)


def test_a_number_that_labels_an_object_is_not_a_count():
    subjects = ["the bus line", "the license plate", "the bus", "the dogs", "the red blood cells", "cars"]
    counts = [parse_count("7125", f"What is the number of {subject}?") for subject in subjects]
    assert counts == [None, None, None, 7125, 7125, 7125]
