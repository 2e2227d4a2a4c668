"""TextVQA's validation set. Prompts include its supplied OCR tokens, unless `textvqa_ocr_line` is false."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from detinfuse.benchmarks.benchmark import Benchmark
from detinfuse.benchmarks.hub_dataset import HubDataset
from detinfuse.benchmarks.question import Question
from detinfuse.benchmarks.vqa_accuracy import compute_soft_accuracy, normalize_evalai_answer
from detinfuse.data.instructions import SHORT_ANSWER_INSTRUCTION, strip_instructions
from detinfuse.data.tables import Row
from detinfuse.data.tables.json_files import iter_list_rows

OCR_LINE_PREFIX = "\nReference OCR token: "
OCR_FILE = "TextVQA_Rosetta_OCR_v0.2_val*.json"


class TextVqa(Benchmark):
    """As in LLaVA's files, `Question.id` is the image ID. `Question.metadata` is the official question ID."""

    name = "textvqa"
    hub_dataset = HubDataset("lmms-lab-encoder/textvqa", "validation")
    releases = {5000: "0.5.1 val"}
    image_directory_names = ("train_images", "images", ".")

    def read_questions(self, path: Path) -> Iterator[Question]:
        annotation_file = self.find_main_file("TextVQA_0.5.1_val*.json")
        ocr_file = self.find_optional_file(OCR_FILE)
        ocr_tokens_by_image = {}
        if ocr_file:
            for row in iter_list_rows(ocr_file, "data"):
                ocr_tokens_by_image[row.get_text("image_id")] = row.get_text_list("ocr_tokens")
        for row in iter_list_rows(annotation_file, "data"):
            image_id = row.get_text("image_id")
            if ocr_file and image_id not in ocr_tokens_by_image:
                raise row.make_error(f"{ocr_file.name} has no entry for the image {image_id}")
            yield self._build_question(row, ocr_tokens_by_image.get(image_id, []))

    def parse_hub_row(self, row: Row) -> Question:
        return self._build_question(row, row.get_text_list("ocr_tokens"))

    def _build_question(self, row: Row, ocr_tokens: Sequence[str]) -> Question:
        text = row.get_text("question").capitalize()
        image_id = row.get_text("image_id")
        ocr_line = OCR_LINE_PREFIX + ", ".join(ocr_tokens) if self.config.textvqa_ocr_line else ""
        return Question(
            id=image_id,
            text=text,
            prompt=f"{text}{ocr_line}\n{SHORT_ANSWER_INSTRUCTION}",
            image=f"{image_id}.jpg",
            reference=row.get_text_list("answers") or None,
            location=row.location,
            metadata=row.get_text("question_id"),
        )

    def check_required_files(self) -> None:
        if self.config.textvqa_ocr_line and not self.questions[0].image_loader:
            self.require_file(OCR_FILE)

    @cached_property
    def _join_keys_by_official_id(self) -> dict[str, tuple[str, str]]:
        return {question.metadata: (str(question.id), question.text.lower()) for question in self.all_questions}

    def get_join_key(self, question_id: str, prompt: str) -> Hashable:
        """Return (image ID, lowercase question), for either an official question ID or an image ID with a prompt."""
        if question_id in self._join_keys_by_official_id:
            return self._join_keys_by_official_id[question_id]
        text = prompt.partition(OCR_LINE_PREFIX.rstrip())[0]
        return question_id, strip_instructions(text).lower()

    def score_answer(self, question: Question, text: str) -> float:
        references = [normalize_evalai_answer(reference) for reference in question.reference]
        return compute_soft_accuracy(normalize_evalai_answer(text), references)

    def describe_protocol(self) -> tuple[dict[str, Any], list[str]]:
        has_ocr_line = self.config.textvqa_ocr_line
        departures = [] if has_ocr_line else ["without the supplied OCR line, which the paper uses"]
        return {"ocr_line": has_ocr_line}, departures
