"""A benchmark of counting questions, whose scorer gives partial credit for a close count."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from detinfuse.benchmarks import Benchmark, Question
from detinfuse.benchmarks.answer_matching import parse_count
from detinfuse.benchmarks.benchmark import build_short_answer_question
from detinfuse.config.recipes import get_sample_image_directory
from detinfuse.data.tables import read_rows


class CountingBenchmark(Benchmark):
    """Reads the "How many" rows of a table with the columns `image`, `question` and `answer`.

    Args:
        tolerance: The largest error that still gets credit. The score falls linearly from 1 for an exact count.
    """

    max_new_tokens = 8
    # Images are searched in the table's directory, and then among those that the sample questions refer to.
    image_directory_names = (".", str(get_sample_image_directory()))

    def __init__(self, tolerance: NonNegativeInt = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.tolerance = tolerance

    def read_questions(self, path: Path) -> Iterator[Question]:
        for index, row in enumerate(read_rows(path, ["image", "question", "answer"])):
            text = row.get_text("question")
            if text.startswith("How many"):
                count = row.get_integer("answer")
                category = "up to 1" if count <= 1 else "2 or more"
                yield build_short_answer_question(row, index, text, row.get_text("image"), count, category)

    def score_answer(self, question: Question, text: str) -> float:
        count = parse_count(text, question.text)
        if count is None:
            return 0.0
        return max(0.0, 1 - abs(count - question.reference) / (self.tolerance + 1))
