"""MMBench, scored by CircularEval: a question is correct only if it is correct in every rotation of its options."""

import base64
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from detinfuse.benchmarks.benchmark import (
    Benchmark,
    Fractions,
    ScoredPrediction,
    compute_accuracy,
    compute_breakdown,
    group_predictions,
)
from detinfuse.benchmarks.hub_dataset import HubDataset
from detinfuse.benchmarks.multiple_choice import build_choice_prompt, extract_option_letter
from detinfuse.benchmarks.question import Question
from detinfuse.data.instructions import OPTION_LETTER_INSTRUCTION
from detinfuse.data.tables import Row, read_rows
from detinfuse.utils import InputError
from detinfuse.utils.files import write_atomically

# The files have one row per rotation, whose index is the question's index plus a multiple of this offset.
ROTATION_ID_OFFSET = 1_000_000
# A shorter `image` cell is not base64 data, but the index of the row that has the image.
MIN_IMAGE_CELL_LENGTH = 16


class MmBenchMetadata(NamedTuple):
    options: list[str]
    ability: str
    split: str


def _read_cell(row: Row, column: str) -> str:
    """Return the cell's text. The Hub's copy has "nan" for an empty cell, while "None" is a valid option."""
    text = row.get_text(column, "")
    return "" if text.lower() == "nan" else text


def _decode_image(image_cells: dict[str, str], index: str, location: str) -> bytes:
    cell = image_cells.get(index, "")
    if len(cell) < MIN_IMAGE_CELL_LENGTH:
        cell = image_cells.get(cell, "")
    try:
        content = base64.b64decode(cell)
    except ValueError:
        content = b""
    if not content:
        raise InputError(f"{location}: 'image' is neither base64 data nor the index of a row that has such data")
    return content


class MmBench(Benchmark):
    """`Question.image` is the index of the first rotation, and `Question.metadata` is an `MmBenchMetadata`."""

    name = "mmbench"
    hub_dataset = HubDataset("lmms-lab-encoder/MMBench", "dev", "en")
    releases = {4377: "dev of 2023-07-12", 4329: "the current dev"}
    max_new_tokens = 1024
    instruction: ClassVar[str] = OPTION_LETTER_INSTRUCTION
    file_patterns: ClassVar[Sequence[str]] = ("mmbench_dev_20230712*.tsv", "*_[Ee][Nn]*.tsv", "*.tsv")

    def read_questions(self, path: Path) -> Iterator[Question]:
        image_cells: dict[str, str] = {}
        for row in read_rows(self.find_main_file(*self.file_patterns), ["index", "question", "a", "b"]):
            question = self.parse_hub_row(row)
            image_cells[str(question.id)] = row.get_text("image", "")
            question.image_loader = partial(_decode_image, image_cells, str(question.id), row.location)
            yield question

    def parse_hub_row(self, row: Row) -> Question:
        index = row.get_integer("index")
        text = row.get_text("question")
        hint = _read_cell(row, "hint")
        text_with_hint = f"{hint}\n{text}" if hint and hint.lower() != "none" else text
        options = list(itertools.takewhile(bool, (_read_cell(row, letter) for letter in "abcd")))
        return Question(
            id=index,
            text=text,
            prompt=build_choice_prompt(text_with_hint, options, self.instruction),
            image=str(index % ROTATION_ID_OFFSET),
            reference=row.get_choice("answer", *"abcd").upper() if _read_cell(row, "answer") else None,
            location=row.location,
            category=_read_cell(row, "category"),
            metadata=MmBenchMetadata(options, _read_cell(row, "l2_category"), _read_cell(row, "split")),
        )

    def score_answer(self, question: Question, text: str) -> float:
        return float(extract_option_letter(text, question.metadata.options) == question.reference)

    def is_parsable(self, question: Question, text: str) -> bool:
        return extract_option_letter(text, question.metadata.options) is not None

    def compute_fractions(self, image_predictions: Sequence[ScoredPrediction]) -> Fractions:
        return {"": (min(prediction.score for prediction in image_predictions), 1)}

    def compute_metrics(self, predictions: Sequence[ScoredPrediction]) -> dict[str, Any]:
        rotation_groups = group_predictions(predictions, lambda question: question.image).values()
        worst_rotations = [min(group, key=lambda prediction: prediction.score) for group in rotation_groups]
        first_rotations = [min(group, key=lambda prediction: prediction.question.id) for group in rotation_groups]
        return super().compute_metrics(worst_rotations) | {
            "questions": len(worst_rotations),
            "first_pass": compute_accuracy(first_rotations),
            "abilities": compute_breakdown(worst_rotations, lambda question: question.metadata.ability),
        }

    def write_submission_file(self, texts: Sequence[str], stem: Path) -> Path:
        import openpyxl
        from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

        workbook = openpyxl.Workbook()
        sheet = workbook.worksheets[0]
        sheet.append(["index", "question", "A", "B", "C", "D", "prediction", "answer", "split"])
        for row_number, (question, text) in enumerate(zip(self.questions, texts, strict=True), 2):
            sheet.cell(row_number, 1, question.id)
            padded_options = [*question.metadata.options, "", "", "", ""][:4]
            values = [question.text, *padded_options, text, question.reference, question.metadata.split]
            for column_number, value in enumerate(values, 2):
                if value:
                    cell = sheet.cell(row_number, column_number, ILLEGAL_CHARACTERS_RE.sub("", value))
                    # Without the string type, an answer that starts with "=" would be stored as a formula.
                    cell.data_type = "s"
        path = Path(f"{stem}.xlsx")
        with write_atomically(path) as temporary_path:
            workbook.save(temporary_path)
        return path
