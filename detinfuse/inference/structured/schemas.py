"""Validating a user's JSON schema, and narrowing it. Any value of a narrowed schema is valid under the original."""

import json
from collections.abc import Iterator
from typing import Any

from detinfuse.models.json_grammar import find_schema_error
from detinfuse.utils import InputError

MAX_SCHEMA_CHARACTERS = 16_000
MAX_SCHEMA_DEPTH = 32
MAX_FIELDS = 100

Schema = dict[str, Any]
# The names that lead from the answer to a field.
FieldPath = tuple[str, ...]

_ANNOTATION_KEYWORDS = frozenset({"title", "description", "default"})
_SUBSCHEMA_MAPPINGS = ("properties", "$defs", "definitions")
_SUBSCHEMA_VALUES = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf")
# With any of these, an object can have fields that its `properties` does not list.
_OPEN_OBJECT_KEYWORDS = frozenset({"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"})


def _check_size(schema: Any) -> None:
    """Check the limits without recursion, so that a deep or circular value is rejected too."""
    values = [schema]
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        containers = [value for value in values if isinstance(value, dict | list | tuple)]
        if not containers:
            return
        if sum(map(len, containers)) > MAX_SCHEMA_CHARACTERS:
            raise InputError(f"The schema is over the limit of {MAX_SCHEMA_CHARACTERS:,} characters")
        values = [item for value in containers for item in (value.values() if isinstance(value, dict) else value)]
    raise InputError(f"The schema is nested deeper than the limit of {MAX_SCHEMA_DEPTH} levels")


def validate_schema(schema: Any) -> Schema:
    """Return a copy of `schema` in which objects have only their listed fields, unless they allow others explicitly.

    Raises:
        InputError: The schema is invalid, is over a limit, or has a keyword that decoding cannot enforce.
    """
    if not isinstance(schema, dict):
        raise InputError(f"The schema must be a JSON object, but it is of type {type(schema).__name__}")
    _check_size(schema)
    try:
        text = json.dumps(schema, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"The schema is not JSON: {error}") from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise InputError(f"The schema is over the limit of {MAX_SCHEMA_CHARACTERS:,} characters")
    if cause := find_schema_error(json.dumps(schema)):
        raise InputError(f"The schema is invalid or not supported: {cause}")
    field_count = len(get_fields(schema))
    if field_count > MAX_FIELDS:
        raise InputError(f"The schema has {field_count} top-level fields, and the limit is {MAX_FIELDS}")

    closed_schema = json.loads(text)
    for subschema in list(iter_subschemas(closed_schema)):
        # A small model would otherwise invent fields until the token limit.
        if get_fields(subschema) and not _OPEN_OBJECT_KEYWORDS & subschema.keys():
            subschema["additionalProperties"] = False
            subschema.setdefault("type", "object")
    return json.loads(text) if find_schema_error(json.dumps(closed_schema)) else closed_schema


def get_fields(schema: Schema) -> dict[str, Any]:
    """Return the schemas of an object's fields, by name."""
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def iter_subschemas(schema: Any) -> Iterator[Schema]:
    """Yield `schema` and the schemas of its fields, items, alternatives and definitions, at any depth."""
    if isinstance(schema, list):
        for item in schema:
            yield from iter_subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _SUBSCHEMA_MAPPINGS and isinstance(value, dict):
                yield from iter_subschemas(list(value.values()))
            elif keyword in _SUBSCHEMA_VALUES:
                yield from iter_subschemas(value)


def _resolve_reference(field: Any, root: Schema) -> Any:
    """Return the definition for a `field` that is only a reference to one of the `$defs` of `root`."""
    if not (isinstance(field, dict) and field.keys() - _ANNOTATION_KEYWORDS == {"$ref"}):
        return field
    return root.get("$defs", {}).get(field["$ref"].removeprefix("#/$defs/"), field)


def list_field_paths(schema: Schema) -> list[tuple[FieldPath, Any]]:
    """Return the path and the schema of each top-level field, and of the first `MAX_FIELDS` in nested objects.

    Array items, alternatives and a definition's references to itself are not entered.
    """
    fields: list[tuple[FieldPath, Any]] = [((name,), field) for name, field in get_fields(schema).items()]
    max_count = len(fields) + MAX_FIELDS
    ancestor_ids: dict[FieldPath, set[int]] = {(): {id(schema)}}
    # The list grows during the loop, which makes this a breadth-first search.
    for path, field in fields:
        definition = _resolve_reference(field, schema)
        if isinstance(definition, dict) and id(definition) not in ancestor_ids[path[:-1]]:
            ancestor_ids[path] = ancestor_ids[path[:-1]] | {id(definition)}
            children = [((*path, name), child) for name, child in get_fields(definition).items()]
            fields += children[: max_count - len(fields)]
    return fields


def add_constant(schema: Schema, path: FieldPath, value: Any) -> Schema | None:
    """Return `schema` with the field at `path` required and equal to `value`, or None if it rejects `value`.

    Args:
        path: From `list_field_paths`. An empty one fixes the entire answer.
    """

    def constrain_field(subschema: Schema, names: FieldPath) -> Schema | None:
        if not names:
            return subschema | {"const": value}
        # A definition is copied, since other fields may share it.
        subschema = _resolve_reference(subschema, schema)
        fields = get_fields(subschema)
        fixed_field = constrain_field(fields[names[0]], names[1:])
        if not fixed_field or "object" not in subschema.get("type", "object"):
            return None
        return subschema | {
            "type": "object",
            "properties": fields | {names[0]: fixed_field},
            "required": list(dict.fromkeys([*subschema.get("required", []), names[0]])),
        }

    fixed_schema = constrain_field(schema, path)
    return None if not fixed_schema or find_schema_error(json.dumps(fixed_schema)) else fixed_schema
