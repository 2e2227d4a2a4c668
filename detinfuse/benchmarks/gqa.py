"""GQA's balanced test-dev set, scored by exact match."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from detinfuse.benchmarks.benchmark import Benchmark, ScoredPrediction, build_short_answer_question, compute_breakdown
from detinfuse.benchmarks.hub_dataset import HubDataset
from detinfuse.benchmarks.question import Question
from detinfuse.data.tables import Row
from detinfuse.data.tables.json_files import detect_json_layout, iter_keyed_rows, iter_list_rows

QUESTIONS_FILE = "testdev_balanced_questions.json"


def _get_answer_form(question: Question) -> str:
    """Return "open" or "binary" as the official scorer does, or "" if the file has no structural types."""
    if not question.category:
        return ""
    return "open" if question.category == "query" else "binary"


class Gqa(Benchmark):
    """`Question.category` is GQA's structural type, and `Question.metadata` is its semantic type."""

    name = "gqa"
    hub_dataset = HubDataset(
        "lmms-lab-encoder/GQA", "testdev", "testdev_balanced_instructions", "testdev_balanced_images"
    )
    releases = {12_578: "testdev_balanced"}
    image_directory_names = ("images", "data/images", ".")

    def read_questions(self, path: Path) -> Iterator[Question]:
        file = self.find_main_file(
            QUESTIONS_FILE, f"data/{QUESTIONS_FILE}", "testdev.json", "*balanced_questions*.json"
        )
        if detect_json_layout(file) == "list":
            yield from map(self._parse_lxmert_row, iter_list_rows(file))
            return
        for question_id, row in iter_keyed_rows(file):
            if row.cells.get("isbalanced", True):
                yield self._build_question(row, question_id)

    def parse_hub_row(self, row: Row) -> Question:
        return self._build_question(row, row.get_text("id"))

    def _build_question(self, row: Row, question_id: str) -> Question:
        types = row.get_nested_row("types")
        image = f"{row.get_text('imageid')}.jpg"
        text = row.get_text("question")
        reference = row.get_text("answer", "") or None
        question = build_short_answer_question(row, question_id, text, image, reference)
        question.category = types.get_text("structural", "")
        question.metadata = types.get_text("semantic", "")
        return question

    def _parse_lxmert_row(self, row: Row) -> Question:
        """Parse a record of LXMERT's GQA files, whose `label` maps the answer to a weight."""
        reference = next(iter(row.cells.get("label") or {}), None)
        return build_short_answer_question(
            row, row.get_text("question_id"), row.get_text("sent"), f"{row.get_text('img_id')}.jpg", reference
        )

    def score_answer(self, question: Question, text: str) -> float:
        return float(text.rstrip(".").lower() == question.reference)

    def compute_metrics(self, predictions: Sequence[ScoredPrediction]) -> dict[str, Any]:
        return super().compute_metrics(predictions) | {
            "forms": compute_breakdown(predictions, _get_answer_form),
            "semantic": compute_breakdown(predictions, lambda question: question.metadata or ""),
        }
