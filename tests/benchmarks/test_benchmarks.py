"""Each benchmark through the `test` command, its submission file, MM-Vet's judge, and the summary scores."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import official_layouts
import openpyxl
import pytest
from scenes import read_lines, write_lines
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from detinfuse.benchmarks import NAMES, BenchmarkSpec
from detinfuse.benchmarks.aggregate import compute_table_4_score, summarize_results
from detinfuse.benchmarks.benchmark import group_predictions
from detinfuse.benchmarks.bootstrap import compute_paired_interval
from detinfuse.benchmarks.multiple_choice import extract_option_letter
from detinfuse.benchmarks.published_scores import TABLE_4
from detinfuse.benchmarks.scoring import build_benchmark_result, score_predictions
from detinfuse.config.benchmarks import BenchmarkConfig
from detinfuse.inference.datasets import EvalDataset
from detinfuse.utils import InputError

OFFICIAL_NAMES = [name for name in NAMES if name != "custom"]


def write_benchmark(name, root, *arguments):
    """Write the benchmark's official layout under `root`, and return its NAME=PATH spec."""
    getattr(official_layouts, name)(root / name, *arguments)
    return f"{name}={root / name}"


def compute_result(spec, texts, **settings):
    benchmark = BenchmarkSpec.from_string(spec).create_benchmark(BenchmarkConfig(**settings))
    return build_benchmark_result(benchmark, texts, score_predictions(benchmark, texts))


def test_every_benchmark_gets_the_same_result_from_test_and_score(cli, untrained, tmp_path):
    specs = [write_benchmark(name, tmp_path) for name in OFFICIAL_NAMES]
    output = cli("test", "--config", untrained, *(f"--benchmark={spec}" for spec in specs), "--out", "out")
    scores = json.loads(Path("out/scores.json").read_text())
    question_counts = {"vqav2": 4, "gqa": 3, "gqa_star": 2, "textvqa": 2, "pope": 6, "mme": 6, "valse": 4}
    for name, spec in zip(OFFICIAL_NAMES, specs, strict=True):
        result = scores["benchmarks"][name]
        rescored_result = json.loads(cli("score", spec, "--predictions", f"out/predictions/{name}.jsonl", "--json"))
        assert rescored_result.items() <= result.items()
        assert result["n"] == question_counts.get(name, 2)
        assert result["partial"]
        assert result["detectors"]["objects"]["class"] == "ColourDetector"
        assert (result["score"] is None) == (name == "mm_vet")
    percentages = {name: result["score"] for name, result in scores["benchmarks"].items() if name != "mm_vet"}
    # The three subtasks of MME have 600 points.
    percentages["mme"] /= 6
    assert scores["mean_score"] == pytest.approx(fmean(percentages.values()))
    assert f"{scores['mean_score']:.2f}" in output.splitlines()[-2] + output.splitlines()[-1]
    assert scores["table_4_score"] is None
    assert "aggregate" not in scores
    assert sorted(path.name for path in Path("out/submissions").iterdir()) == [
        "mm_vet.json",
        "mmbench.xlsx",
        "mmbench_cn.xlsx",
        "seed.jsonl",
        "vqav2.json",
    ]
    events = EventAccumulator("out/tensorboard").Reload()
    assert events.Scalars("test/mean_score")[0].value == pytest.approx(scores["mean_score"])
    assert not [tag for tag in events.Tags()["scalars"] if "aggregate" in tag or "table_4" in tag]

    def read_first_prompt(name):
        return read_lines(Path(f"out/predictions/{name}.jsonl"))[0]["prompt"]

    assert (
        read_first_prompt("mmbench") == "Two\nlines\nWhich?\nA. cat\nB. None\nC. NA\n"
        "Answer with the option's letter from the given choices directly."
    )
    assert read_first_prompt("mmbench_cn").endswith("C. NA\n请直接回答选项字母。")
    assert (
        read_first_prompt("textvqa")
        == "What is word 1?\nReference OCR token: STOP, go\nAnswer the question using a single word or phrase."
    )
    assert (
        read_first_prompt("valse")
        == "Does this image match the sentence 'There are 2 cats.'? Use only 'yes' or 'no' to answer."
    )


