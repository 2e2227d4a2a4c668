"""Scoring the prediction files of a validation or a test."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from detinfuse.benchmarks.score_files import save_grades
from detinfuse.benchmarks.scoring import build_benchmark_result, score_predictions
from detinfuse.data.examples import Example
from detinfuse.inference.datasets import EvalDataset
from detinfuse.inference.prediction_file import PredictionFile
from detinfuse.models.prompts.prompt_builder import DetectionPromptBuilder
from detinfuse.models.prompts.token_statistics import compute_token_statistics, log_truncations, sum_token_counts
from detinfuse.runs.directory import RunDirectory
from detinfuse.runs.training_images import TrainingImages
from detinfuse.utils import InputError
from detinfuse.utils.timing import measure_stage


class Evaluator:
    """The prediction files of some benchmarks, to which all ranks append, and the scores computed from them.

    Args:
        run: Receives the files. Those of a validation are in its subdirectory `validation`.
        prompt_builder: Its detectors are recorded in each result.
        training_images: Each result reports how many of its images are among these.
        is_test: A test also saves grades, submission files and token statistics. A validation does not.
        short_instruction: The model's short-answer instruction, if it replaces LLaVA's in the recorded prompts.

    Attributes:
        answered_indices: For each dataset, the indices of the questions that `load_saved_answers` found answered.
        is_resumed: Whether `load_saved_answers` was called, so that the existing files must be kept.
        errors: A message for each benchmark that could not be scored.
    """

    def __init__(
        self,
        run: RunDirectory,
        datasets: Sequence[EvalDataset],
        prompt_builder: DetectionPromptBuilder,
        training_images: TrainingImages,
        is_test: bool,
        short_instruction: str | None,
    ) -> None:
        self.run = run
        self.datasets = datasets
        self.prompt_builder = prompt_builder
        self.training_images = training_images
        self.is_test = is_test
        directory = run.path if is_test else run.path / "validation"
        self.prediction_files = [
            PredictionFile(directory, dataset.label, dataset.questions, short_instruction) for dataset in datasets
        ]
        self.answered_indices: list[set[int]] = [set() for _ in datasets]
        self.is_resumed = False
        self.errors: list[str] = []

    def load_saved_answers(self, keep_empty: bool) -> None:
        """Mark the questions that have a saved answer as answered. An empty answer counts only with `keep_empty`."""
        self.is_resumed = True
        self.answered_indices = [
            {index for index, record in prediction_file.read_records().items() if record["text"] or keep_empty}
            for prediction_file in self.prediction_files
        ]

    def get_pending_examples(self) -> list[Example]:
        """Return the examples of all datasets that have no answer yet."""
        return [
            example
            for dataset, answered_indices in zip(self.datasets, self.answered_indices, strict=True)
            for index, example in enumerate(dataset.examples)
            if index not in answered_indices
        ]

    def compute_results(self) -> dict[str, dict[str, Any]]:
        """Merge the ranks' prediction files, and return each benchmark's result by its label.

        A benchmark that cannot be scored adds a message to `errors`, and the other benchmarks are still scored.
        """
        results = {}
        for dataset, prediction_file in zip(self.datasets, self.prediction_files, strict=True):
            try:
                with measure_stage("scoring"):
                    results[dataset.label] = self._compute_result(dataset, prediction_file.merge_rank_files())
            except InputError as error:
                self.errors.append(str(error))
        return results

    def raise_errors(self) -> None:
        """Raise an `InputError` with all `errors`, if there are any."""
        if self.errors:
            raise InputError("\n".join(self.errors))

    def _compute_result(self, dataset: EvalDataset, records: list[dict[str, Any]]) -> dict[str, Any]:
        benchmark = dataset.benchmark
        missing_count = len(benchmark.questions) - len(records)
        if missing_count:
            raise InputError(
                f"{benchmark.label}: {missing_count:,} of {len(benchmark.questions):,} answers are missing, because "
                "their requests failed. The benchmark has no score yet. Run the same command to repeat those requests"
            )
        answers = [record["text"] for record in records]
        metadata: dict[str, Any] = {"detectors": self.prompt_builder.describe_detectors()}
        source_counts = Counter(record["answered_by"] for record in records if "answered_by" in record)
        if source_counts:
            metadata["answered_by"] = dict(source_counts.most_common())
        images_by_name = {
            name: image
            for question, example in zip(dataset.questions, dataset.examples, strict=True)
            for name, image in zip(question.image_names, example.images, strict=True)
        }
        overlap = self.training_images.find_overlap(images_by_name)
        metadata |= self.training_images.describe_overlap(len(overlap))
        if self.is_test:
            token_counts = sum_token_counts(record["token_counts"] for record in records)
            log_truncations(benchmark.label, token_counts)
            statistics = compute_token_statistics(token_counts)
            self.run.update_part(f"test/{benchmark.label}", finished=True, tokens=statistics, training_images=overlap)
            submission_path = benchmark.write_submission(answers, self.run.path / "submissions" / benchmark.label)
            if submission_path:
                metadata["submission"] = str(submission_path.relative_to(self.run.path))
        scored_predictions = score_predictions(benchmark, answers)
        if scored_predictions and self.is_test:
            save_grades(self.run, benchmark, scored_predictions)
        return build_benchmark_result(benchmark, answers, scored_predictions) | metadata
