"""One benchmark's saved predictions and per-question scores, loaded from a test directory for comparison."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from detinfuse.benchmarks import BOX_BENCHMARKS
from detinfuse.benchmarks.bootstrap import (
    FractionsByImage,
    Interval,
    compute_paired_interval,
    compute_percentile_interval,
    compute_score,
    iter_resample_weights,
)
from detinfuse.benchmarks.box_bootstrap import compute_group_mean_ap
from detinfuse.benchmarks.score_files import get_grades_path
from detinfuse.data.instructions import restore_short_instruction
from detinfuse.data.tables.json_files import iter_lines, read_json_object
from detinfuse.runs.directory import RunDirectory
from detinfuse.runs.migration import get_scorer_version
from detinfuse.utils import InputError, format_list

# The category key of a benchmark's overall score.
OVERALL = ""
# The category of the questions that have none.
DEFAULT_CATEGORY = "uncategorised"


class BenchmarkResult:
    """The result of one test on one question benchmark. Its files are read on first access.

    Attributes:
        summary: The benchmark's entry in `scores.json`.
        training_images: The benchmark's images that the tested weights were trained on. Images are identified by name,
            or by index in a `BoxResult`.
        excluded_images: The images to omit from `scores`. Set this before the first access, since scores are cached.
    """

    def __init__(self, test: RunDirectory, label: str) -> None:
        self.test = test
        self.label = label
        self.summary = test.results()[label]
        self.scorer_version = get_scorer_version(self.summary)
        self.are_training_images_known = not self.summary.get("training_images_unknown")
        parts = test.read_parts()
        self._manifest_part = parts[f"test/{label}"]
        self._is_detector_only = parts["test"]["identity"]["model"].get("answer_with") == "detector"
        self.identity = self._manifest_part["identity"]
        self.training_images = set(self._manifest_part.get("training_images", ()))
        self.excluded_images: set[Any] = set()

    @property
    def variant_key(self) -> tuple[Any, ...]:
        """Equal for results that have the same questions, images and scorer, and are therefore comparable."""
        return self.identity["questions"], self.identity["images"], self.scorer_version

    @property
    def images(self) -> set[Any]:
        return {record["image"] for record in self.predictions}

    @cached_property
    def predictions(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in iter_lines(self.test.path / "predictions" / f"{self.label}.jsonl")]

    @cached_property
    def grades(self) -> dict[str, Any] | None:
        """The per-question scores in `grades/LABEL.json`. None if the benchmark was not scored locally."""
        path = get_grades_path(self.test, self.label)
        return read_json_object(path) if path.exists() else None

    @property
    def mean_detection_tokens(self) -> float:
        return sum(self._manifest_part["tokens"][kind]["mean"] for kind in ("objects", "texts"))

    @cached_property
    def fractions(self) -> dict[str, FractionsByImage]:
        """The per-image score fractions by category. A detector-only test has only the categories it fully answered."""
        if not self.grades:
            return {}
        images = [record["image"] for record in self.predictions]
        is_unanswered = [self._is_detector_only and not record["text"] for record in self.predictions]
        return group_fractions(self.grades, images, is_unanswered, self.excluded_images)

    @cached_property
    def scores(self) -> dict[str, float]:
        """The scores by category. A score from a test server has no per-question scores, and so only `OVERALL`."""
        if not self.grades:
            return {} if self.summary["score"] is None else {OVERALL: self.summary["score"]}
        scores = {
            category: compute_score(fractions, self.grades["adds_parts"])
            for category, fractions in self.fractions.items()
        }
        if OVERALL in scores and not self.excluded_images:
            scores[OVERALL] = self.summary["score"]
        return scores

    def count_images(self, category: str) -> int:
        """Return the number of images that the score of `category` is computed from."""
        return len(self.fractions[category])

    @staticmethod
    def compute_interval(arm_results: Sequence[Any], baseline_results: Sequence[Any], category: str) -> Interval:
        """Return the paired bootstrap interval of the arm's score minus the baseline's, given one result per seed."""
        return compute_paired_interval(
            [result.fractions[category] for result in arm_results],
            [result.fractions[category] for result in baseline_results],
            arm_results[0].grades["adds_parts"],
        )


class BoxResult(BenchmarkResult):
    """The result on a detection benchmark. Its categories are class groups, and its scores are their mean AP50.

    `OVERALL` is the group of the novel classes, or that of all classes if there is no base/novel split.
    """

    @property
    def mean_detection_tokens(self) -> float:
        return 0.0

    @property
    def images(self) -> set[Any]:
        return set(range(self.summary["n"]))

    @cached_property
    def scores(self) -> dict[str, float]:
        if not self.excluded_images:
            return {_to_category(group): metrics["score"] for group, metrics in self.summary["categories"].items()}
        # The first resample has each remaining image exactly once. A group without annotated boxes has an AP of NaN.
        return {
            category: float(scores[0]) for category, scores in self.resampled_scores.items() if not np.isnan(scores[0])
        }

    @cached_property
    def resampled_scores(self) -> dict[str, np.ndarray]:
        """Each category's score on each bootstrap resample of the images that are not excluded."""
        assert self.grades
        image_indices = sorted(self.images - self.excluded_images)
        batches = []
        for resample_weights in iter_resample_weights(len(image_indices)):
            weights = np.zeros((len(resample_weights), self.summary["n"]), resample_weights.dtype)
            weights[:, image_indices] = resample_weights
            batches.append(compute_group_mean_ap(self.grades, weights))
        return {_to_category(group): np.concatenate([batch[group] for batch in batches]) for group in batches[0]}

    def count_images(self, category: str) -> int:
        """Return the number of remaining images that have a ground-truth box of a class in `category`."""
        assert self.grades
        [class_names] = (names for group, names in self.grades["groups"].items() if _to_category(group) == category)
        image_indices = {index for name in class_names for index in self.grades["classes"][name]["labelled"]}
        return len(image_indices - self.excluded_images)

    @staticmethod
    def compute_interval(arm_results: Sequence[Any], baseline_results: Sequence[Any], category: str) -> Interval:
        arm_scores = np.mean([result.resampled_scores[category] for result in arm_results], axis=0)
        baseline_scores = np.mean([result.resampled_scores[category] for result in baseline_results], axis=0)
        return compute_percentile_interval(arm_scores - baseline_scores)


