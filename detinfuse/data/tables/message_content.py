"""Parses the content of one message: a string, a list of text and image parts, or a structured answer."""

import re
from typing import Any

from detinfuse.data.tables.answer_cells import serialize_answer
from detinfuse.data.tables.row import Row

IMAGE_MARKER = "<image>"
_INLINE_IMAGE = re.compile(r"^(?:Picture \d+: ?)?<img>(.*?)</img>", re.MULTILINE)
_TEXT_TYPES = ("text", "input_text", "output_text")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_UNSUPPORTED_TYPE = re.compile("video|audio|file|tool_|function_|thinking|reasoning|refusal")
_TEXT_FIELDS = ("text", "value")
_IMAGE_FIELDS = ("image", "image_url", "url", "path", "value")
# API metadata, and resolution hints, which the model config overrides.
_IGNORED_FIELDS = set(
    "type index annotations logprobs cache_control detail min_pixels max_pixels resized_height resized_width".split()
)


def _get_part_type(part: Row) -> str:
    if part.has_value("type"):
        return part.get_text("type")
    return next(filter(part.has_value, ("text", "image")), "unnamed")


def _is_content_part(item: Any) -> bool:
    """Return whether an item of an answer is a content part. Any other item is data, such as a word with its box."""
    if not isinstance(item, dict):
        return False
    part_type = item.get("type")
    if isinstance(part_type, str) and (part_type in _IMAGE_TYPES or _UNSUPPORTED_TYPE.search(part_type)):
        return True
    fields = {field for field, value in item.items() if value is not None} - _IGNORED_FIELDS
    if part_type is None:
        return fields in ({"text"}, {"image"})
    return part_type in _TEXT_TYPES and len(fields) <= 1 and fields <= set(_TEXT_FIELDS)


def _read_part(part: Row, images: list[Any]) -> str:
    """Return the text of a content part. An image part gives `IMAGE_MARKER`, and its cell is appended to `images`."""
    part_type = _get_part_type(part)
    if part_type not in _TEXT_TYPES + _IMAGE_TYPES:
        raise part.make_error(f"the message has a part of the type {part_type}, but only text and images are supported")
    content_fields = _TEXT_FIELDS if part_type in _TEXT_TYPES else _IMAGE_FIELDS
    field = next(filter(part.has_value, content_fields), None)
    for name in part.cells.keys() - _IGNORED_FIELDS - set(content_fields):
        if part.has_value(name):
            raise part.make_error(f"the {part_type} part has the field '{name}', which detinfuse does not read")
    if part_type in _TEXT_TYPES:
        return part.get_text(field or "text")
    if field:
        images.append(part.cells[field])
    return IMAGE_MARKER


def read_content(message: Row, is_answer: bool) -> tuple[str, list[Any]]:
    """Return the message's text, with `IMAGE_MARKER` for each image, and the image cells inside the message."""
    field = message.find_column("value|content")
    if field is None:
        raise message.make_error("'value' is missing" if "from" in message.cells else "'content' is missing")
    content = message.cells[field]
    images: list[Any] = []
    # Ollama and xtuner attach images to the message.
    for name in filter(message.has_value, ("image", "images")):
        images += message.cells[name] if isinstance(message.cells[name], list) else [message.cells[name]]
    if not isinstance(content, list | dict):
        text = message.get_text(field, "")
        return _INLINE_IMAGE.sub(IMAGE_MARKER, text), images + _INLINE_IMAGE.findall(text)
    items = content if isinstance(content, list) else [content]
    if is_answer and not any(map(_is_content_part, items)):
        return serialize_answer(message, content), images
    texts = [_read_part(Row(message.path, message.position, item), images) for item in items]
    return "\n".join(texts), images
