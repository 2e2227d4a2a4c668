"""SEED-Bench v1, with LLaVA's protocol: the answer must be the bare letter, and a video is its middle frame."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from detinfuse.benchmarks.benchmark import Benchmark, ScoredPrediction, compute_breakdown
from detinfuse.benchmarks.hub_dataset import HubDataset
from detinfuse.benchmarks.multiple_choice import build_choice_prompt
from detinfuse.benchmarks.question import Question
from detinfuse.data.tables import Row, read_rows
from detinfuse.data.tables.json_files import detect_json_layout, iter_list_rows, read_json_object
from detinfuse.utils.files import write_text

FRAME_DIRECTORY = "SEED-Bench-video-image"


def get_frame_name(row: Row) -> str:
    """Return the relative path of a video question's frame in LLaVA's directory layout."""
    return f"{FRAME_DIRECTORY}/{row.get_text('question_type_id', '')}_{row.get_text('question_id')}.png"


class Seed(Benchmark):
    """`Question.metadata` is the data type: "image" or "video"."""

    name = "seed"
    hub_dataset = HubDataset("lmms-lab-encoder/SEED-Bench", "test")
    releases = {19_242: "the original", 17_990: "November 2023", 17_989: "November 2023, without its repeated id"}
    image_directory_names = (".",)

    def read_questions(self, path: Path) -> Iterator[Question]:
        file = self.find_main_file("SEED-Bench.json", "ground_truth.jsonl")
        if detect_json_layout(file) != "object":
            # A file with only the reference answers, which is sufficient for scoring.
            yield from (self._build_question(row, {}) for row in read_rows(file, ["question_id", "answer"]))
            return
        type_ids = read_json_object(file).get("question_type", {})
        type_names = {str(type_id): name for name, type_id in type_ids.items()}
        yield from (self._build_question(row, type_names) for row in iter_list_rows(file, "questions"))

    def parse_hub_row(self, row: Row) -> Question:
        return self._build_question(row, {})

    def _build_question(self, row: Row, type_names: dict[str, str]) -> Question:
        question_id = row.get_text("question_id")
        text = row.get_text("question", "")
        data_type = row.get_choice("data_type", "image", "video")
        options = [row.get_text(f"choice_{letter}", "") for letter in "abcd"]
        if data_type == "video":
            image = get_frame_name(row)
        else:
            image = f"SEED-Bench-image/{row.get_text('data_id', question_id)}"
        type_id = row.get_text("question_type_id", "")
        return Question(
            # LLaVA's scripts look up numeric IDs as integers.
            id=int(question_id) if question_id.isdecimal() else question_id,
            text=text,
            prompt=build_choice_prompt(text, options),
            image=image,
            reference=row.get_choice("answer", *"abcd").upper() if row.has_value("answer") else None,
            location=row.location,
            category=type_names.get(type_id, type_id),
            metadata=data_type,
        )

    def should_include(self, question: Question) -> bool:
        return self.config.seed_video or question.metadata == "image"

    def is_withdrawn(self, question_id: str) -> bool:
        return question_id.startswith("v") and question_id[1:].isdecimal()

    def score_answer(self, question: Question, text: str) -> float:
        return float(text == question.reference)

    def is_parsable(self, question: Question, text: str) -> bool:
        return text in ("A", "B", "C", "D")

    def compute_metrics(self, predictions: Sequence[ScoredPrediction]) -> dict[str, Any]:
        return super().compute_metrics(predictions) | {
            "data_types": compute_breakdown(predictions, lambda question: question.metadata)
        }

    def describe_protocol(self) -> tuple[dict[str, Any], list[str]]:
        has_video = any(question.metadata == "video" for question in self.questions)
        departures = [] if has_video else ["images only, and the paper counts the videos too"]
        return {"video": has_video}, departures

    def write_submission_file(self, texts: Sequence[str], stem: Path) -> Path:
        records = (
            {"question_id": str(question.id), "prediction": text}
            for question, text in zip(self.questions, texts, strict=True)
        )
        path = Path(f"{stem}.jsonl")
        write_text(path, "".join(f"{json.dumps(record)}\n" for record in records))
        return path
