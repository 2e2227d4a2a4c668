"""The `custom` benchmark, for a user's table: short answers, several references, multiple choice or conversations."""

import dataclasses
import hashlib
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean
from string import ascii_uppercase
from typing import Any

from detinfuse.benchmarks.answer_matching import (
    extract_final_answer,
    matches_reference,
    normalize_reference,
    parse_count,
    parse_selected_option,
)
from detinfuse.benchmarks.benchmark import Benchmark, ScoredPrediction
from detinfuse.benchmarks.multiple_choice import build_choice_prompt
from detinfuse.benchmarks.question import Question
from detinfuse.benchmarks.table_options import extract_inline_options, read_options, resolve_reference_letter
from detinfuse.benchmarks.vqa_accuracy import compute_soft_accuracy
from detinfuse.config.benchmarks import BenchmarkConfig
from detinfuse.config.recipes import SAMPLE_DIRECTORY, get_sample_image_directory
from detinfuse.data.instructions import (
    CAPTION_QUESTION,
    OPTION_LETTER_INSTRUCTION,
    SHORT_ANSWER_INSTRUCTION,
    strip_instructions,
)
from detinfuse.data.tables import Row
from detinfuse.data.tables.answer_cells import read_references
from detinfuse.data.tables.conversations import SYSTEM_FIELDS, is_conversation, read_conversation, replace_markers
from detinfuse.data.tables.image_cells import ImageResolver, read_images
from detinfuse.data.tables.question_files import (
    CAPTION_COLUMNS,
    find_question_file,
    iter_question_rows,
    log_record_changes,
    read_first_row,
)
from detinfuse.utils import InputError

# With fewer references, VQA accuracy could never reach 100, so a match with any one of them scores 1.
MIN_REFERENCES_FOR_VQA_ACCURACY = 4

_INTEGER_AS_FLOAT = re.compile(r"-?\d+\.0")
_OUTER_IMAGE_MARKER = re.compile(r"^<image>\s*(?=\S)|\s+<image>$")
# Spreadsheets, and the tables that detinfuse writes, put a quote before text that would be parsed as a formula.
_FORMULA_ESCAPE = re.compile(r"^'(?=[=+@-])")


def normalize_cell_text(text: str) -> str:
    """Undo what saving a table does to a cell: decomposed accents, no-break spaces, a formula escape and ".0"."""
    text = unicodedata.normalize("NFC", text).replace("\xa0", " ")
    text = _FORMULA_ESCAPE.sub("", text)
    return text.removesuffix(".0") if _INTEGER_AS_FLOAT.fullmatch(text) else text


def get_training_answer(question: Question) -> str:
    """Return the most common reference of a `Custom` question. For multiple choice it is an option's letter."""
    return Counter(question.reference).most_common(1)[0][0]


def _read_question_id(row: Row, column: str = "question_id") -> str | int:
    """Return the ID in `column`, or the row's record number if that cell is empty."""
    cell = row.cells.get(column)
    if type(cell) is int:
        return cell
    return normalize_cell_text(row.get_text(column, "")) or row.record_number


def _read_optional_text(row: Row, column: str) -> str:
    """Return the text in `column`, or "" if the cell is missing or "nan"."""
    text = row.get_text(column, "")
    return "" if text == "nan" else text


def _find_caption_column(row: Row) -> str | None:
    """Return the column with the row's caption. In LLaVA's question files, `text` is the question."""
    if "question" in row.cells:
        return None
    if "text" in row.cells and row.find_column("question_id|answer|answers"):
        return None
    return row.find_column(CAPTION_COLUMNS)


def _read_table_images(row: Row, images_by_index: dict[str, bytes]) -> list[str | bytes]:
    """Return the path or the bytes of each of the row's images, and add an only embedded one to `images_by_index`.

    VLMEvalKit embeds each image once, and other rows refer to it by that row's `index`.
    """
    images = read_images(row)
    if len(set(images)) == 1 and isinstance(images[0], bytes) and row.has_value("index"):
        images_by_index[row.get_text("index")] = images[0]
    return [images_by_index.get(image, image) if isinstance(image, str) else image for image in images]


