"""Pydantic options and field types that the config schema and the detectors' arguments share."""

import dataclasses
from typing import Annotated, Any

from pydantic import ConfigDict, Field

# Unknown fields are rejected, so that a misspelled setting cannot silently leave its default in effect.
STRICT = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True)

Proportion = Annotated[float, Field(ge=0, le=1)]

_IS_ADDED = "is_added"


def declare_added_field(default: Any) -> Any:
    """Declare a setting that stored runs may lack. `default` is immutable, and gives those runs' behaviour."""
    return dataclasses.field(default=default, metadata={_IS_ADDED: True})


def to_identity(section: Any) -> dict[str, Any]:
    """Return `dataclasses.asdict(section)` without each added field that has its default, at any depth."""
    identity = dataclasses.asdict(section)
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if field.metadata.get(_IS_ADDED) and value == field.default:
            del identity[field.name]
        elif dataclasses.is_dataclass(value):
            identity[field.name] = to_identity(value)
    return identity
