"""Access to nested dicts and dataclasses by dotted keys, such as `model.lora.rank`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def flatten_dict(value: Any, prefix: str = "") -> dict[str, Any]:
    """Return the leaves of a nested dict by dotted key. A list is a leaf, and an empty dict has none."""
    if not isinstance(value, dict):
        return {prefix: value}
    leaves = {}
    for name, child in value.items():
        leaves.update(flatten_dict(child, f"{prefix}.{name}".lstrip(".")))
    return leaves


def iter_dotted_keys(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of every node of a nested dict: its inner dicts and its leaves."""
    for name, child in values.items():
        yield f"{prefix}{name}"
        if isinstance(child, dict):
            yield from iter_dotted_keys(child, f"{prefix}{name}.")


def nest_value(dotted_key: str, value: Any) -> dict[str, Any]:
    """Return a nested dict that has only `value`: ("a.b", 1) gives {"a": {"b": 1}}."""
    name, _, child_key = dotted_key.partition(".")
    return {name: nest_value(child_key, value) if child_key else value}


def get_nested_value(values: Any, dotted_key: str) -> Any:
    """Return the value of a nested dict at `dotted_key`, or None if any level is missing or is not a dict."""
    for name in dotted_key.split("."):
        values = values.get(name) if isinstance(values, dict) else None
    return values


def map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    """Return a copy of nested dicts and lists with `transform` applied to each string or path, except the keys."""
    if isinstance(value, dict):
        return {key: map_strings(child, transform) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(child, transform) for child in value]
    if isinstance(value, str | Path):
        return transform(str(value))
    return value


def replace_nested(root: T, changes: Mapping[str, Any]) -> T:
    """Return a copy of `root` with new values at the dotted keys of `changes`. `root` is not modified.

    Args:
        root: Nested dataclasses and dicts, such as a config or one of its sections. Unchanged nodes are shared with
            the copy. A pydantic dataclass validates its new values.
        changes: For example {"model.precision": "fp32", "trainer.max_steps": 10}. A dict gains any missing key.
    """
    for dotted_key, value in changes.items():
        root = _replace_value(root, dotted_key, value)
    return root


def _replace_value(node: Any, dotted_key: str, value: Any) -> Any:
    name, _, child_key = dotted_key.partition(".")
    if child_key:
        child = node.get(name, {}) if isinstance(node, dict) else getattr(node, name)
        value = _replace_value(child, child_key, value)
    if isinstance(node, dict):
        return node | {name: value}
    return dataclasses.replace(node, **{name: value})
