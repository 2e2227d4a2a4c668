"""The `compare` command: test a run and its baselines, to separate the detector's gain from that of fine-tuning."""

import logging
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from detinfuse.backends.endpoint import strip_reasoning
from detinfuse.benchmarks import parse_benchmark_specs
from detinfuse.benchmarks.benchmark import Benchmark, ScoredPrediction
from detinfuse.benchmarks.scoring import score_predictions
from detinfuse.config.schema import Config
from detinfuse.config.sources import read_yaml
from detinfuse.datamodules.provenance import find_initial_adapter
from detinfuse.datamodules.training_records import read_training_records
from detinfuse.runs.directory import RunDirectory
from detinfuse.tools.studies.results import BenchmarkResult
from detinfuse.tools.studies.verdict import (
    CONTROL_ARM,
    DETECTOR_ARM,
    TEXT_ONLY_ARM,
    TRAINED_ARM,
    UNTRAINED_ARM,
    RunComparison,
)
from detinfuse.training.test import load_test_config, run_test
from detinfuse.utils import InputError
from detinfuse.utils.nested import get_nested_value
from detinfuse.utils.table import Table

logger = logging.getLogger(__name__)

# The untrained model is tested with each `model.short_instruction`, and its best score counts. None is LLaVA's.
SHORT_INSTRUCTIONS = (None, "Give a very brief answer.")

# Tests the run, given the arm's name and its settings by dotted key.
ArmRunner = Callable[[str, Mapping[str, Any]], RunDirectory]


class Verdict(NamedTuple):
    """The outcome on one benchmark. `table` is None if all of its images were used in training."""

    table: Table | None
    text: str


def compare_run(
    run_path: Path | None, benchmark_specs: Sequence[str] | None, overrides: Mapping[str, Any]
) -> Iterator[Verdict]:
    """Test a trained run and its baselines on one device, and yield a verdict for each benchmark.

    The tests are saved in the run directory, like those of `test`.

    Args:
        run_path: The trained run. None is the latest one under `runs/`.
        benchmark_specs: `NAME[=PATH]` strings. None is the run's `testing.benchmarks`.
        overrides: Settings by dotted key, for every arm.
    """
    overrides = {**overrides, "trainer.devices": 1}
    config, tests_directory = load_test_config(None, run_path, benchmark_specs, overrides)
    if not config.model.adapter or config.model.vision_tower or config.detection.feeding != "text":
        raise InputError(
            "`compare` needs an untrained model as a baseline, so the run must have a model.adapter, "
            "no model.vision_tower, and detection.feeding text"
        )
    run = RunDirectory(config.model.adapter)
    benchmarks = [spec.create_benchmark(config.testing) for spec in parse_benchmark_specs(config.testing.benchmarks)]
    answers_by_prefix = _find_majority_answers(run, config)

    def run_arm(name: str, arm_overrides: Mapping[str, Any]) -> RunDirectory:
        logger.info(f"Testing: {name}")
        arm_config, _ = load_test_config(None, run.path, benchmark_specs, {**overrides, **arm_overrides})
        return run_test(arm_config, tests_directory)

    trained_test = run_arm(TRAINED_ARM, {})
    comparable_benchmarks = []
    for benchmark in benchmarks:
        result = BenchmarkResult(trained_test, benchmark.label)
        if not result.grades:
            raise InputError(f"{benchmark.label} has no reference answers or judge, so there are no scores to compare")
        if result.images <= result.training_images:
            yield Verdict(
                None,
                f"On {benchmark.label}, there is no verdict: all {len(result.images):,} images were used in training. "
                "Pass questions on other images as --benchmark custom=PATH.",
            )
        else:
            comparable_benchmarks.append(benchmark)
    if not comparable_benchmarks:
        return

    initial_adapter = find_initial_adapter(run)
    tests = {TRAINED_ARM: [trained_test]} | _run_baseline_arms(run, config, initial_adapter, run_arm)
    for benchmark in comparable_benchmarks:
        yield _build_verdict(benchmark, tests, answers_by_prefix, run, config, bool(initial_adapter))