def _to_category(class_group: str) -> str:
    return OVERALL if class_group in ("novel", "all") else class_group


def load_result(test: RunDirectory, label: str) -> BenchmarkResult:
    """Load the result of `test` on the benchmark `label`, as a `BoxResult` if that is a detection benchmark."""
    if test.results()[label]["benchmark"] in BOX_BENCHMARKS:
        return BoxResult(test, label)
    return BenchmarkResult(test, label)


def group_fractions(
    grades: Mapping[str, Any],
    images: Sequence[str],
    is_unanswered: Sequence[bool],
    excluded_images: Collection[str] = (),
) -> dict[str, FractionsByImage]:
    """Return the per-image score fractions of `OVERALL` and of each category, except those with unanswered questions.

    Args:
        grades: The output of `build_grades`.
        images: The image name of each question in `grades`.
        is_unanswered: For each question, whether the arm could not answer it.
        excluded_images: The images whose questions are omitted.
    """
    category_fractions = grades.get("category_fractions") or _derive_category_fractions(grades, images)
    named_fractions = {category or DEFAULT_CATEGORY: by_image for category, by_image in category_fractions.items()}
    fractions: dict[str, FractionsByImage] = {}
    for category, by_image in [(OVERALL, grades["fractions"]), *sorted(named_fractions.items())]:
        if remaining := {image: components for image, components in by_image.items() if image not in excluded_images}:
            fractions[category] = remaining
    if len(fractions) == 2:
        # The score of the only category equals the overall score.
        fractions = {OVERALL: fractions[OVERALL]}
    for image, category, has_no_answer in zip(images, grades["categories"], is_unanswered, strict=True):
        if has_no_answer and image not in excluded_images:
            fractions.pop(OVERALL, None)
            fractions.pop(category or DEFAULT_CATEGORY, None)
    return fractions


def _derive_category_fractions(grades: Mapping[str, Any], images: Sequence[str]) -> dict[str, FractionsByImage]:
    """Return the `category_fractions` of a grades file from an earlier release, which has only built-in benchmarks."""
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for image, category, score in zip(images, grades["categories"], grades["credits"], strict=True):
        scores[image][category].append(score)
    category_fractions: dict[str, Any] = defaultdict(dict)
    for image, scores_by_category in scores.items():
        components = grades["fractions"][image]
        for category, category_scores in scores_by_category.items():
            if len(scores_by_category) == 1:
                category_fractions[category][image] = components
            elif category and category in components:
                category_fractions[category][image] = {category: components[category]}
            else:
                category_fractions[category][image] = {"": (sum(category_scores), len(category_scores))}
    return category_fractions


def check_same_questions(first_arm: str, first: BenchmarkResult, second_arm: str, second: BenchmarkResult) -> None:
    """Raise an `InputError` that lists the differences if the results differ in their scorer, questions or images."""
    if first.scorer_version != second.scorer_version:
        if "class" in first.identity:
            raise InputError(
                f"Cannot compare {first_arm} and {second_arm} on {first.label}: the benchmark's class had other "
                "init_args or other code. Test both with the same class"
            )
        raise InputError(
            f"Cannot compare {first_arm} and {second_arm} on {first.label}: they have the scorer versions "
            f"{first.scorer_version} and {second.scorer_version}. Repeat their `test` or `study` command, which "
            "rescores the saved answers"
        )
    if first.variant_key == second.variant_key:
        return
    first_questions = set(map(_get_question_key, first.predictions))
    second_questions = set(map(_get_question_key, second.predictions))
    differences = []
    for arm, unmatched_questions in (
        (first_arm, first_questions - second_questions),
        (second_arm, second_questions - first_questions),
    ):
        for question_id, text in sorted(unmatched_questions, key=str):
            differences.append(f"only {arm}: id {question_id} {text[:70]!r}")
    if differences:
        details = format_list(differences)
    elif first.identity["images"] != second.identity["images"]:
        details = " The content of the images differs."
    else:
        details = " The reference answers or the order of the questions differ."
    raise InputError(
        f"Cannot compare {first_arm} and {second_arm}: they answered different questions of {first.label} "
        f"({len(first_questions):,} and {len(second_questions):,}).{details}"
    )


def _get_question_key(record: Mapping[str, Any]) -> tuple[Any, str]:
    """Return a prediction's question ID, and the benchmark's prompt or, for a detection benchmark, the image name."""
    text = record.get("prompt", record["image"])
    return record["question_id"], restore_short_instruction(text, record.get("short_instruction"))
