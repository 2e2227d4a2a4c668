"""The table and the verdict of `compare`, on the images that no arm was trained on."""

from collections.abc import Collection, Mapping, Sequence

from detinfuse.benchmarks.benchmark import Benchmark, ScoredPrediction
from detinfuse.benchmarks.bootstrap import MIN_IMAGES, Interval, compute_paired_interval, compute_score
from detinfuse.benchmarks.score_files import build_grades
from detinfuse.tools.studies.results import OVERALL, group_fractions
from detinfuse.utils.table import Table, format_number

TRAINED_ARM = "This run"
CONTROL_ARM = "Before fine-tuning"
UNTRAINED_ARM = "Untrained"
DETECTOR_ARM = "Detector alone"
TEXT_ONLY_ARM = "Guess from the text"
# The detector's answer where it has one, and the untrained model's elsewhere.
BOXES_FIRST_ARM = "Boxes first"


class RunComparison:
    """A trained run and its baselines on one benchmark.

    Args:
        candidates: For each arm, one or more lists of scored predictions in the benchmark's order. The list with the
            highest score represents the arm.
        training_images: The names of the images to exclude.
        uses_detector: Whether the run's answers depend on a detector.
        uses_arbiter: Whether an arbiter can answer from the boxes instead of the model.
        has_initial_adapter: Whether training started from a `model.adapter`, which `CONTROL_ARM` then has.
    """

    def __init__(
        self,
        benchmark: Benchmark,
        candidates: Mapping[str, Sequence[Sequence[ScoredPrediction]]],
        training_images: Collection[str] = (),
        uses_detector: bool = True,
        uses_arbiter: bool = False,
        has_initial_adapter: bool = False,
    ) -> None:
        self.benchmark = benchmark
        self.excluded_count = len(training_images)
        self.uses_detector = uses_detector
        self.has_initial_adapter = has_initial_adapter
        self.arms = {
            arm: self._select_best_candidate(arm_candidates, training_images)
            for arm, arm_candidates in candidates.items()
        }
        self.image_count = len({prediction.question.image for prediction in self.arms[TRAINED_ARM]})
        if uses_arbiter and uses_detector:
            pairs = zip(self.arms[DETECTOR_ARM], self.arms[UNTRAINED_ARM], strict=True)
            self.arms[BOXES_FIRST_ARM] = [
                from_boxes if from_boxes.text else from_model for from_boxes, from_model in pairs
            ]
        self.fractions = {
            arm: group_fractions(
                build_grades(benchmark, predictions),
                [prediction.question.image for prediction in predictions],
                [arm == DETECTOR_ARM and not prediction.text for prediction in predictions],
            )
            for arm, predictions in self.arms.items()
            if predictions
        }

    def _select_best_candidate(
        self, candidates: Sequence[Sequence[ScoredPrediction]], training_images: Collection[str]
    ) -> list[ScoredPrediction]:
        """Remove the predictions on `training_images` from each candidate, and return the one that scores highest."""

        def compute_overall_score(predictions: list[ScoredPrediction]) -> float:
            return self.benchmark.compute_metrics(predictions)["score"] if predictions else 0

        excluded_images = set(training_images)
        filtered_candidates = [
            [prediction for prediction in predictions if excluded_images.isdisjoint(prediction.question.image_names)]
            for predictions in candidates
        ]
        return max(filtered_candidates, key=compute_overall_score)

    def get_score(self, arm: str, category: str = OVERALL) -> float | None:
        """Return the arm's score, or None if the arm is absent or did not answer every question of `category`."""
        fractions = self.fractions.get(arm, {}).get(category)
        return compute_score(fractions, self.benchmark.sums_components) if fractions else None

    def compute_interval(self, arm: str, baseline: str, category: str = OVERALL) -> Interval:
        """Return the score of `arm` minus that of `baseline`, with its paired bootstrap interval."""
        return compute_paired_interval(
            [self.fractions[arm][category]], [self.fractions[baseline][category]], self.benchmark.sums_components
        )

    def _select_control_arm(self) -> str:
        """Return the arm against which fine-tuning is measured.

        The arbiter was fitted to the tuned model, so in `CONTROL_ARM` it can select the untuned model's wrong answer
        over a correct one from the boxes. A gain over `CONTROL_ARM` therefore counts only to the extent that it is also
        a gain over `BOXES_FIRST_ARM`.
        """
        run_score, control_score, boxes_score = (
            self.get_score(arm) or 0 for arm in (TRAINED_ARM, CONTROL_ARM, BOXES_FIRST_ARM)
        )
        return BOXES_FIRST_ARM if control_score < min(run_score, boxes_score) else CONTROL_ARM

    def build_table(self) -> Table:
        """Build the table with one row per category and one column per arm."""
        arms = [
            arm
            for arm in (TRAINED_ARM, self._select_control_arm(), UNTRAINED_ARM, DETECTOR_ARM, TEXT_ONLY_ARM)
            if arm in self.fractions
        ]
        rows = [
            [category or "all", *(format_number(self.get_score(arm, category), 1) for arm in arms)]
            for category in self.fractions.get(TRAINED_ARM, {})
        ]
        count_errors = [
            format_number(self.benchmark.compute_metrics(self.arms[arm]).get("count_error")) for arm in arms
        ]
        if any(count_errors):
            rows.append(["count error", *count_errors])
        return Table([self.benchmark.label, *arms], rows)

    def format_verdict(self) -> str:
        """Return the text that states whether fine-tuning helped, and the gain of each component."""
        lines = []
        if self.excluded_count:
            total_count = self.excluded_count + self.image_count
            lines.append(f"{self.excluded_count:,} of {total_count:,} images were used in training, and are excluded.")
        if self.image_count < MIN_IMAGES:
            conclusion = f"there is no verdict: it needs at least {MIN_IMAGES} images that were not used in training."
        else:
            lines += self._describe_regressions()
            conclusion = self._format_conclusion()
        return "\n".join([*lines, f"On {self.benchmark.label}, {conclusion}"])

    def _describe_regressions(self) -> list[str]:
        """Return a sentence for each baseline that is significantly better than the run in some category."""
        sentences = []
        for baseline, subject in ((DETECTOR_ARM, "The detector alone"), (UNTRAINED_ARM, "The untrained model")):
            categories = [
                category or "all"
                for category, fractions in self.fractions.get(baseline, {}).items()
                if len(fractions) >= MIN_IMAGES and self.compute_interval(TRAINED_ARM, baseline, category).high < 0
            ]
            if categories:
                sentences.append(f"{subject} does better on: {', '.join(categories)}.")
        return sentences

    def _format_conclusion(self) -> str:
        total_gain = self.compute_interval(TRAINED_ARM, UNTRAINED_ARM)
        control = self._select_control_arm()
        tuning_gain = self.compute_interval(TRAINED_ARM, control)
        text_only_score = self.get_score(TEXT_ONLY_ARM)
        if self.compute_interval(TRAINED_ARM, CONTROL_ARM).high < 0:
            finding = "training made the model worse."
        elif tuning_gain.low <= 0:
            finding = "these questions show no gain from fine-tuning."
        elif total_gain.low <= 0:
            finding = "these questions show no gain over the untrained model."
        elif text_only_score is not None and (self.get_score(TRAINED_ARM) or 0) <= text_only_score:
            finding = "training did not help: the run scores no more than a guess without the image."
        else:
            finding = "training helped."
        sentences = [finding, f"Fine-tuning adds {_format_interval(tuning_gain)}."]
        control_subject = self._describe_control()
        if control_subject:
            control_gain = self.compute_interval(control, UNTRAINED_ARM)
            sentences.append(f"{control_subject} {_format_interval(control_gain)}.")
        direction = "above" if total_gain.difference >= 0 else "below"
        sentences.append(
            f"The run scores {abs(total_gain.difference):.1f} points {direction} the untrained model "
            f"(95%: {total_gain.low:+.1f} to {total_gain.high:+.1f})."
        )
        return " ".join(sentences)

    def _describe_control(self) -> str:
        """Return the subject and verb for the components that `CONTROL_ARM` has and `UNTRAINED_ARM` lacks."""
        if self.uses_detector and self.has_initial_adapter:
            return "The detector and the initial adapter add"
        if self.uses_detector:
            return "The detector adds"
        return "The initial adapter adds" if self.has_initial_adapter else ""


def _format_interval(interval: Interval) -> str:
    return f"{interval.difference:+.1f} points (95%: {interval.low:+.1f} to {interval.high:+.1f})"
