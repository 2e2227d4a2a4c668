"""VALSE, with the paper's protocol: one yes/no question on whether the caption matches, and one on its foil."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from detinfuse.benchmarks.benchmark import Benchmark, Fractions, ScoredPrediction, compute_accuracy, group_predictions
from detinfuse.benchmarks.question import Question
from detinfuse.data.tables.json_files import iter_keyed_rows

PHENOMENA = (
    "existence",
    "plurals",
    "counting-hard",
    "counting-small-quant",
    "counting-adversarial",
    "relations",
    "action-replacement",
    "actant-swap",
    "coreference-standard",
    "coreference-hard",
    "foil-it",
)
# A record is valid if at least this many annotators selected its caption.
MIN_CAPTION_VOTES = 2
PROMPT = "Does this image match the sentence '{}'? Use only 'yes' or 'no' to answer."


def _parse_yes_no(text: str) -> str | None:
    """Return the first word if it is "yes" or "no". The paper specifies no parsing rule."""
    first_word = re.match(r"\W*(yes|no)\b", text.lower())
    return first_word[1] if first_word else None


class Valse(Benchmark):
    """The score is the mean `acc` over the phenomena.

    `Question.category` is the phenomenon, and `Question.metadata` is the key of the caption's and the foil's record.
    """

    name = "valse"
    releases = {15_404: "the records that passed its validation"}
    image_directory_names = (
        "images",
        "visual7w",
        "val2017",
        "swig",
        "train2014",
        "val2014",
        "VisualDialog_val2018",
        ".",
    )

    def read_questions(self, path: Path) -> Iterator[Question]:
        if path.is_file():
            yield from self._read_phenomenon(path)
            return
        for name in PHENOMENA:
            if file := self.find_optional_file(f"{name}.json", f"data/{name}.json"):
                yield from self._read_phenomenon(file)

    def _read_phenomenon(self, file: Path) -> Iterator[Question]:
        """Yield each valid record's caption question, followed by its foil question."""
        phenomenon = file.name.partition(".")[0]
        for key, row in iter_keyed_rows(file):
            if row.get_nested_row("mturk").get_integer("caption") < MIN_CAPTION_VOTES:
                continue
            for column, reference in (("caption", "yes"), ("foil", "no")):
                text = row.get_text(column)
                yield Question(
                    id=f"{phenomenon}/{key}/{column}",
                    text=text,
                    prompt=PROMPT.format(text),
                    image=row.get_text("image_file"),
                    reference=reference,
                    location=row.location,
                    category=phenomenon,
                    metadata=key,
                )

    def score_answer(self, question: Question, text: str) -> float:
        return float(_parse_yes_no(text) == question.reference)

    def is_parsable(self, question: Question, text: str) -> bool:
        return _parse_yes_no(text) is not None

    def compute_fractions(self, image_predictions: Sequence[ScoredPrediction]) -> Fractions:
        groups = group_predictions(image_predictions, lambda question: question.category)
        return {
            phenomenon: (sum(prediction.score for prediction in group), len(group))
            for phenomenon, group in groups.items()
        }

    def compute_metrics(self, predictions: Sequence[ScoredPrediction]) -> dict[str, Any]:
        phenomena = {}
        for phenomenon, group in group_predictions(predictions, lambda question: question.category).items():
            pairs = group_predictions(group, lambda question: question.metadata).values()
            caption_accuracy = compute_accuracy(caption for caption, _ in pairs)
            foil_accuracy = compute_accuracy(foil for _, foil in pairs)
            phenomena[phenomenon] = {
                "acc": compute_accuracy(group),
                "acc_r": 100 * fmean(caption.score * foil.score for caption, foil in pairs),
                "p_c": caption_accuracy,
                "p_f": foil_accuracy,
                "min": min(caption_accuracy, foil_accuracy),
                "n": len(pairs),
            }
        return {"score": fmean(metrics["acc"] for metrics in phenomena.values()), "phenomena": phenomena}
