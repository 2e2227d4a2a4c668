"""Parses conversation records in the formats of LLaVA, LLaMA-Factory, ms-swift, TRL and OpenAI."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from detinfuse.data.examples import format_image_label, remove_redundant_labels
from detinfuse.data.tables.answer_cells import ANSWER_FIELDS, find_answer_field, read_references
from detinfuse.data.tables.image_cells import read_images
from detinfuse.data.tables.message_content import IMAGE_MARKER, read_content
from detinfuse.data.tables.row import Row

ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
MESSAGE_FIELDS = "conversations|messages"
SYSTEM_FIELDS = "system|system_prompt"
# In a record without `MESSAGE_FIELDS`, these hold the question or the messages before the answer.
PROMPT_FIELDS = ("prompt", "instruction", "query", "problem")
# Maps each tool's prompt field to its reply field.
REPLY_FIELDS = {"prompt": "completion", "instruction": "output", "query": "response"}
OPTION_FIELDS = ("choices", "options", "a", "b", "option_a", "option_b")
# Other tools change a record's prompt or loss for these fields, so ignoring them would train on different data.
UNSUPPORTED_FIELDS = ("tools", "functions", "objects", "chosen", "rejected", "rejected_response", "rejected_messages")
UNSUPPORTED_MESSAGE_FIELDS = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking", "refusal")
# Per-answer loss weights. Only the default, 1 or true, is supported.
LOSS_WEIGHT_FIELDS = ("weight", "loss", "loss_weight", "loss_scale", "train", "training")
# KTO marks an undesirable answer with false.
PREFERENCE_FIELDS = ("label", "kto_tag")


class Conversation(NamedTuple):
    """A parsed record.

    Attributes:
        images: The distinct images, each a path as the record gives it or the bytes of an embedded image.
        turns: Questions and answers in alternation, without the system text and image markers.
        references: The accepted answers to the last question, from a field such as `answer`.
    """

    images: list[str | bytes]
    system: str
    turns: list[str]
    references: list[str]

    def prepend_system(self, question: str) -> str:
        return f"{self.system}\n{question}".strip()


def is_conversation(row: Row) -> bool:
    """Return whether `row` has messages or a prompt field, rather than being a row of a question table."""
    if row.find_column(MESSAGE_FIELDS):
        return True
    if "question" in row.cells or row.cells.keys().isdisjoint(PROMPT_FIELDS):
        return False
    return isinstance(row.cells.get("prompt"), list) or not row.cells.keys().isdisjoint(ANSWER_FIELDS)


def _read_list(row: Row, field: str) -> list[Any]:
    """Return a list field. Tables store it as JSON text."""
    cell = row.cells[field]
    if isinstance(cell, str):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            raise row.make_error(f"'{field}' must be a list of turns, but is a string that is not valid JSON") from None
    if not isinstance(cell, list):
        raise row.make_error(f"'{field}' must be a list of turns")
    return cell


def _iter_history(row: Row) -> Iterator[Any]:
    for item in _read_list(row, "history"):
        if isinstance(item, dict):
            yield item
        elif isinstance(item, list) and len(item) == 2:
            yield {"role": "user", "content": item[0]}
            yield {"role": "assistant", "content": item[1]}
        else:
            raise row.make_error(f"each item of 'history' must be a [question, answer] pair, not {item!r:.60}")


def _is_message_list(cell: Any) -> bool:
    return isinstance(cell, list) and any(isinstance(item, dict) and {"role", "from"} & item.keys() for item in cell)


def _iter_messages(row: Row) -> Iterator[Any]:
    if field := row.find_column(SYSTEM_FIELDS):
        yield {"role": "system", "content": row.cells[field] if row.has_value(field) else ""}
    if row.has_value("history"):
        yield from _iter_history(row)
    if field := row.find_column(MESSAGE_FIELDS):
        yield from _read_list(row, field)
    else:
        yield from _iter_exchange(row)


def _iter_exchange(row: Row) -> Iterator[Any]:
    """Yield the messages of a record that has a prompt field and an optional reply field."""
    paired_fields = (field for field, reply_field in REPLY_FIELDS.items() if {field, reply_field} <= row.cells.keys())
    field = next(paired_fields, None) or row.find_column("|".join(PROMPT_FIELDS))
    if field is None:
        raise row.make_error("the record has no 'messages' or 'conversations' field, unlike the file's first record")
    if _is_message_list(row.cells[field]):
        yield from row.cells[field]
    elif isinstance(row.cells[field], list):
        yield {"role": "user", "content": row.cells[field]}
    elif field == "instruction":
        yield {"role": "user", "content": f"{row.get_text(field, '')}\n{row.get_text('input', '')}"}
    else:
        yield {"role": "user", "content": row.get_text(field, "")}
    field = row.find_column("|".join([REPLY_FIELDS.get(field, "response"), *REPLY_FIELDS.values()]))
    if field and row.has_value(field):
        if _is_message_list(row.cells[field]):
            yield from row.cells[field]
        elif field == "response" and isinstance(row.cells[field], list):
            raise row.make_error("'response' is a list, from which ms-swift samples one answer. Give one answer")
        else:
            yield {"role": "assistant", "content": row.cells[field]}


def _check_supported(row: Row, fields: tuple[str, ...]) -> None:
    for field in fields:
        # LLaMA-Factory writes the absence of tools as "[]".
        if field in row.cells and row.has_value(field) and row.cells[field] != "[]":
            raise row.make_error(f"the record has the field '{field}', which detinfuse does not read")


def _check_answer(message: Row, has_image: bool) -> None:
    for field in filter(message.has_value, LOSS_WEIGHT_FIELDS):
        if message.cells[field] != 1:
            raise message.make_error(f"'{field}' is {message.cells[field]!r}, but only the loss weight 1 is supported")
    if has_image:
        raise message.make_error("an answer has an image, and only text answers are supported")


def _read_messages(row: Row, change_counts: Counter[str]) -> tuple[list[str], list[str], list[Any]]:
    """Return the system texts, the alternating turns, and the image cells inside the messages."""
    system_texts: list[str] = []
    turns: list[str] = []
    images: list[Any] = []
    for turn_number, entry in enumerate(_iter_messages(row), 1):
        # Fast path for plain LLaVA turns, which dominate large files. The checks below would triple the time.
        if type(entry) is dict and len(entry) == 2 and entry.get("from") == ("human", "gpt")[len(turns) % 2]:
            text = entry.get("value")
            if type(text) is str and text.isascii() and "\r" not in text and "<img>" not in text:
                turns.append(text.strip())
                continue
        message = Row(row.path, f"{row.position}, turn {turn_number}", entry)
        _check_supported(message, UNSUPPORTED_MESSAGE_FIELDS)
        raw_role = message.get_text(message.find_column("from|role") or "role")
        role = ROLE_ALIASES.get(raw_role.lower(), raw_role.lower())
        text, message_images = read_content(message, is_answer=role == "assistant")
        if role == "assistant":
            _check_answer(message, has_image=bool(message_images))
        images += message_images
        expected_role = ("user", "assistant")[len(turns) % 2]
        if role == "system" and not turns:
            system_texts.append(text)
        elif role == "assistant" and not turns:
            change_counts["start with an answer, which is dropped as in LLaVA"] += 1
        elif role == "user" and len(turns) % 2 and IMAGE_MARKER in (turns[-1], text):
            turns[-1] += f"\n{text}"
        elif role != expected_role:
            if "from" in message.cells:
                expected_role = {"user": "human", "assistant": "gpt"}[expected_role]
            raise message.make_error(f"expected a turn from {expected_role}, not {raw_role}")
        else:
            turns.append(text)
    return system_texts, turns, images


def replace_markers(row: Row, turns: list[str], images: list[str | bytes], change_counts: Counter[str]) -> None:
    """Remove `IMAGE_MARKER` from the questions in `turns`, or with several images replace it with the image's label.

    Args:
        images: The result of `read_images`. The markers stand for its items, in order.
    """
    image_count = len(images)
    marked_indices = [index for index in range(0, len(turns), 2) if IMAGE_MARKER in turns[index]]
    if not image_count:
        # In the middle of a sentence, the marker may be ordinary text about HTML.
        if any(
            turns[index].startswith(IMAGE_MARKER) or turns[index].endswith(IMAGE_MARKER) for index in marked_indices
        ):
            raise row.make_error(f"a turn has {IMAGE_MARKER}, and the record names no image")
        return
    marker_count = sum(turns[index].count(IMAGE_MARKER) for index in marked_indices)
    if marker_count > image_count:
        raise row.make_error(
            f"the record has {IMAGE_MARKER} {marker_count} times, but its image list has length {image_count}"
        )
    distinct_images = list(dict.fromkeys(images))
    if len(distinct_images) > 1:
        labels = (format_image_label(distinct_images.index(image)) for image in images)
        for index in marked_indices:
            turns[index] = re.sub(IMAGE_MARKER, lambda _: next(labels), turns[index])
        turns[0] = remove_redundant_labels(turns[0], len(distinct_images))
    else:
        for index in marked_indices:
            turns[index] = turns[index].replace(IMAGE_MARKER, "").strip()
    if marked_indices and marked_indices[0] > 0:
        change_counts["have their image in a later turn, and it is moved before the first turn"] += 1


def _read_record_references(row: Row, turns: list[str]) -> list[str]:
    """Return the references in fields outside the messages. After an assistant turn, reply fields are ignored."""
    if len(turns) % 2 == 0 and find_answer_field(row) in (*REPLY_FIELDS.values(), "target", "label"):
        return []
    return read_references(row)


def read_conversation(row: Row, change_counts: Counter[str]) -> Conversation:
    """Parse a record, or raise `InputError` if it has content that detinfuse does not support.

    Args:
        change_counts: Incremented for each adjustment to the record, keyed by its description for `log_record_changes`.
    """
    _check_supported(row, UNSUPPORTED_FIELDS)
    for field in PREFERENCE_FIELDS:
        if row.cells.get(field) is False:
            raise row.make_error(
                f"'{field}' is false, which marks an undesirable answer, but preference data is not supported"
            )
    system_texts, turns, message_images = _read_messages(row, change_counts)
    if not turns:
        turns = [""]
    images = read_images(row, message_images)
    replace_markers(row, turns, images, change_counts)
    system = "\n".join(system_texts)
    if images:
        system = system.replace(IMAGE_MARKER, "")
    if system.strip():
        change_counts["have a system text, which is prepended to their first question"] += 1
    references = [] if row.cells.keys().isdisjoint(ANSWER_FIELDS) else _read_record_references(row, turns)
    # Generation templates end on an empty assistant turn.
    if references and len(turns) % 2 == 0 and not turns[-1]:
        turns.pop()
    if len(turns) % 2 and references:
        turns.append(Counter(references).most_common(1)[0][0])
    elif len(turns) % 2 and len(turns) > 1:
        change_counts["end on a question without an answer, which is dropped"] += 1
        turns.pop()
    _check_options_in_questions(row, turns)
    return Conversation(list(dict.fromkeys(images)), system.strip(), turns, references)


def _check_options_in_questions(row: Row, turns: list[str]) -> None:
    for field in filter(row.cells.get, OPTION_FIELDS):
        cell = row.cells[field]
        if isinstance(cell, dict):
            options = list(map(str, cell.values()))
        elif field in ("choices", "options"):
            options = row.get_text_list(field)
        else:
            options = [row.get_text(field, "")]
        if not all(any(option in question for question in turns[::2]) for option in options):
            raise row.make_error(
                f"the question does not list the options in '{field}'. "
                "Add them to the question, or use a table with the column 'question'"
            )
