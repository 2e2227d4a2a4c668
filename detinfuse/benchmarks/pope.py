"""POPE: yes/no questions on whether an object is in the image. The score is the mean F1 of the three splits."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from detinfuse.benchmarks.benchmark import (
    Benchmark,
    Fractions,
    ScoredPrediction,
    build_short_answer_question,
    group_predictions,
)
from detinfuse.benchmarks.hub_dataset import HubDataset
from detinfuse.benchmarks.question import Question
from detinfuse.data.tables import Row, read_rows
from detinfuse.utils import InputError

# Each split's IDs start at 1. These are LLaVA's offsets, so that question IDs equal those in its answer files.
SPLIT_ID_OFFSETS = {"adversarial": 0, "random": 10_000_000, "popular": 20_000_000}


def is_affirmative(text: str) -> bool:
    """Apply the official rule: an answer is yes unless its first sentence has the word "No", "no" or "not"."""
    words = text.split(".")[0].replace(",", "").split(" ")
    return {"No", "no", "not"}.isdisjoint(words)


def _compute_split_metrics(predictions: Sequence[ScoredPrediction]) -> dict[str, float]:
    """Return the classification metrics in percent, with yes as the positive class, and the confusion counts."""
    outcomes = {("yes", 1.0): "TP", ("yes", 0.0): "FN", ("no", 1.0): "TN", ("no", 0.0): "FP"}
    counts = Counter(outcomes[prediction.question.reference, prediction.score] for prediction in predictions)
    true_positives = counts["TP"]
    predicted_positives = true_positives + counts["FP"]
    actual_positives = true_positives + counts["FN"]
    return {
        "n": len(predictions),
        "f1": 200 * true_positives / max(predicted_positives + actual_positives, 1),
        "accuracy": 100 * (true_positives + counts["TN"]) / len(predictions),
        "precision": 100 * true_positives / max(predicted_positives, 1),
        "recall": 100 * true_positives / max(actual_positives, 1),
        "yes_ratio": 100 * predicted_positives / len(predictions),
    } | {outcome: counts[outcome] for outcome in ("TP", "FP", "TN", "FN")}


def _compute_metrics_by_split(predictions: Sequence[ScoredPrediction]) -> dict[str, dict[str, float]]:
    groups = group_predictions(predictions, lambda question: question.category)
    return {split: _compute_split_metrics(group) for split, group in groups.items()}


class Pope(Benchmark):
    """`Question.category` is the split."""

    name = "pope"
    hub_dataset = HubDataset("lmms-lab-encoder/POPE", "test")
    releases = {8910: "LLaVA's, commit e3e3926", 9000: "the current one, with another random split"}
    image_directory_names = ("val2014", "../val2014", "images", ".")

    def read_questions(self, path: Path) -> Iterator[Question]:
        for split in SPLIT_ID_OFFSETS:
            if path.is_dir() or split in path.name.lower():
                file = self.find_main_file(f"coco_pope_{split}.json", f"coco/coco_pope_{split}.json", f"*{split}.*")
                for row in read_rows(file, ["question_id", "text", "label"]):
                    # Some POPE files misspell the key as "imange".
                    image = row.get_text("imange" if row.has_value("imange") else "image")
                    yield self._build_question(row, split, row.get_text("text"), image, "label")
        if path.is_file() and not any(split in path.name.lower() for split in SPLIT_ID_OFFSETS):
            raise InputError(
                f"{path}: the name of a POPE file must contain its split, one of: {', '.join(SPLIT_ID_OFFSETS)}"
            )

    def parse_hub_row(self, row: Row) -> Question:
        split = row.get_choice("category", *SPLIT_ID_OFFSETS)
        return self._build_question(
            row, split, row.get_text("question"), f"{row.get_text('image_source')}.jpg", "answer"
        )

    def _build_question(self, row: Row, split: str, text: str, image: str, reference_column: str) -> Question:
        question_id = row.get_integer("question_id") + SPLIT_ID_OFFSETS[split]
        reference = row.get_choice(reference_column, "yes", "no")
        return build_short_answer_question(row, question_id, text, image, reference, split)

    def score_answer(self, question: Question, text: str) -> float:
        return float(is_affirmative(text) == (question.reference == "yes"))

    def is_parsable(self, question: Question, text: str) -> bool:
        """Return False for an answer that is scored as yes but does not contain "yes"."""
        return not is_affirmative(text) or "yes" in text.lower()

    def compute_fractions(self, image_predictions: Sequence[ScoredPrediction]) -> Fractions:
        return {
            split: (2 * metrics["TP"], 2 * metrics["TP"] + metrics["FP"] + metrics["FN"])
            for split, metrics in _compute_metrics_by_split(image_predictions).items()
        }

    def compute_metrics(self, predictions: Sequence[ScoredPrediction]) -> dict[str, Any]:
        splits = _compute_metrics_by_split(predictions)
        return {"score": fmean(metrics["f1"] for metrics in splits.values()), "splits": splits}
