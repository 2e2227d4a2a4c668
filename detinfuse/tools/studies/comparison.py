"""The scores of several arms: their mean and standard deviation over seeds, and their difference from a baseline."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from detinfuse.benchmarks.aggregate import compute_bounds, compute_normalized_mean, summarize_results
from detinfuse.benchmarks.bootstrap import MIN_IMAGES, Interval
from detinfuse.data.tables.json_files import read_json_object
from detinfuse.runs.answer_source import describe_answer_source
from detinfuse.runs.directory import RunDirectory
from detinfuse.tools.studies.results import OVERALL, BenchmarkResult, check_same_questions, load_result
from detinfuse.utils import InputError

STUDY_FILE = "study.json"


class ArmScore(NamedTuple):
    """An arm's score on one benchmark.

    Args:
        category: A category of the benchmark's questions, or `OVERALL`.
        seed_scores: One score per seed.
        interval: The difference from the baseline arm with its 95% interval. None if it cannot be computed.
    """

    arm: str
    label: str
    category: str
    seed_scores: list[float]
    interval: Interval | None

    @property
    def score(self) -> float:
        return fmean(self.seed_scores)

    @property
    def standard_deviation(self) -> float | None:
        return stdev(self.seed_scores) if len(self.seed_scores) > 1 else None


class Aggregate(NamedTuple):
    """The mean of an arm's scores, each min-max normalized over the arms.

    Args:
        partial: Whether the arm lacks a score that another arm has.
    """

    score: float
    partial: bool


class Overlap(NamedTuple):
    """The images of a benchmark that at least one arm was trained on.

    Args:
        is_total: Whether these are all of the benchmark's images. None are then excluded, and there are no intervals.
        is_known: False if the training images of some arm could not be determined.
    """

    image_count: int
    is_total: bool
    is_known: bool

    def format_note(self) -> str:
        """Return the note for a table, which is empty if the overlap is known to be zero."""
        notes = []
        if self.is_total:
            notes.append(f"all {self.image_count:,} images were used in training")
        elif self.image_count:
            notes.append(f"{self.image_count:,} training images excluded")
        if not self.is_known:
            notes.append("overlap with the training images is unknown")
        return ", ".join(notes)


class Comparison:
    """Several arms' results on the same questions, without the images that any arm was trained on.

    Args:
        arms: Each arm's test directories, one per seed.
        baseline: The name of the arm that the others are compared with.
        shows_table_4_score: Whether to also report the score on the bounds of the paper's Table 4.
        published_rows: The names of the paper's rows to show beside the arms.
        splits_variants: If set, tests with the same label but different questions or scorer versions get separate
            labels, such as "custom (2)". Otherwise they raise an `InputError`.

    Attributes:
        arms: The results by arm name and benchmark label, one per seed.
        labels: The benchmark labels, in column order.
        overlaps: The overlap with the training images, by label.
    """

    def __init__(
        self,
        arms: dict[str, list[RunDirectory]],
        baseline: str,
        shows_table_4_score: bool = False,
        published_rows: Sequence[str] = (),
        splits_variants: bool = False,
    ) -> None:
        self.baseline = baseline
        self.shows_table_4_score = shows_table_4_score
        self.published_rows = published_rows
        self.splits_variants = splits_variants
        self.arms: dict[str, dict[str, list[BenchmarkResult]]] = {arm: {} for arm in arms}
        # For each label in the tests, the label shown for each variant.
        variant_labels: dict[str, dict[object, str]] = defaultdict(dict)
        for arm, tests in arms.items():
            for label in _list_common_labels(tests):
                seed_results = [load_result(test, label) for test in tests]
                variant = seed_results[0].variant_key if splits_variants else None
                variants = variant_labels[label]
                if variant not in variants:
                    variants[variant] = f"{label} ({len(variants) + 1})" if variants else label
                self.arms[arm][variants[variant]] = seed_results
        self.labels = [label for variants in variant_labels.values() for label in variants.values()]
        for label in self.labels:
            self._check_comparable(label)
        self.overlaps = {label: self._exclude_training_images(label) for label in self.labels}

    @classmethod
    def from_directory(cls, path: Path) -> "Comparison":
        """Load the arms of the study in `path`, or the tests of the run in `path` as one arm each.

        For a run, a test without detections is the baseline if there is one.
        """
        if (path / STUDY_FILE).exists():
            manifest = read_json_object(path / STUDY_FILE)
            arms = {
                arm: [RunDirectory(path / test_path) for test_path in test_paths]
                for arm, test_paths in manifest["arms"].items()
            }
            return cls(arms, manifest["baseline"], manifest["by_paper"], manifest["published"])
        run = RunDirectory(path)
        tests = sorted(run.list_tests(), key=lambda test: bool(test.get_identity("test")["detection"]))
        if not tests:
            raise InputError(f"{path}: neither a finished study nor a run with scores. Run `test` or `study` first")
        # The directory name distinguishes tests that differ only in their benchmarks.
        arms = {f"{describe_answer_source(test, run)} ({test.path.name})": [test] for test in tests}
        return cls(arms, next(iter(arms)), splits_variants=True)

    def _check_comparable(self, label: str) -> None:
        named_results = [(arm, result) for arm, results in self.arms.items() for result in results.get(label, [])]
        first_arm, first_result = named_results[0]
        for arm, result in named_results[1:]:
            check_same_questions(first_arm, first_result, arm, result)

    def _exclude_training_images(self, label: str) -> Overlap:
        """Exclude from every arm the images that any arm was trained on, unless that leaves none to score."""
        results = [result for arm_results in self.arms.values() for result in arm_results.get(label, [])]
        training_images = set().union(*(result.training_images for result in results))
        is_known = all(result.are_training_images_known for result in results)
        is_total = bool(training_images) and results[0].images <= training_images
        if not is_total:
            for result in results:
                result.excluded_images = training_images
        return Overlap(len(training_images), is_total, is_known)

    def get_baseline_arm(self, label: str) -> str:
        """Return the baseline on one benchmark. With `splits_variants`, it is the first arm that has the benchmark."""
        if self.splits_variants:
            return next(arm for arm, results in self.arms.items() if label in results)
        return self.baseline

    @cached_property
    def arm_scores(self) -> list[ArmScore]:
        """The scores of every arm, benchmark and category that all of the arm's seeds have."""
        arm_scores = []
        for arm, results in self.arms.items():
            for label, seed_results in results.items():
                for category in seed_results[0].scores:
                    if all(category in result.scores for result in seed_results):
                        seed_scores = [result.scores[category] for result in seed_results]
                        interval = self._compute_interval(arm, label, category)
                        arm_scores.append(ArmScore(arm, label, category, seed_scores, interval))
        return arm_scores

    def _compute_interval(self, arm: str, label: str, category: str) -> Interval | None:
        baseline = self.get_baseline_arm(label)
        arm_results = self.arms[arm][label]
        baseline_results = self.arms[baseline].get(label)
        if arm == baseline or not baseline_results or self.overlaps[label].is_total:
            return None
        if not all(result.grades and category in result.scores for result in arm_results + baseline_results):
            return None
        if arm_results[0].count_images(category) < MIN_IMAGES:
            return None
        return type(arm_results[0]).compute_interval(arm_results, baseline_results, category)

    def compute_mean_detection_tokens(self, arm: str) -> float:
        """Return the arm's mean number of detection tokens per question, over all benchmarks and seeds."""
        results = [result for seed_results in self.arms[arm].values() for result in seed_results]
        if not results:
            return 0.0
        question_counts = [result.summary["n"] for result in results]
        return fmean([result.mean_detection_tokens for result in results], question_counts)

    def get_overall_scores(self, arm: str) -> dict[str, float]:
        """Return the arm's score on each benchmark, by label."""
        return {
            arm_score.label: arm_score.score
            for arm_score in self.arm_scores
            if arm_score.arm == arm and arm_score.category == OVERALL
        }

    def compute_aggregate(self, arm: str) -> Aggregate | None:
        """Return the arm's aggregate, or None if it has no benchmark on which the arms' scores differ."""
        scores = self.get_overall_scores(arm)
        bounds = compute_bounds(map(self.get_overall_scores, self.arms))
        score = compute_normalized_mean(scores, bounds)
        return None if score is None else Aggregate(score, scores.keys() != bounds.keys())

    def compute_table_4_score(self, arm: str) -> float | None:
        """Return the arm's score on Table 4's bounds, if the study asks for it and the arm has its nine benchmarks."""
        if not self.shows_table_4_score:
            return None
        scores = self.get_overall_scores(arm)
        results = {label: self.arms[arm][label][0].summary | {"score": score} for label, score in scores.items()}
        table_4_score = summarize_results(results)["table_4_score"]
        return table_4_score and table_4_score["score"]


def _list_common_labels(tests: Sequence[RunDirectory]) -> list[str]:
    """Return the labels of the benchmarks that the first test ran and for which every test has a result."""
    parts = tests[0].read_parts()
    results = [test.results() for test in tests]
    return [
        label
        for label in results[0]
        if f"test/{label}" in parts and all(label in test_results for test_results in results)
    ]
