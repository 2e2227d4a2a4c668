"""The scorers against the official scorers' output for LLaVA-1.5-13B's published answers."""

import gzip
import json
import random

import pytest
from scenes import read_lines, write_lines

from detinfuse.benchmarks import BenchmarkSpec
from detinfuse.benchmarks.scoring import match_answers, read_answers, score_predictions
from detinfuse.benchmarks.vqa_accuracy import (
    CONTRACTIONS,
    compute_vqa_accuracy,
    normalize_evalai_answer,
    normalize_vqa_answer,
)
from detinfuse.utils import InputError

ANSWERS_FILE = "llava-v1.5-13b.jsonl.gz"


@pytest.fixture
def goldens(shared):
    return shared / "goldens"


@pytest.fixture
def score_golden(cli, goldens):
    """Run `score` on golden files, and return its result and the official scorer's output."""

    def run_score(name, directory_name, reference_path="", answers=ANSWERS_FILE, *flags):
        result = cli(
            "score",
            f"{name}={goldens / directory_name / reference_path}",
            "--predictions",
            goldens / directory_name / answers,
            "--json",
            *flags,
        )
        return json.loads(result), json.loads((goldens / directory_name / "expected.json").read_text())["scorer_output"]

    return run_score


def read_gzipped_lines(path):
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


def score_answer_file(spec, answers):
    benchmark = BenchmarkSpec.from_string(spec).create_benchmark()
    return score_predictions(benchmark, match_answers(benchmark, read_answers(answers), answers)[0])


def test_pope(score_golden):
    result, expected = score_golden("pope", "pope")
    assert (round(result["score"], 2), result["n"], result["partial"], result["departures"]) == (85.95, 8910, False, [])
    for split, metrics in expected.items():
        for name, value in metrics.items():
            actual = result["splits"][split][name.removesuffix("_score")]
            assert actual == pytest.approx(value if name.isupper() else 100 * value)


@pytest.mark.parametrize("reference_path", ["", "ground_truth"])
def test_mme(score_golden, reference_path):
    result, expected = score_golden("mme", "mme", reference_path)
    assert [round(result[name], 2) for name in ("perception", "cognition", "score")] == [1531.32, 295.36, 1826.68]
    assert {name: entry["score"] for name, entry in result["subtasks"].items()} == pytest.approx(
        expected["Perception"]["subtasks"] | expected["Cognition"]["subtasks"]
    )


def test_gqa_and_gqa_star(score_golden, goldens, tmp_path):
    for name, key in (("gqa", "testdev_balanced"), ("gqa_star", "gqa_star")):
        result, expected = score_golden(name, "gqa")
        assert {"n": result["n"], "accuracy": round(result["score"], 2)} == expected[key]
    reference_path = "testdev_balanced_questions.slice.json.gz"
    [ids] = read_gzipped_lines(goldens / "gqa" / reference_path)
    answers = write_lines(
        tmp_path / "slice.jsonl",
        (row for row in read_gzipped_lines(goldens / "gqa" / ANSWERS_FILE) if row["question_id"] in ids),
    )
    result = score_golden("gqa", "gqa", reference_path, answers)[0]
    metrics = [result["score"], result["forms"]["binary"]["score"], result["forms"]["open"]["score"]]
    assert [round(metric, 2) for metric in metrics] == [65.01, 81.31, 50.96]
    assert result["partial"]
    for result_key, expected_key in (("categories", "structural"), ("semantic", "semantic")):
        assert {
            name: {"accuracy": round(entry["score"], 2), "n": entry["n"]} for name, entry in result[result_key].items()
        } == expected["slice"][expected_key]
    assert round(score_golden("gqa_star", "gqa", reference_path, answers)[0]["score"], 2) == 81.42


def test_textvqa(score_golden, goldens):
    assert round(score_golden("textvqa", "textvqa")[0]["score"], 2) == 61.25
    scores = {
        prediction.question.metadata: prediction.score
        for prediction in score_answer_file(f"textvqa={goldens}/textvqa", goldens / "textvqa" / ANSWERS_FILE)
    }
    assert scores == pytest.approx(json.loads((goldens / "textvqa/expected_per_question.json").read_text()))


def test_vqav2(goldens, tmp_path, cli):
    predictions = score_answer_file(f"textvqa={goldens}/textvqa", goldens / "textvqa" / ANSWERS_FILE)
    raw_scores = {
        prediction.question.metadata: 100 * compute_vqa_accuracy(prediction.text, prediction.question.reference)
        for prediction in predictions
    }
    assert raw_scores == pytest.approx(json.loads((goldens / "vqav2/expected_per_question_raw.json").read_text()))
    annotations = [
        {
            "question_id": int(prediction.question.metadata),
            "answers": [{"answer": text} for text in prediction.question.reference],
        }
        for prediction in predictions
    ]
    reference_path = write_lines(tmp_path / "v2_mscoco_val2014_annotations.json", [{"annotations": annotations}])
    answers = write_lines(
        tmp_path / "answers.jsonl",
        ({"question_id": prediction.question.metadata, "text": prediction.text} for prediction in predictions),
    )
    assert (
        round(json.loads(cli("score", f"vqav2={reference_path}", "--predictions", answers, "--json"))["score"], 2)
        == 60.08
    )