@pytest.mark.parametrize("name", official_layouts.HUB_ROWS)
def test_hub_layout_is_loaded_and_scored(name, tmp_path):
    directory, image_path = official_layouts.write_hub_layout(name, tmp_path)
    dataset = EvalDataset(BenchmarkSpec.from_string(f"{name}={directory}").create_benchmark())
    assert Path(dataset.examples[0].image.path).read_bytes() == image_path.read_bytes()
    _, correct_answers = official_layouts.HUB_ROWS[name]
    expected_score = {"mme": 200, "mm_vet": None}.get(name, 100)
    assert compute_result(f"{name}={directory}", correct_answers)["score"] == expected_score


def test_split_without_references_writes_a_submission_and_accepts_the_server_score(cli, untrained, tmp_path):
    cli(
        "test", "--config", untrained, "--benchmark", write_benchmark("vqav2", tmp_path, "test-dev2015"), "--out", "out"
    )
    scores = json.loads(Path("out/scores.json").read_text())
    assert scores["benchmarks"]["vqav2"]["score"] is None
    submitted = json.loads(Path("out/submissions/vqav2.json").read_text())
    assert [row["question_id"] for row in submitted] == [1000, 1001, 2000, 2001, 7]
    assert submitted[-1]["answer"] == ""
    cli("score", "vqav2", "--run", "out", "--server_score", 79)
    cli("test", "--config", untrained, "--benchmark", f"vqav2={tmp_path}/vqav2", "--out", "out")
    assert json.loads(Path("out/scores.json").read_text())["benchmarks"]["vqav2"]["score"] == 79


def test_mmbench_submission_stores_answers_as_strings(tmp_path):
    file = (
        BenchmarkSpec.from_string(write_benchmark("mmbench", tmp_path))
        .create_benchmark()
        .write_submission(["=1+1", "A\x00"], tmp_path / "out")
    )
    header, first, second = openpyxl.load_workbook(file).active.rows
    assert [cell.value for cell in header] == ["index", "question", "A", "B", "C", "D", "prediction", "answer", "split"]
    assert (first[6].value, first[6].data_type, second[0].value, second[6].value) == ("=1+1", "s", 1_000_007, "A")


def test_pope_scores_unparsable_answers_as_yes_and_counts_them(tmp_path):
    result = compute_result(write_benchmark("pope", tmp_path), ["Yes", "", "Yes", "NO", "There is not.", "No, sir"])
    assert (result["unparsed"], [round(metrics["f1"]) for metrics in result["splits"].values()]) == (2, [67, 67, 0])
    assert [metrics["yes_ratio"] for metrics in result["splits"].values()] == [100, 100, 0]


@pytest.mark.parametrize(("limit", "image_count"), [(1, 1), (2, 2), (9, 3), (0.7, 2), (0.01, 1)])
def test_limit_is_a_number_or_a_fraction_of_the_images(limit, image_count, tmp_path):
    spec = BenchmarkSpec.from_string(write_benchmark("pope", tmp_path))
    questions = spec.create_benchmark(BenchmarkConfig(limit=limit)).questions
    assert len({question.image for question in questions}) == image_count


@pytest.mark.parametrize("limit", [0, 1.5])
def test_an_invalid_limit_is_rejected(cli, limit):
    with pytest.raises(InputError, match=f"testing.limit: .*, not '{limit}'"):
        cli("score", "pope=pope", "--predictions", "answers.jsonl", "--testing.limit", limit)