def _run_baseline_arms(
    run: RunDirectory, config: Config, initial_adapter: Path | None, run_arm: ArmRunner
) -> dict[str, list[RunDirectory]]:
    """Test the model before fine-tuning, the untrained model and the detector alone. Return each arm's tests."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        control_adapter = initial_adapter
        if config.arbiter:
            from detinfuse.models.control_adapter import write_control_adapter

            # The arbiter is loaded from the adapter's directory, so the control arm needs a separate directory.
            control_adapter = Path(temporary_directory)
            write_control_adapter(run.path, initial_adapter, control_adapter)
        control_test = run_arm(CONTROL_ARM, {"model.adapter": control_adapter})
    if control_adapter:
        control_test.update_part("test", is_control=True)
    tests = {CONTROL_ARM: [control_test]}

    untrained_overrides = {"model.adapter": None, "arbiter": None, "detection.in_testing": False}
    tests[UNTRAINED_ARM] = [
        run_arm(UNTRAINED_ARM, untrained_overrides | {"model.short_instruction": instruction})
        for instruction in SHORT_INSTRUCTIONS
    ]
    if config.detection.get_detector_configs():
        tests[DETECTOR_ARM] = [run_arm(DETECTOR_ARM, {"testing.answer_with": "detector", "detection.in_testing": True})]
    return tests


def _build_verdict(
    benchmark: Benchmark,
    tests: Mapping[str, Sequence[RunDirectory]],
    answers_by_prefix: Mapping[str, str],
    run: RunDirectory,
    config: Config,
    has_initial_adapter: bool,
) -> Verdict:
    all_results = []
    candidates = {}
    for arm, arm_tests in tests.items():
        results = [BenchmarkResult(test, benchmark.label) for test in arm_tests]
        all_results += results
        candidates[arm] = [_read_scored_predictions(benchmark, result) for result in results]
    if answers_by_prefix:
        text_only_predictions = _score_text_only_baseline(benchmark, answers_by_prefix)
        if text_only_predictions:
            candidates[TEXT_ONLY_ARM] = [text_only_predictions]
    comparison = RunComparison(
        benchmark,
        candidates,
        training_images=set().union(*(result.training_images for result in all_results)),
        uses_detector=bool(config.detection.get_detector_configs()) and config.detection.in_testing,
        uses_arbiter=bool(config.arbiter),
        has_initial_adapter=has_initial_adapter,
    )
    lines = []
    if not all(result.are_training_images_known for result in all_results):
        lines.append(
            "Overlap with the training images is unknown: they are not recorded, and their files have changed."
        )
    if not has_initial_adapter and get_nested_value(run.read_parts(), "fit.identity.model.adapter"):
        lines.append("The run's initial model.adapter has moved or changed, so its effect counts as fine-tuning.")
    lines.append(comparison.format_verdict())
    return Verdict(comparison.build_table(), "\n".join(lines))


def _read_scored_predictions(benchmark: Benchmark, result: BenchmarkResult) -> list[ScoredPrediction]:
    assert result.grades
    rows = zip(benchmark.questions, result.predictions, result.grades["credits"], strict=True)
    return [ScoredPrediction(question, strip_reasoning(record["text"]), score) for question, record, score in rows]


def _list_prefixes(question: str) -> list[str]:
    """Return the normalized question, then its first three, two, one and zero words."""
    words = re.findall(r"\w+", question.casefold())
    return [" ".join(words[:length]) for length in (None, 3, 2, 1, 0)]


def _find_majority_answers(run: RunDirectory, config: Config) -> dict[str, str]:
    """Return the most common training answer for each question prefix. Missing training files are skipped."""
    data_paths = get_nested_value(read_yaml(run.config_path).values, "training.data") or []
    answer_counts = defaultdict[str, Counter[str]](Counter)
    for path in filter(Path.is_file, map(Path, data_paths)):
        for _, example in read_training_records(path, None, config.testing):
            for question, answer in zip(example.turns[::2], example.turns[1::2], strict=False):
                for prefix in _list_prefixes(question):
                    answer_counts[prefix][answer] += 1
    return {prefix: counts.most_common(1)[0][0] for prefix, counts in answer_counts.items()}


def _score_text_only_baseline(
    benchmark: Benchmark, answers_by_prefix: Mapping[str, str]
) -> list[ScoredPrediction] | None:
    """Answer each question by its longest prefix that occurs in training, and score these answers."""
    answers = []
    for question in benchmark.questions:
        # The empty prefix always matches.
        longest_prefix = next(prefix for prefix in _list_prefixes(question.prompt) if prefix in answers_by_prefix)
        answers.append(answers_by_prefix[longest_prefix])
    return score_predictions(benchmark, answers)