def test_vqa_normalization_cases(goldens):
    for case in read_lines(goldens / "vqav2/normalisation_cases.jsonl"):
        assert (normalize_evalai_answer(case["text"]), normalize_vqa_answer(case["text"])) == (
            case["evalai"],
            case["vqa"],
        )
    table = json.loads((goldens / "vqav2/normalisation_tables.json").read_text())["contractions"]
    # The scorers lowercase first, so they never reach the entries with capitals.
    assert {
        word: contraction for word, contraction in table.items() if word.islower() and word != contraction
    } == CONTRACTIONS


@pytest.mark.parametrize("answers", [ANSWERS_FILE, "llava-v1.5-13b.xlsx"])
def test_mmbench(score_golden, goldens, answers):
    result, _ = score_golden("mmbench", "mmbench", "", answers)
    assert (round(result["score"], 2), round(result["first_pass"], 2), result["n"], result["questions"]) == (
        67.69,
        75.43,
        4377,
        1176,
    )
    circular_scores = {}
    for prediction in score_answer_file(f"mmbench={goldens}/mmbench", goldens / "mmbench" / answers):
        circular_scores[prediction.question.image] = min(
            prediction.score, circular_scores.get(prediction.question.image, 1)
        )
    assert circular_scores == json.loads((goldens / "mmbench/expected_per_question.json").read_text())


def test_seed(score_golden):
    result, expected = score_golden("seed", "seed")
    assert (round(result["score"], 2), result["left_out"]) == (62.8, 1252)
    for data_type, metrics in result["data_types"].items():
        assert (round(metrics["score"], 2), metrics["n"]) == (expected[data_type], expected[f"n_{data_type}"])
    assert "the paper has 19,242" in result["departures"][0]


@pytest.mark.parametrize("runs", ["1runs", "3runs"])
def test_mm_vet(score_golden, goldens, runs):
    grades = goldens / f"mm-vet/llava-v1.5-13b_gpt-4-grade-{runs}.json"
    result, expected = score_golden("mm_vet", "mm-vet", "", "llava-v1.5-13b.json", "--grades", grades)
    actual = {name: entry["score"] for name, entry in result["capabilities"].items()} | {
        "total": result["score"],
        "std": result["std"],
    }
    assert {name: round(value, 1) for name, value in actual.items()} | {
        "runs": [round(run, 1) for run in result["runs"]]
    } == expected[runs]
    assert result["judge"] == "gpt-4"
    assert score_golden("mm_vet", "mm-vet", "", grades)[0]["score"] == result["score"]


def test_valse_keeps_the_validated_records(goldens):
    for file, counts in json.loads((goldens / "valse/expected.json").read_text())["counts"].items():
        assert (
            len(BenchmarkSpec.from_string(f"valse={goldens}/valse/{file}").create_benchmark().questions)
            == 2 * counts["slice_valid"]
        )


@pytest.mark.parametrize("name", ["pope", "gqa", "textvqa", "mme"])
def test_prompts_and_ids_equal_those_of_llava(goldens, name):
    expected = sorted((row["question_id"], row["prompt"]) for row in read_gzipped_lines(goldens / name / ANSWERS_FILE))
    assert (
        sorted(
            (question.id, question.prompt)
            for question in BenchmarkSpec.from_string(f"{name}={goldens / name}").create_benchmark().questions
        )
        == expected
    )


def test_order_does_not_matter_and_mismatches_are_counted(score_golden, goldens, tmp_path):
    rows = read_gzipped_lines(goldens / "mme" / ANSWERS_FILE)
    random.Random(0).shuffle(rows)
    assert (
        round(score_golden("mme", "mme", "", write_lines(tmp_path / "a.jsonl", rows + rows[:3]))[0]["score"], 2)
        == 1826.68
    )
    invalid_rows = [*rows[7:], rows[9] | {"text": "Maybe"}, rows[9] | {"question_id": "count/new.jpg"}]
    with pytest.raises(InputError) as error_info:
        score_golden("mme", "mme", "", write_lines(tmp_path / "b.jsonl", invalid_rows))
    for part in (
        "7 questions have no answer",
        "1 answers conflict",
        "1 answers are to unknown",
        "count/new.jpg",
        "and 2 more",
    ):
        assert part in str(error_info.value)


def test_answers_to_another_release_are_rejected(score_golden, goldens, tmp_path):
    rows = read_gzipped_lines(goldens / "pope" / ANSWERS_FILE)
    rows[5]["prompt"] = "Is there a unicorn in the image?"
    with pytest.raises(InputError, match="another release"):
        score_golden("pope", "pope", "", write_lines(tmp_path / "a.jsonl", rows))
