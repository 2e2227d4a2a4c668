"""Comparison of identities. An identity is a nested dict of every input that determines a stored result."""

import json
from collections.abc import Mapping
from typing import Any

from detinfuse.utils.nested import flatten_dict

# A wildcard in a stored identity: the result is valid, or may be resumed, with any value of this key.
ANY_VALUE = "(any)"


def normalize_identity(identity: dict[str, Any]) -> dict[str, Any]:
    """Return `identity` as it reads back from JSON: tuples become lists, and other objects become strings."""
    return json.loads(json.dumps(identity, default=str))


def find_differences(stored: dict[str, Any], current: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the stored and the current value of each dotted key in which two identities differ."""
    stored_values = flatten_dict(normalize_identity(stored))
    current_values = flatten_dict(normalize_identity(current))
    return {
        key: (stored_values.get(key), current_values.get(key))
        for key in stored_values | current_values
        if stored_values.get(key) not in (current_values.get(key), ANY_VALUE)
    }


def describe_differences(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Return one line of text for each dotted key in which two identities differ."""
    return [
        f"{key}: was {stored_value!s:.80}, is now {current_value!s:.80}"
        for key, (stored_value, current_value) in find_differences(stored, current).items()
    ]


def matches_stored_fields(stored: Mapping[str, Any], fields: dict[str, Any]) -> bool:
    """Return whether the identity `stored` agrees with `fields`. A field that `stored` lacks matches any value."""
    return all(stored.get(name, ANY_VALUE) in (value, ANY_VALUE) for name, value in fields.items())
