"""The predictions for one benchmark in a run, as JSON Lines that are appended after each batch."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from detinfuse.benchmarks import Question
from detinfuse.data.instructions import replace_short_instruction
from detinfuse.models.prompts.prompt import Prompt
from detinfuse.runs.migration import iter_recorded_prompts
from detinfuse.utils.files import write_atomically


class PredictionFile:
    """The file `predictions/LABEL.jsonl`. Each rank other than 0 appends to a separate file until `merge_rank_files`.

    Args:
        run: The run's directory.
        label: The benchmark's label.
        questions: The benchmark's questions. The methods' indices refer to this sequence.
        short_instruction: The model's short-answer instruction, if it replaces LLaVA's. A record holds the prompt that
            the model received.
    """

    def __init__(
        self, run: Path, label: str, questions: Sequence[Question], short_instruction: str | None = None
    ) -> None:
        self.path = run / "predictions" / f"{label}.jsonl"
        self._questions = questions
        self._short_instruction = short_instruction

    def _describe_question(self, index: int) -> dict[str, Any]:
        question = self._questions[index]
        prompt = replace_short_instruction(question.prompt, self._short_instruction)
        fields: dict[str, Any] = {"question_id": question.id, "image": question.image, "prompt": prompt}
        if question.extra_images:
            fields["images"] = question.image_names
        if prompt != question.prompt:
            fields["short_instruction"] = self._short_instruction
        return fields

    def _list_rank_files(self) -> list[Path]:
        return sorted(self.path.parent.glob(f"{self.path.name}.rank*"))

    def _iter_lines(self) -> Iterator[bytes]:
        for path in [self.path, *self._list_rank_files()]:
            if path.exists():
                with path.open("rb") as file:
                    yield from file

    def read_records(self) -> dict[int, dict[str, Any]]:
        """Return the saved records of all ranks by question index, in order. Truncated lines are skipped."""
        records_by_key = {}
        for line in self._iter_lines():
            try:
                record = json.loads(line)
                records_by_key[record["question_id"], record["image"], record["prompt"]] = record
            except (ValueError, KeyError, TypeError):
                continue
        instructions = {record.get("short_instruction") for record in records_by_key.values()}
        records_by_index = {}
        for index, question in enumerate(self._questions):
            for prompt in iter_recorded_prompts(question.prompt, instructions):
                if record := records_by_key.get((question.id, question.image, prompt)):
                    records_by_index[index] = record
        return records_by_index

    def append_records(self, answers: Iterable[tuple[int, Prompt, str, dict[str, Any]]], rank: int) -> None:
        """Append one record for each answer to the file of `rank`.

        Args:
            answers: For each question, its index, its prompt, the answer's text, and any further fields of its record,
                such as the arbiter's.
        """
        records = []
        recorded_images = set()
        for index, prompt, text, extra_fields in answers:
            record = self._describe_question(index)
            record.update(detections=prompt.detection_text, text=text, token_counts=prompt.token_counts)
            if prompt.evidence:
                record["evidence"] = prompt.last_evidence
            record.update(extra_fields)
            # The report draws the boxes. They are saved once per call for each image and detection text.
            image_key = (record["image"], prompt.detection_text)
            if prompt.example.image and image_key not in recorded_images:
                recorded_images.add(image_key)
                record["path"] = prompt.example.image.path
                record["boxes"] = [box for detections in prompt.detections.values() for box in detections.as_records()]
            records.append(record)
        path = self.path.with_name(f"{self.path.name}.rank{rank}") if rank else self.path
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            # The leading newline terminates any line that a killed process left incomplete.
            file.write(b"\n" + b"".join(map(_encode_line, records)))

    def delete_files(self) -> None:
        for path in [self.path, *self._list_rank_files()]:
            path.unlink(missing_ok=True)

    def merge_rank_files(self) -> list[dict[str, Any]]:
        """Merge the files of all ranks into `path`, in the order of the questions, and return the records."""
        records = [record | self._describe_question(index) for index, record in self.read_records().items()]
        with write_atomically(self.path) as temporary_path, temporary_path.open("wb") as file:
            file.writelines(map(_encode_line, records))
        for path in self._list_rank_files():
            path.unlink()
        return records


def _encode_line(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"