def test_valse_metrics(tmp_path):
    result = compute_result(write_benchmark("valse", tmp_path), ["Yes.", "no", "yes", "Not sure"])
    assert result["phenomena"]["existence"] == {"acc": 75, "acc_r": 50, "p_c": 100, "p_f": 50, "min": 50, "n": 2}


def test_protocol_settings_are_recorded(tmp_path):
    result = compute_result(write_benchmark("textvqa", tmp_path), ["stop", "go"], textvqa_ocr_line=False)
    assert (result["score"], result["ocr_line"]) == (50, False)
    assert "without the supplied OCR line" in result["departures"][1]
    result = compute_result(write_benchmark("seed", tmp_path), ["B"], seed_video=False)
    assert (result["categories"], result["video"]) == ({"Scene Understanding": {"score": 100, "n": 1}}, False)


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("B", "B"),
        ("(C).", "C"),
        ("It must be B", "B"),
        ("A or B", None),
        ("D", None),
        ("The answer is B, since A is far too small", "B"),
        ("a DOG", "B"),
        ("cat dog", None),
        ("A very long reply about a dog in a park", None),
    ],
)
def test_extract_option_letter(text, letter):
    assert extract_option_letter(text, ["cat", "dog", "horse"]) == letter


@pytest.mark.parametrize(
    ("cells", "text", "expected"),
    [
        ({"answer": "2"}, "Two.", 100),
        ({"answer": "-5"}, "5", 0),
        ({"answer": "A"}, "", 0),
        ({"answer": "A"}, "a.", 100),
        ({"answers": ["sofa", "couch"]}, "A couch", 100),
        ({"answers": ["red"] * 2 + ["pink"] * 8}, "Red", 60),
        ({"choices": ["cat", "None"], "answer": "None"}, "B", 100),
        ({"choices": "cat|a very large brown dog", "answer": "b"}, "B. a very large brown dog", 100),
        ({"choices": ["B", "A"], "answer": "B. A"}, "A", 0),
        ({}, "anything", None),
    ],
)
def test_custom_table_score(tmp_path, cells, text, expected):
    table = write_lines(tmp_path / "t.jsonl", [{"image": "a.png", "question": "Which?", **cells}])
    assert compute_result(f"custom={table}", [text])["score"] == pytest.approx(expected)


def test_judge_requests_are_retried_and_grades_are_cached(cli, chat_server, tmp_path):
    requests = []
    replies = {"What is 0?": [500, "Hmm", "Well", "0.5 ok"], "What is 1?": [400, "1.0"]}

    def get_reply(body):
        requests.append(body)
        return next(queue for question, queue in replies.items() if question in body["messages"][0]["content"]).pop(0)

    answers = write_lines(tmp_path / "answers.json", [{"v1_0": "zero", "v1_1": "one"}])
    arguments = ["score", write_benchmark("mm_vet", tmp_path), "--predictions", answers, "--json"]
    url = chat_server(get_reply)
    assert json.loads(cli(*arguments))["score"] is None
    assert not requests
    arguments += ["--testing.judge.url", url, "--testing.judge.model", "local"]
    with pytest.raises(InputError, match="1 of 2 grades are missing"):
        cli(*arguments)
    result = json.loads(cli(*arguments))
    assert (result["score"], result["judge"], result["capabilities"]["math"]["score"]) == (75, "local", 100)
    assert json.loads(cli(*arguments)) == result
    assert len(requests) == 6
    message = "Grade this.\n\nWhat is 0? | a <AND> b <OR> c | zero | "
    retry_message = message + "\nPredict the correctness of the answer (digit): "
    sent_requests = [
        (body["messages"][0]["content"], body["temperature"], body["max_tokens"])
        for body in requests
        if "zero" in str(body)
    ]
    assert sent_requests == [(message, 0, 3), (message, 0, 3), (retry_message, 0, 3), (retry_message, 0.5, 3)]


