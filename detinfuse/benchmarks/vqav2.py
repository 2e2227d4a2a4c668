"""VQAv2. The published scores are on test-dev, whose reference answers only the evaluation server has."""

import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from detinfuse.benchmarks.benchmark import Benchmark, build_short_answer_question
from detinfuse.benchmarks.hub_dataset import HubDataset
from detinfuse.benchmarks.question import Question
from detinfuse.benchmarks.vqa_accuracy import compute_vqa_accuracy, normalize_evalai_answer
from detinfuse.data.tables import Row
from detinfuse.data.tables.json_files import iter_list_rows
from detinfuse.utils.files import write_json

QUESTIONS_FILE = "v2_OpenEnded_mscoco_{}_questions.json"
ANNOTATIONS_FILE = "v2_mscoco_{}_annotations.json"
FULL_TEST_FILE = QUESTIONS_FILE.format("test2015")
# The split of the Hub's copy, and of a file whose name has no split.
DEFAULT_SPLIT = "val2014"


def _read_references(row: Row) -> tuple[str, ...] | None:
    # Interned to save memory, since millions of references are "yes" or "2".
    return tuple(map(sys.intern, row.get_text_list("answers", "answer"))) or None


class VqaV2(Benchmark):
    """`Question.reference` is the tuple of human answers, and `Question.category` is the answer type."""

    name = "vqav2"
    hub_dataset = HubDataset("lmms-lab-encoder/VQAv2", "validation")
    releases = {107_394: "test-dev", 214_354: "validation", 447_793: "test"}
    image_directory_names = ("test2015", "val2014", "train2014", "images", ".")

    def read_questions(self, path: Path) -> Iterator[Question]:
        file = self.find_main_file(
            QUESTIONS_FILE.format("test-dev2015"),
            QUESTIONS_FILE.format("val2014"),
            "*questions*.json",
            "*annotations*.json",
        )
        split_match = re.search(r"(val|train|test|test-dev)201[45]", file.name)
        split = split_match[0] if split_match else None
        question_file, annotation_file = self._find_split_files(file, split)
        annotations = {}
        if annotation_file:
            for row in iter_list_rows(annotation_file, "annotations"):
                answer_type = sys.intern(row.get_text("answer_type", ""))
                annotations[row.get_integer("question_id")] = (_read_references(row), answer_type)
        # The annotations are sufficient for scoring, which does not need the questions' text.
        rows = iter_list_rows(question_file, "questions") if question_file else iter_list_rows(file, "annotations")
        for row in rows:
            question_id = row.get_integer("question_id")
            if annotation_file and question_id not in annotations:
                raise row.make_error(f"{annotation_file.name} has no answers for the question {question_id}")
            text = row.get_text("question") if question_file else ""
            image = self._get_image_name(row, split or DEFAULT_SPLIT)
            references, answer_type = annotations.pop(question_id, (None, ""))
            yield build_short_answer_question(row, question_id, text, image, references, answer_type)

    def _find_split_files(self, file: Path, split: str | None) -> tuple[Path | None, Path | None]:
        """Return the question file and the annotation file. `file` is one of them, and the other may be missing."""
        if "annotations" in file.name:
            return self.find_optional_file(QUESTIONS_FILE.format(split or "*")), file
        if split:
            return file, self.find_optional_file(ANNOTATIONS_FILE.format(split))
        return file, self.find_optional_file(ANNOTATIONS_FILE.format("*"), "*annotations*.json")

    def parse_hub_row(self, row: Row) -> Question:
        return build_short_answer_question(
            row,
            row.get_integer("question_id"),
            row.get_text("question"),
            self._get_image_name(row, DEFAULT_SPLIT),
            _read_references(row),
            row.get_text("answer_type", ""),
        )

    def _get_image_name(self, row: Row, split: str) -> str:
        # A question ID is the image ID followed by three digits.
        image_id = row.get_text("image_id", "") or str(row.get_integer("question_id") // 1000)
        return f"COCO_{split.replace('-dev', '')}_{image_id:0>12}.jpg"

    def score_answer(self, question: Question, text: str) -> float:
        return compute_vqa_accuracy(normalize_evalai_answer(text), question.reference)

    def _find_full_test_file(self) -> Path | None:
        return self.find_optional_file(FULL_TEST_FILE) if self.path else None

    def describe_protocol(self) -> tuple[dict[str, Any], list[str]]:
        if self.questions[0].reference is None and not self._find_full_test_file():
            return {}, [f"the server wants every test2015 id, and {FULL_TEST_FILE} is not beside the questions"]
        return {}, []

    def write_submission_file(self, texts: Sequence[str], stem: Path) -> Path:
        answers = {}
        # The evaluation server requires every test2015 ID, so those outside test-dev get an empty answer.
        if self.questions[0].reference is None and (test_file := self._find_full_test_file()):
            answers = {row.get_integer("question_id"): "" for row in iter_list_rows(test_file, "questions")}
        for question, text in zip(self.questions, texts, strict=True):
            answers[int(question.id)] = normalize_evalai_answer(text)
        path = Path(f"{stem}.json")
        write_json(path, [{"question_id": question_id, "answer": text} for question_id, text in answers.items()])
        return path
