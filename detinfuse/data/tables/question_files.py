"""Locates a file of questions or conversations, and selects the rows of the split that training or testing uses."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from detinfuse.data.tables.conversations import PROMPT_FIELDS, is_conversation
from detinfuse.data.tables.image_cells import IMAGE_COLUMNS
from detinfuse.data.tables.reading import is_table, read_rows
from detinfuse.data.tables.row import Row
from detinfuse.data.tables.splits import assign_splits, classify_split
from detinfuse.utils import InputError

logger = logging.getLogger(__name__)

CAPTION_COLUMNS = "text|caption"
# The columns after `split` have other uses too, so they count only if they name a training split.
SPLIT_COLUMNS = ("split", "data_split", "dataset_split", "subset", "set", "partition", "phase")
_REQUIRED_COLUMNS = (IMAGE_COLUMNS, "|".join(("question", *PROMPT_FIELDS, CAPTION_COLUMNS)))
_FORMAT_HINT = (
    "Expected conversations, or a table with the columns image and question. "
    "`detinfuse prepare --boxes` generates such a table from box labels"
)


def _format_names(names: Collection[str]) -> str:
    return ", ".join(map(repr, sorted(names)[:10]))


def _select_splits(names: Collection[str], training: bool, path: Path) -> set[str]:
    """Return the split names that training or a test uses. The two selections overlap only if there is one name."""
    splits = assign_splits(names)
    if "train" not in splits.values():
        if training and len(names) > 1:
            raise InputError(
                f"{path}: none of the splits {_format_names(names)} is a training split. "
                "Rename the training split to 'train', or remove the split column to train on every row"
            )
        return set(names)
    preferred_roles = ("train",) if training else ("test", "val", "train")
    role = next(role for role in preferred_roles if role in splits.values())
    return {name for name, split in splits.items() if split == role}


def find_question_file(path: Path, training: bool) -> Path:
    """Return `path` if it is a file, and otherwise the `metadata` file of the image directory's selected split."""
    if not path.is_dir():
        if path.is_file() and not is_table(path):
            raise InputError(f"{path}: not a format that detinfuse reads here. {_FORMAT_HINT}")
        return path
    if root_file := next(filter(is_table, sorted(path.glob("metadata.*"))), None):
        return root_file
    files = {file.parent.name: file for file in sorted(path.glob("*/metadata.*")) if is_table(file)}
    if not files:
        raise InputError(
            f"{path}: a directory without a metadata.jsonl is not a format that detinfuse reads. {_FORMAT_HINT}"
        )
    selected = _select_splits(files, training, path)
    if len(selected) > 1:
        raise InputError(f"{path}: the subdirectories {_format_names(selected)} each have a metadata file. Pass one")
    return files[selected.pop()]


def read_first_row(file: Path) -> Row | None:
    """Return the first row of any split, after checking that it is a question, a caption or a conversation."""
    row = next(read_rows(file, _REQUIRED_COLUMNS), None)
    if row is None or is_conversation(row):
        return row
    if not (row.find_column(IMAGE_COLUMNS) and row.find_column(f"question|{CAPTION_COLUMNS}")):
        fields = ", ".join(list(row.cells)[:12])
        raise row.make_error(
            f"records with the fields {fields} are not a format that detinfuse reads here. {_FORMAT_HINT}"
        )
    return row


def _find_split_column(file: Path, first_row: Row) -> tuple[str, Counter[str]] | None:
    """Return the column that names each row's split, and the row count of each name."""
    for column in SPLIT_COLUMNS:
        if column not in first_row.cells:
            continue
        if column != "split" and not isinstance(first_row.cells[column], str):
            continue
        row_counts = Counter(row.get_text(column, "").lower() for row in read_rows(file, _REQUIRED_COLUMNS))
        if column == "split" or "train" in map(classify_split, row_counts):
            return column, row_counts
    return None


def iter_question_rows(file: Path, training: bool) -> Iterator[Row]:
    """Yield the rows of the split that training or a test uses, or every row if the file has no splits."""
    first_row = read_first_row(file)
    if first_row is None:
        return
    rows = read_rows(file, _REQUIRED_COLUMNS)
    if split_column := _find_split_column(file, first_row):
        column, row_counts = split_column
        selected = _select_splits(row_counts, training, file)
        if len(selected) < len(row_counts):
            row_count = sum(row_counts[name] for name in selected)
            logger.info(
                f"{file}: using {row_count:,} of {row_counts.total():,} rows, with {column} {_format_names(selected)}."
            )
        yield from (row for row in rows if row.get_text(column, "").lower() in selected)
        return
    for row in rows:
        if row.has_value("split") and not (training and classify_split(row.get_text("split")) == "train"):
            raise row.make_error(
                f"'split' is {row.get_text('split')!r}, but {first_row.position} has none. Set it in every record"
            )
        yield row


def log_record_changes(file: Path, change_counts: Counter[str]) -> None:
    """Log how many records of `file` got each adjustment that `read_conversation` counted."""
    for description, count in change_counts.items():
        logger.warning(f"{file}: {count:,} records {description}.")
