"""Answer questions about images, and print each answer's source and evidence.

detinfuse ask image.jpg "How many cups are there?" "What is on the table?"
detinfuse ask inbox "How many cups are there?" --short --out answers.csv
detinfuse ask a.jpg b.jpg "Which has more cups?" --together
detinfuse ask inbox "What is on the shelf?" --schema shelf.json --out answers.csv

Answers are cached, so repeating an interrupted command resumes it.
"""

import argparse
import difflib
import itertools
import json
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detinfuse.cli.arguments import CommandParser
from detinfuse.data.examples import MAX_IMAGES, check_image_count
from detinfuse.data.images import has_image_suffix, list_image_files, require_images
from detinfuse.data.tables.json_files import read_json_object
from detinfuse.inference.answer_table import COLUMNS, check_table_writable, write_answer_table
from detinfuse.inference.config_loader import load_config
from detinfuse.inference.prediction import BASE_MODEL, MODEL
from detinfuse.utils import InputError, escape_control_characters, format_list

if TYPE_CHECKING:
    from detinfuse.inference.assistant import Reply

logger = logging.getLogger(__name__)

SENTENCE_ENDINGS = (".", "?", "!", ":", "\u3002", "\uff1f", "\uff01", "\u061f")
# The minimum `difflib` ratio at which an argument counts as a misspelled directory name. "dya2" and "day2" have 0.75.
MIN_NAME_SIMILARITY = 0.7


