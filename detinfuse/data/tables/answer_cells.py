"""Reads a row's reference answers: one string, several alternatives, or a structure that is serialized as JSON."""

import json
import re
from typing import Any

from detinfuse.data.tables.row import Row

# In order of precedence. Those after `answer` are the names in ms-swift, TRL, OpenAI and public datasets.
ANSWER_FIELDS = (
    "answers",
    "answer",
    "solution",
    "ground_truth",
    "gt_answer",
    "correct_answer",
    "reference_answer",
    "ideal",
    "completion",
    "output",
    "response",
    "target",
    "label",
)
# pandas writes a list as Python does, with single quotes around each item that has no apostrophe.
_PYTHON_LIST = re.compile(r"""\[(?:'.*['"]|".*'|".*", '.*")\]""")


def serialize_answer(row: Row, value: Any) -> str:
    """Return a list or an object as JSON text, with its keys in the file's order."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise row.make_error(f"the answer cannot be serialized as JSON ({error})") from None
    return Row(row.path, row.position, {"answer": text}).get_text("answer")


def find_answer_field(row: Row) -> str | None:
    """Return the field with the row's answer. A `label` that is not text is a class index or a preference."""
    fields = [field for field in ANSWER_FIELDS if field in row.cells]
    if "label" in fields and not isinstance(row.cells["label"], str):
        fields.remove("label")
    # An empty `answer` means that the row has none, whatever its `response` or `label` holds.
    if "answer" in fields:
        fields = fields[: fields.index("answer") + 1]
    return next(filter(row.has_value, fields), None)


def read_references(row: Row) -> list[str]:
    """Return the accepted answers. The list is empty for a row without an answer."""
    field = find_answer_field(row)
    if field is None:
        return []
    cell = row.cells[field]
    if field == "answers":
        return list(filter(None, row.get_text_list(field, "answer")))
    if isinstance(cell, list):
        if any(isinstance(item, list | dict) for item in cell):
            return [serialize_answer(row, cell)]
        if len(cell) > 1 and not any(isinstance(item, str) for item in cell):
            if field != "answer":
                return [serialize_answer(row, cell)]
            raise row.make_error(
                f"'{field}' is {cell!r:.60}, which could be one answer or several alternatives. "
                "Write one answer as a string, or move the alternatives to 'answers'"
            )
    elif isinstance(cell, dict):
        return [serialize_answer(row, cell)]
    elif not _PYTHON_LIST.fullmatch(row.get_text(field)):
        return [row.get_text(field)]
    return list(filter(None, row.get_text_list(field)))
