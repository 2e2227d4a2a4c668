"""Reads a training file in any supported format: conversations, COCO captions, or a question table."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from detinfuse.benchmarks.custom import Custom, get_training_answer
from detinfuse.config.benchmarks import BenchmarkConfig
from detinfuse.data.annotations.coco import is_coco, list_image_directories, read_file_name
from detinfuse.data.annotations.raw import find_images
from detinfuse.data.examples import Example
from detinfuse.data.images import save_embedded_image
from detinfuse.data.instructions import CAPTION_QUESTION, strip_instructions
from detinfuse.data.tables.conversations import is_conversation, read_conversation
from detinfuse.data.tables.image_cells import ImageResolver
from detinfuse.data.tables.json_files import detect_json_layout, iter_list_rows
from detinfuse.data.tables.question_files import iter_question_rows, log_record_changes, read_first_row
from detinfuse.data.tables.reading import get_table_format
from detinfuse.utils import InputError

# The unvalidated paths of a record's images, and its conversation, which has no images yet.
Record = tuple[list[str], Example]


def read_training_records(path: Path, image_root: Path | None, table_config: BenchmarkConfig) -> Iterator[Record]:
    """Detect the format of the file `path`, and return an iterator over the records of its training split."""
    if not path.is_file():
        raise InputError(
            f"{path}: no such training file. Pass an existing file with --train PATH. "
            "For the paper's data, `detinfuse prepare mix665k lcs558k` lists the files to download."
        )
    if get_table_format(path) == ".json" and detect_json_layout(path) == "object":
        annotation = next(iter_list_rows(path, "annotations"), None)
        if annotation and "caption" in annotation.cells:
            return _iter_coco_captions(path, image_root)
        if is_coco(path):
            raise InputError(
                f"{path}: the file contains box labels, not questions. "
                "Generate questions from it with `detinfuse prepare --boxes`"
            )
    first_row = read_first_row(path)
    if first_row and is_conversation(first_row):
        return _iter_conversations(path, image_root)
    return _iter_table_records(path, image_root, table_config)


def _iter_conversations(path: Path, image_root: Path | None) -> Iterator[Record]:
    change_counts = Counter[str]()
    resolver = ImageResolver.from_file(path, image_root, is_conversation=True)
    for row in iter_question_rows(path, training=True):
        conversation = read_conversation(row, change_counts)
        image_paths = [
            str(save_embedded_image(image)) if isinstance(image, bytes) else resolver.resolve_path(image)
            for image in conversation.images
        ]
        turns = tuple(conversation.turns)
        question_text = strip_instructions("\n".join(turns[::2])) if image_paths else ""
        yield image_paths, Example(None, turns, question_text, row.location, conversation.system)
    log_record_changes(path, change_counts)


def _iter_coco_captions(path: Path, image_root: Path | None) -> Iterator[Record]:
    file_names = {row.get_text("id"): read_file_name(row) for row in iter_list_rows(path, "images")}
    directories = [image_root] if image_root else list_image_directories(path)
    image_paths = dict(zip(file_names, find_images(list(file_names.values()), directories), strict=True))
    for row in iter_list_rows(path, "annotations"):
        image_id = row.get_text("image_id")
        if image_id not in image_paths:
            raise row.make_error(f"there is no image with the id {image_id}")
        turns = CAPTION_QUESTION, row.get_text("caption")
        yield [str(image_paths[image_id])], Example(None, turns, location=row.location)


def _iter_table_records(path: Path, image_root: Path | None, table_config: BenchmarkConfig) -> Iterator[Record]:
    """Read a question table through the `Custom` benchmark, so that training and testing build the same prompts."""
    benchmark = Custom(path, dataclasses.replace(table_config, image_root=str(image_root or "")), training=True)
    for question in benchmark.read_questions(path):
        if question.reference is None:
            raise InputError(f"{question.location}: training needs an 'answer' or 'answers'")
        turns = (*question.get_turns(), get_training_answer(question))
        example = Example(None, turns, question.text, question.location, question.system)
        yield list(map(benchmark.resolve_image_path, question.split_by_image())), example