def add_arguments(parser: CommandParser) -> None:
    parser.add_config_arguments(
        "model", "detection", "arbiter", "testing.max_new_tokens", "testing.batch_tokens", with_run=True
    )
    parser.add_argument(
        "paths_and_questions",
        nargs="+",
        metavar="IMAGE_OR_DIR... QUESTION",
        help="the leading arguments that exist as paths are images or directories; the others are questions",
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="save the answers as .csv, .xlsx or .jsonl")
    parser.add_argument(
        "--short", action="store_true", help="append the short-answer instruction, as `fit` and `test` do"
    )
    parser.add_argument(
        "--together",
        action="store_true",
        help=f"ask each question once, about all images (at most {MAX_IMAGES}); these answers are not cached",
    )
    parser.add_argument("--system", default="", metavar="TEXT", help="the system prompt for every question")
    parser.add_argument(
        "--schema", type=Path, metavar="FILE", help="a JSON schema for every answer; in a table, each field is a column"
    )
    parser.add_argument(
        "--no-disagreement",
        action="store_true",
        help="run no model where the boxes answer alone; `disagreement` is then empty for those answers",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object per image and question")


def execute_command(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.run, arguments.overrides)
    image_paths, questions = _split_paths_and_questions(arguments.paths_and_questions)
    if arguments.out:
        check_table_writable(arguments.out, len(image_paths) * len(questions))
    if arguments.together:
        check_image_count(len(image_paths))
    has_one_result = arguments.together or len(image_paths) == 1
    if has_one_result:
        # Reject an unreadable image before the model loads.
        require_images(image_paths, report_frames=False)
    schema = _read_schema(arguments.schema) if arguments.schema else None
    from detinfuse.inference.assistant import Assistant, ImageReplies
    from detinfuse.inference.structured.schemas import get_fields

    table_records = []
    errors = []
    assistant = Assistant(config)
    options = {
        "short": arguments.short,
        "system": arguments.system,
        "schema": schema,
        "disagreement": not arguments.no_disagreement,
    }
    results: Iterable[ImageReplies]
    if arguments.together:
        results = [ImageReplies("|".join(image_paths), assistant.ask(image_paths, *questions, **options))]
    else:
        results = assistant.ask_many(image_paths, *questions, **options)
    for image_path, replies, error in results:
        if error:
            errors.append(error)
        elif schema is not None and any(reply.is_truncated for reply in replies):
            errors.append(
                f"{image_path}: the JSON is incomplete after {assistant.max_new_tokens} tokens. Raise "
                "--testing.max_new_tokens, or bound the schema with maxLength and maxItems"
            )
        for reply in replies:
            record = {"image": image_path} | {name: getattr(reply, name) for name in COLUMNS[1:]}
            if schema is not None:
                record["data"] = reply.data
            if arguments.together:
                record["images"] = image_paths
            if arguments.json:
                print(json.dumps(record), flush=True)
            if arguments.out:
                table_records.append(record | _format_boxes(reply))
        if not (arguments.json or arguments.out):
            if not (has_one_result or error):
                print(escape_control_characters(f"\n{image_path}"))
            _print_replies(replies)
    if table_records:
        write_answer_table(arguments.out, table_records, list(get_fields(schema or {})))
        logger.info(f"Saved {len(table_records):,} answers in {arguments.out}")
    if errors and arguments.together:
        raise InputError(errors[0])
    if errors:
        raise InputError(f"{len(errors):,} of {len(image_paths):,} images have no answers:{format_list(errors, None)}")


def _format_boxes(reply: "Reply") -> dict[str, Any]:
    """Return the boxes of `reply` as JSON Lines has them."""
    fields: dict[str, Any] = {"objects": reply.objects.as_records(), "texts": reply.texts.as_records()}
    if reply.image_boxes:
        fields["image_boxes"] = [
            {kind: detections.as_records() for kind, detections in boxes.items()} for boxes in reply.image_boxes
        ]
    return fields


def _read_schema(path: Path) -> dict[str, Any]:
    """Return the schema in the file at `path`, after validating it."""
    schema = read_json_object(path)
    from detinfuse.inference.structured.schemas import validate_schema

    try:
        return validate_schema(schema)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _split_paths_and_questions(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the image files that the leading arguments name, and the remaining arguments as questions."""
    paths = list(itertools.takewhile(os.path.lexists, arguments))
    questions = arguments[len(paths) :]
    if not paths:
        raise InputError(f"{arguments[0]}: no such file or directory")
    if not questions:
        raise InputError("There is no question. Pass one in quotes after the image paths")
    misplaced_path = next(filter(os.path.lexists, questions), None)
    if misplaced_path:
        raise InputError(
            f"{questions[0]}: no such file or directory, but {misplaced_path} exists, "
            "and paths must precede the questions"
        )
    mistyped_paths = list(filter(_is_likely_path, questions))
    # A single word between the paths and a question could be either.
    if len(questions) > 1 and len(questions[0].split()) == 1 and not questions[0].endswith(SENTENCE_ENDINGS):
        mistyped_paths.insert(0, questions[0])
    if mistyped_paths:
        raise InputError(
            f"{mistyped_paths[0]}: no such file or directory. If it is a question, quote it and end it with ?"
        )
    return [image_path for path in paths for image_path in list_image_files(path)], questions


def _is_likely_path(argument: str) -> bool:
    """Return whether an argument that names no file is likely to be a mistyped path."""
    if has_image_suffix(argument):
        return True
    if argument.endswith(SENTENCE_ENDINGS):
        return False
    directory = os.path.dirname(argument)  # noqa: PTH120
    if directory and (" " not in argument or os.path.isdir(directory)):  # noqa: PTH112
        return True
    subdirectories = [path.name.casefold() for path in Path().glob("*/")]
    return bool(difflib.get_close_matches(argument.casefold(), subdirectories, cutoff=MIN_NAME_SIMILARITY))


def _print_replies(replies: Sequence["Reply"]) -> None:
    """Print the replies for one image, and the detection text whenever it differs from the one last printed."""
    printed_detections = ""
    for reply in replies:
        if reply.detections and reply.detections != printed_detections:
            printed_detections = reply.detections
            print(escape_control_characters(f"Detections: {reply.detections}"))
        print(escape_control_characters(_format_reply(reply)), flush=True)


def _format_reply(reply: "Reply") -> str:
    """Return the question and the answer, followed by the answer's source, confidence and evidence."""
    notes = []
    if reply.answered_by == BASE_MODEL and not reply.detections:
        notes.append(f"Answered by the {reply.answered_by}, without detections.")
    elif reply.answered_by != MODEL:
        notes.append(f"Answered by the {reply.answered_by}.")
    if reply.is_truncated:
        notes.append("Truncated at the token limit.")
    if reply.confidence is not None:
        notes.append(f"Confidence {reply.confidence:.2f}.")
    if reply.disagreement:
        other_source, _, other_answer = reply.disagreement.partition(": ")
        notes.append(f"The {other_source} said: {other_answer}")
    lines = ["", reply.question, reply.answer]
    if notes:
        lines.append(f"({' '.join(notes)})")
    if reply.evidence:
        lines.append(f"(Evidence: {reply.evidence})")
    return "\n".join(lines)