def test_grade_file_cannot_produce_a_submission(cli, tmp_path):
    grades = write_lines(
        tmp_path / "grades.json", [{question_id: {"score": [0.5]} for question_id in ("v1_0", "v1_1")}]
    )
    arguments = ["score", write_benchmark("mm_vet", tmp_path), "--predictions", grades, "--json"]
    assert json.loads(cli(*arguments))["score"] == 50
    with pytest.raises(InputError, match="holds grades, and a submission needs the answers"):
        cli(*arguments, "--submission", "out")
    assert not Path("out").exists()


PUBLISHED_AGGREGATES = {
    "InstructBLIP": (0.245, 0.285, 0.345),
    "Qwen-VL": (0.512, 0.574, 0.668),
    "Qwen-VL-Chat": (0.756, 0.765, 0.778),
    "SPHINX": (0.746, 0.713, 0.665),
    "LLaVA-1.5-7B": (0.767, 0.769, 0.771),
    "RBI-7B": (0.828, 0.830, 0.832),
    "FTBI-7B": (0.863, 0.870, 0.882),
    "LLaVA-1.5-13B": (0.843, 0.839, 0.834),
    "RBI-13B": (0.894, 0.896, 0.898),
    "FTBI-13B": (0.940, 0.946, 0.954),
}


@pytest.mark.parametrize("row", PUBLISHED_AGGREGATES)
def test_table_4_scores_equal_the_published_aggregates(row):
    table_4_score = compute_table_4_score(TABLE_4[row])
    scores = (table_4_score["score"], *table_4_score["weighted"].values())
    assert tuple(round(score, 3) for score in scores) == PUBLISHED_AGGREGATES[row]


def build_result(name, score, partial=False):
    return {"benchmark": name, "score": score, "partial": partial, "subtasks": dict.fromkeys(range(14))}


def test_table_4_score_needs_nine_complete_benchmarks_and_averages_the_labels_of_one():
    results = {name: build_result(name, score) for name, score in TABLE_4["FTBI-7B"].items()}
    results |= {"pope": build_result("pope", 86.9), "second_pope": build_result("pope", 90.9)}
    assert round(summarize_results(results)["table_4_score"]["score"], 3) == 0.863
    for seed_result in (build_result("seed", 60.8, partial=True), build_result("seed", None)):
        assert summarize_results(results | {"seed": seed_result})["table_4_score"] is None


def test_mean_score_counts_every_label():
    results = {"first": build_result("custom", 20), "second": build_result("custom", 50)}
    assert summarize_results(results)["mean_score"] == 35
    assert summarize_results(results | {"mme": build_result("mme", 2240)})["mean_score"] == 50
    assert summarize_results({"first": results["first"]})["mean_score"] is None


@pytest.mark.parametrize("name", ["pope", "mme", "mmbench", "valse", "gqa"])
def test_bootstrap_difference_equals_the_score_difference(name, tmp_path):
    benchmark = BenchmarkSpec.from_string(write_benchmark(name, tmp_path)).create_benchmark()
    correct_answers = [question.reference for question in benchmark.questions]
    scores = []
    fractions = []
    for texts in (correct_answers, ["no", *correct_answers[1:]]):
        predictions = score_predictions(benchmark, texts)
        scores.append(build_benchmark_result(benchmark, texts, predictions)["score"])
        groups = group_predictions(predictions, lambda question: question.image)
        fractions.append([{image: benchmark.compute_fractions(group) for image, group in groups.items()}])
    difference = compute_paired_interval(*fractions, benchmark.sums_components).difference
    assert difference > 0
    assert difference == pytest.approx(scores[0] - scores[1])


def test_score_command_does_not_import_torch(tmp_path):
    answers = write_lines(
        tmp_path / "a.jsonl", [{"question_id": question_id, "text": "yes"} for question_id in ("01", "02", "03")]
    )
    script = "import sys, detinfuse.cli; detinfuse.cli.run_command(sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", script, "score", write_benchmark("gqa", tmp_path), "--predictions", answers], check=True
    )
