"""The `score` command: score saved predictions without a model, and update a test's recorded scores."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from detinfuse.benchmarks import Benchmark, BenchmarkSpec
from detinfuse.benchmarks.aggregate import MAX_MME_SUBTASK_SCORE
from detinfuse.benchmarks.benchmark import ScoredPrediction
from detinfuse.benchmarks.box_datasets import load_box_benchmark
from detinfuse.benchmarks.box_predictions import read_box_predictions
from detinfuse.benchmarks.box_scores import compute_box_score
from detinfuse.benchmarks.judge import is_grade_file
from detinfuse.benchmarks.mme import SUBTASKS
from detinfuse.benchmarks.score_files import save_grades, save_scores
from detinfuse.benchmarks.scoring import build_benchmark_result, match_answers, read_answers, score_predictions
from detinfuse.config.benchmarks import BenchmarkConfig
from detinfuse.config.schema import Config
from detinfuse.runs.directory import RunDirectory
from detinfuse.utils import InputError
from detinfuse.utils.nested import replace_nested
from detinfuse.utils.outputs import write_output

logger = logging.getLogger(__name__)

MAX_MME_SCORE = MAX_MME_SUBTASK_SCORE * len(SUBTASKS)


class ScoredFile(NamedTuple):
    """A scored prediction file.

    Args:
        result: The benchmark's entry for `scores.json`.
        predictions: The score of each question. None if the benchmark has no references or judge to score with.
    """

    benchmark: Benchmark
    result: dict[str, Any]
    predictions: list[ScoredPrediction] | None


def score_box_file(spec: BenchmarkSpec, config: Config, path: Path) -> dict[str, Any]:
    """Return the result of the box predictions in `path` on a detection benchmark."""
    dataset = load_box_benchmark(spec, config)
    images = [annotated.image for annotated in dataset.images]
    detections = read_box_predictions(path, Path(spec.path or ""), images)
    return compute_box_score(dataset, detections) | {"partial": bool(config.testing.limit)}


def score_prediction_file(
    spec: BenchmarkSpec, config: BenchmarkConfig, path: Path, submission_directory: Path | None = None
) -> ScoredFile:
    """Score the answers in `path`. For MM-Vet, `path` may also be a file of grades in the official format.

    Args:
        submission_directory: If set, the file for the benchmark's test server is written there.
    """
    if spec.name == "mm_vet" and is_grade_file(path):
        if submission_directory:
            raise InputError(f"{path} holds grades, and a submission needs the answers. Pass those as --predictions")
        benchmark = spec.create_benchmark(replace_nested(config, {"judge.grades": str(path)}))
        # The score depends only on the grades, so the answers are placeholders.
        answers = ["graded"] * len(benchmark.questions)
        unmatched_count = 0
    else:
        benchmark = spec.create_benchmark(config)
        answers, unmatched_count = match_answers(benchmark, read_answers(path, benchmark), path)
    if submission_directory:
        _write_submission(benchmark, answers, submission_directory)
    predictions = score_predictions(benchmark, answers)
    result = build_benchmark_result(benchmark, answers, predictions)
    if unmatched_count:
        result["left_out"] = unmatched_count
    return ScoredFile(benchmark, result, predictions)


def rescore_test(
    run_path: Path, spec: BenchmarkSpec, config: BenchmarkConfig, submission_directory: Path | None = None
) -> dict[str, Any]:
    """Score a test's saved predictions again and record the result. Return all of the test's results by label."""
    test = _find_test(run_path, spec.label)
    with test.acquire_lock():
        saved_result = test.results()[spec.label]
        prediction_path = test.path / "predictions" / f"{spec.label}.jsonl"
        scored = score_prediction_file(spec, config, prediction_path, submission_directory)
        if scored.result["n"] != saved_result["n"]:
            raise InputError(
                f"{test.path} answered {saved_result['n']:,} questions, but the current settings select "
                f"{scored.result['n']:,}. Pass the annotations and --testing settings that the test used"
            )
        if scored.predictions:
            save_grades(test, scored.benchmark, scored.predictions)
        return save_scores(test, {spec.label: saved_result | scored.result})


def record_server_score(run_path: Path, label: str, score: float) -> dict[str, Any]:
    """Record the `score` that a test server returned for a benchmark. Return all of the test's results by label."""
    test = _find_test(run_path, label)
    with test.acquire_lock():
        result = test.results()[label]
        max_score = MAX_MME_SCORE if result["benchmark"] == "mme" else 100
        if not 0 <= score <= max_score:
            raise InputError(f"--server_score is {score}, but must be on the published scale, from 0 to {max_score}")
        return save_scores(test, {label: result | {"score": score, "scored_by": "the test server"}})


def _find_test(run_path: Path, label: str) -> RunDirectory:
    """Return the only test in `run_path` that has a result for the benchmark `label`."""
    tests = [test for test in RunDirectory(run_path).list_tests() if label in test.results()]
    if not tests:
        raise InputError(f"{run_path} contains no test of {label}. Run `test` first")
    if len(tests) > 1:
        test_paths = ", ".join(str(test.path) for test in tests)
        raise InputError(f"{run_path} contains {len(tests)} tests of {label}. Pass one of these as --run: {test_paths}")
    return tests[0]


def _write_submission(benchmark: Benchmark, answers: Sequence[str], output_directory: Path) -> None:
    # The benchmark writes to a temporary directory, so that `write_output` can protect an existing file.
    with tempfile.TemporaryDirectory() as temporary_directory:
        temporary_path = benchmark.write_submission(answers, Path(temporary_directory, benchmark.label))
        if not temporary_path:
            logger.warning(f"{benchmark.name} has no test server, so no submission file is written.")
            return
        output_path = output_directory / temporary_path.name
        write_output(output_path, temporary_path.read_bytes())
    logger.info(f"Saved {output_path}")
