"""Answers that are JSON objects or arrays, which are compared by value and not as words."""

import ast
import json
import re
import unicodedata
from collections.abc import Hashable
from decimal import Decimal
from typing import Any

_CODE_BLOCK = re.compile(r"```(?:json|python)?(.*?)```", re.DOTALL | re.IGNORECASE)
# A structure, after an optional introduction such as "The result is" or "Here it is:".
_STRUCTURE = re.compile(r"(?:[^\[\]{}]*(?::|\bis|\bare))?[\s`]*([\[{].*[\]}])[`.]*", re.DOTALL)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise KeyError("An object repeats a key")
    return dict(pairs)


def _normalize_value(value: Any) -> Hashable:
    """Return a hashable form that keeps each value's type, and ignores key order and the letter case of strings."""
    if isinstance(value, dict):
        return "object", frozenset((str(key), _normalize_value(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return "array", tuple(map(_normalize_value, value))
    if isinstance(value, str):
        return "string", " ".join(unicodedata.normalize("NFC", value).casefold().split())
    if type(value) in (int, float):
        return "number", Decimal(str(value))
    return "constant", repr(value)


def _parse_value(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_build_object, parse_constant=str)
    except json.JSONDecodeError:
        # pandas saves a structure as a Python literal.
        return ast.literal_eval(text)


def parse_structure(text: str, allow_prose: bool = False) -> Hashable | None:
    """Return a comparable form of the one object or array that `text` holds, or None.

    Args:
        allow_prose: Whether an introduction may precede the structure, and text may surround its code block.
    """
    text = text.strip()
    blocks = _CODE_BLOCK.findall(text)
    if len(blocks) == 1 and (allow_prose or _CODE_BLOCK.fullmatch(text)):
        text = blocks[0].strip()
    if allow_prose and (match := _STRUCTURE.fullmatch(text)):
        text = match[1]
    if not text.startswith(("[", "{")):
        return None
    try:
        return _normalize_value(_parse_value(text))
    except (ValueError, SyntaxError, KeyError, TypeError, RecursionError, MemoryError):
        return None