def _replace_question_markers(row: Row, text: str, images: list[str | bytes]) -> str:
    if len(set(images)) <= 1:
        return _OUTER_IMAGE_MARKER.sub("", text)
    turns = [text]
    replace_markers(row, turns, images, Counter())
    return turns[0]


def _describe_image(image: str | bytes) -> tuple[str, Callable[[], bytes] | None]:
    """Return the `image` and the `image_loader` of a `Question`."""
    if isinstance(image, str):
        return image, None
    # The name is a content hash, so that the bootstrap resamples the questions about one image together.
    return hashlib.sha256(image).hexdigest()[:16], lambda: image


def _attach_images(images: Iterable[str | bytes], row: Row, question: Question) -> Question:
    descriptions = list(map(_describe_image, dict.fromkeys(images)))
    if not descriptions:
        raise row.make_error("the record names no image")
    name, loader = descriptions[0]
    return dataclasses.replace(question, image=name, image_loader=loader, extra_images=tuple(descriptions[1:]))


class Custom(Benchmark):
    """`Question.reference` is the list of reference answers, and `Question.metadata` is the list of options.

    Args:
        training: Whether to read the training split of a dataset that has splits.
    """

    name = "custom"
    scorer_version = 3

    def __init__(self, path: Path | None, config: BenchmarkConfig, label: str = "", training: bool = False) -> None:
        super().__init__(path and find_question_file(path, training), config, label)
        self.training = training

    def read_questions(self, path: Path) -> Iterator[Question]:
        positions_by_id: dict[str, str] = {}
        images_by_index: dict[str, bytes] = {}
        change_counts = Counter[str]()
        first_question = None
        for row in iter_question_rows(path, self.training):
            questions: Iterable[Question]
            if is_conversation(row):
                questions = self._parse_conversation(row, change_counts)
            else:
                questions = [self._parse_question(row, images_by_index)]
            for question in questions:
                first_question = first_question or question
                first_position = positions_by_id.setdefault(str(question.id), row.position)
                if first_position != row.position:
                    raise row.make_error(f"the id {question.id} is also that of {first_position}")
                if (question.reference is None) != (first_question.reference is None):
                    unanswered = question if question.reference is None else first_question
                    raise InputError(f"{unanswered.location}: 'answer' is empty, though other rows have one")
                yield question
        log_record_changes(path, change_counts)

    def _parse_conversation(self, row: Row, change_counts: Counter[str]) -> Iterator[Question]:
        """Yield each question of a conversation, after its earlier turns and with no added instruction."""
        conversation = read_conversation(row, change_counts)
        turn_pairs = list(itertools.zip_longest(conversation.turns[::2], conversation.turns[1::2]))
        record_id = _read_question_id(row)
        category = normalize_cell_text(row.get_text("category", ""))
        for index, (text, answer) in enumerate(turn_pairs):
            is_last_turn = index == len(turn_pairs) - 1
            references = list(conversation.references) if is_last_turn else []
            if answer and answer not in references and len(references) < MIN_REFERENCES_FOR_VQA_ACCURACY - 1:
                references.append(answer)
            question = Question(
                id=f"{record_id}-{index + 1}" if len(turn_pairs) > 1 else record_id,
                text=strip_instructions(text),
                prompt=conversation.prepend_system(text),
                image="",
                reference=references or None,
                location=row.location,
                category=category,
                metadata=[],
                system=conversation.system,
                history=tuple(conversation.turns[: 2 * index]),
            )
            yield _attach_images(conversation.images, row, question)

    def _parse_question(self, row: Row, images_by_index: dict[str, bytes]) -> Question:
        if isinstance(row.cells.get("history"), list) and row.has_value("history"):
            raise row.make_error(
                "the record has 'history', which only a conversation can have. Rename 'question' to 'query'"
            )
        images = _read_table_images(row, images_by_index)
        caption_column = _find_caption_column(row)
        if caption_column:
            text = CAPTION_QUESTION
            references = [row.get_text(caption_column)]
        else:
            text = normalize_cell_text(row.get_text(row.find_column("question|text") or "question"))
            text = _replace_question_markers(row, text, images)
            references = list(map(normalize_cell_text, read_references(row)))

        options = list(map(normalize_cell_text, read_options(row)))
        system = _read_optional_text(row, row.find_column(SYSTEM_FIELDS) or "system")
        hint = _read_optional_text(row, "hint")
        prompt = "\n".join([*filter(None, [system, hint]), text])
        if options:
            prompt = build_choice_prompt(prompt, options)
            if row.has_value("answer") and row.has_value("answers"):
                references = [normalize_cell_text(row.get_text("answer"))]
        elif options := extract_inline_options(text):
            if not text.endswith(OPTION_LETTER_INSTRUCTION):
                prompt += f"\n{OPTION_LETTER_INSTRUCTION}"
        elif self.config.short_answers and not caption_column and not text.endswith(SHORT_ANSWER_INSTRUCTION):
            prompt += f"\n{SHORT_ANSWER_INSTRUCTION}"
        if options:
            references = [resolve_reference_letter(row, options, reference) for reference in references]

        is_vlmevalkit_table = "question_id" not in row.cells and (images_by_index or "image_path" in row.cells)
        question = Question(
            id=_read_question_id(row, "index" if is_vlmevalkit_table else "question_id"),
            text=text,
            prompt=prompt,
            image="",
            reference=references or None,
            location=row.location,
            category=normalize_cell_text(row.get_text("category", "")),
            metadata=options,
            system=system,
        )
        return _attach_images(images, row, question)

    def get_join_key(self, question_id: str, prompt: str) -> str:
        return normalize_cell_text(question_id)

    @cached_property
    def image_resolver(self) -> ImageResolver:
        assert self.path
        first_row = read_first_row(self.path)
        has_conversations = bool(first_row and is_conversation(first_row))
        return ImageResolver.from_file(self.path, self.config.image_root, has_conversations)

    def resolve_image_path(self, question: Question) -> str:
        if question.image_loader:
            return super().resolve_image_path(question)
        if self.directory == SAMPLE_DIRECTORY and not (SAMPLE_DIRECTORY / question.image).exists():
            return str(get_sample_image_directory() / question.image)
        return str(Path(self.image_resolver.resolve_path(question.image)))

    def score_answer(self, question: Question, text: str) -> float:
        references: list[Hashable]
        matched_references: set[Hashable]
        if question.metadata:
            # Options are compared by text, so that duplicate options score equally.
            options_by_letter = dict(zip(ascii_uppercase, question.metadata, strict=False))
            references = [options_by_letter[letter] for letter in question.reference]
            selected_option = options_by_letter.get(parse_selected_option(text, question.metadata) or "")
            matched_references = {selected_option} & set(references)
        else:
            references = [normalize_reference(reference) for reference in question.reference]
            matched_references = {
                normalize_reference(reference)
                for reference in set(question.reference)
                if matches_reference(text, reference, question.text)
            }
        if len(references) < MIN_REFERENCES_FOR_VQA_ACCURACY:
            return float(bool(matched_references))
        return max((compute_soft_accuracy(reference, references) for reference in matched_references), default=0.0)

    def compute_metrics(self, predictions: Sequence[ScoredPrediction]) -> dict[str, Any]:
        """Add `count_error`: the mean absolute error over the counting questions whose answer has a number."""
        counting_question_count = 0
        errors = []
        for prediction in predictions:
            question = prediction.question
            expected_count = parse_count(get_training_answer(question), question.text)
            if expected_count is None:
                continue
            counting_question_count += 1
            predicted_count = parse_count(prediction.text, question.text)
            if predicted_count is not None:
                errors.append(abs(expected_count - predicted_count))
        metrics = super().compute_metrics(predictions)
        if errors:
            metrics["count_error"] = fmean(errors)
            metrics["counts"] = counting_question_count
            metrics["counts_with_a_number"] = len(errors)
        return metrics

    def is_parsable(self, question: Question, text: str) -> bool:
        if question.metadata:
            return bool(parse_selected_option(text, question.metadata))
        return bool(extract_final_answer(text))
