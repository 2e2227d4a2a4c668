"""Config sources: YAML files with their `base` files, and overrides from the command line. Later sources win."""

import dataclasses
import difflib
import filecmp
import re
import typing
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError

from detinfuse.config.recipes import RECIPE_DIRECTORY
from detinfuse.config.schema import Config
from detinfuse.utils import InputError
from detinfuse.utils.nested import get_nested_value, map_strings, nest_value

DEFAULT_RECIPE = "smolvlm_tfi.yaml"
MAX_BYTES = 1 << 20
MAX_SETTINGS = 20_000
MAX_DEPTH = 20

# A setting on the left is valid only for the current values of its siblings on the right. `merge_values` resets it if a
# later source changes one of them.
DEPENDS_ON = {
    "revision": ("name", "model"),
    "billions": ("name",),
    "precision": ("model",),
    "vision_revision": ("vision_tower",),
    "detection_revision": ("detection_model",),
    "recognition_revision": ("recognition_model",),
    "init_args": ("class_path",),
    "warmup": ("lr_scheduler.class_path",),
    "weight_decay": ("optimizer.init_args.weight_decay",),
    "threshold": ("class_path", "init_args.model", "init_args.weights", "init_args.results", "init_args.run"),
}


class ConfigSource(NamedTuple):
    """The unvalidated settings from one file, or from the command line.

    Args:
        values: The settings, as a nested dict.
        origins: By dotted key, its location for error messages, such as "mine.yaml, line 3".
    """

    values: dict[str, Any]
    origins: dict[str, str]


def find_config_file(name: str | Path, directory: Path | None = None) -> Path:
    """Return the file `name` in `directory`, or else the shipped recipe, study or detector config of that name.

    The suffix `.yaml` is optional. `directory` defaults to the working directory.
    """
    shipped_directories = (RECIPE_DIRECTORY, RECIPE_DIRECTORY / "studies", RECIPE_DIRECTORY / "detectors")
    for parent in (directory or Path(), *shipped_directories):
        for path in (parent / name, parent / f"{name}.yaml"):
            if path.is_file():
                return path
    recipe_names = ", ".join(sorted(path.name for path in RECIPE_DIRECTORY.glob("*.yaml")))
    raise InputError(f"{name}: no such file, and no shipped recipe of that name. The recipes are: {recipe_names}")


def read_yaml(path: Path) -> ConfigSource:
    """Read a YAML mapping and the line of each of its keys. Its `base` and its dotted keys are not expanded.

    Raises:
        InputError: The file is not a valid YAML mapping, has a duplicate key, or exceeds a size limit.
    """
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_BYTES >> 20} MB for a config")
    origins: dict[str, str] = {}

    def record_origins(node: yaml.Node | None, prefix: str, depth: int) -> None:
        # YAML aliases can expand a small file to a huge or infinite tree.
        if depth > MAX_DEPTH or len(origins) > MAX_SETTINGS:
            raise InputError(f"{path}: over the limit of {MAX_DEPTH} levels or {MAX_SETTINGS:,} settings")
        for name, line_number, child in _iter_child_nodes(node):
            key = f"{prefix}{name}"
            location = f"{path}, line {line_number}"
            if key in origins:
                raise InputError(f"{location}: {key} is set twice")
            origins[key] = location
            record_origins(child, f"{key}.", depth + 1)

    try:
        content = path.read_bytes()
        record_origins(yaml.compose(content, yaml.SafeLoader), "", 0)
        values = yaml.safe_load(content) or {}
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{path}, line {mark.line + 1}" if mark else path
        raise InputError(f"{location}: not valid YAML ({getattr(error, 'problem', None) or error})") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: a config is a mapping of settings, not a {type(values).__name__}")
    return ConfigSource(values, origins)


def _iter_child_nodes(node: yaml.Node | None) -> Iterator[tuple[object, int, yaml.Node]]:
    """Yield the key or list index, the line number, and the node of each child."""
    if isinstance(node, yaml.MappingNode):
        for key_node, value_node in node.value:
            yield key_node.value, key_node.start_mark.line + 1, value_node
    elif isinstance(node, yaml.SequenceNode):
        for index, item_node in enumerate(node.value):
            yield index, item_node.start_mark.line + 1, item_node


def read_config_sources(name: str | Path, directory: Path | None = None, depth: int = 0) -> list[ConfigSource]:
    """Return the sources of the config file `name`: its `base` files, recursively, and then the file itself."""
    path = find_config_file(name, directory)
    if depth > MAX_DEPTH:
        raise InputError(f"{path}: the chain of `base` files has a cycle, or is longer than {MAX_DEPTH} files")
    return expand_bases(read_yaml(path), path, depth)


def expand_bases(source: ConfigSource, path: Path, depth: int = 0) -> list[ConfigSource]:
    """Return the sources that `source` names as its `base`, and then `source` with its dotted keys nested.

    Args:
        path: The file that `source` was read from. Its `base` files are relative to that file's directory.
        depth: The number of `base` references that led to this file.
    """
    base_names = source.values.get("base") or []
    if not isinstance(base_names, list):
        base_names = [base_names]
    sources = []
    for base_name in map(str, base_names):
        # A user's file may have the same name as the shipped recipe that it extends.
        shadows_recipe = Path(base_name).stem == path.stem and len(Path(base_name).parts) == 1
        sources += read_config_sources(base_name, RECIPE_DIRECTORY if shadows_recipe else path.parent, depth + 1)
    values: dict[str, Any] = {}
    for key, value in source.values.items():
        if key != "base":
            values = merge_values(values, nest_value(str(key), value), reset_dependents=False)
    return [*sources, ConfigSource(values, source.origins)]


def escape_interpolation(value: Any) -> Any:
    """Return `value` with each `${` in its strings escaped, so that OmegaConf does not interpolate them."""
    return map_strings(value, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def make_override(key: str, value: Any, origin: str = "the command line") -> ConfigSource:
    """Return a source that sets the dotted `key` to `value`, which is never interpolated."""
    names = key.split(".")
    origins = {".".join(names[:length]): origin for length in range(1, len(names) + 1)}
    return ConfigSource(nest_value(key, escape_interpolation(value)), origins)


def make_overrides(settings: Mapping[str, Any]) -> ConfigSource:
    """Return one source for `settings`, which maps dotted keys to values. None of them resets another."""
    return combine_sources(make_override(key, value) for key, value in settings.items())


def combine_sources(sources: Iterable[ConfigSource]) -> ConfigSource:
    """Merge `sources` as if they were one file, so that no setting is reset through `DEPENDS_ON`."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for source in sources:
        values = merge_values(values, source.values, reset_dependents=False)
        origins.update(source.origins)
    return ConfigSource(values, origins)


def merge_origins(sources: Iterable[ConfigSource]) -> dict[str, str]:
    """Return, by dotted key, the location in the last source that sets it."""
    return {key: location for source in sources for key, location in source.origins.items()}


def merge_values(base: dict[str, Any], update: dict[str, Any], reset_dependents: bool = True) -> dict[str, Any]:
    """Return the recursive merge of two nested dicts. Where both have a value, that of `update` wins.

    Args:
        reset_dependents: Drop each setting of `base` that `DEPENDS_ON` one that `update` changes. For example, a new
            `model.name` drops the old `model.revision`.
    """

    def is_changed(key: str) -> bool:
        new_value = get_nested_value(update, key)
        return new_value is not None and not _is_same_value(get_nested_value(base, key), new_value)

    merged = dict(base)
    if reset_dependents:
        for key in base:
            if any(map(is_changed, DEPENDS_ON.get(key, ()))):
                del merged[key]
    for key, value in update.items():
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = merge_values(merged[key], value, reset_dependents)
        else:
            merged[key] = value
    return merged


def _is_same_value(first: Any, second: Any) -> bool:
    """Return whether two values are equal, or are paths of the same directory or of files with equal content."""
    if first == second:
        return True
    try:
        first_path = Path(first).expanduser()
        second_path = Path(second).expanduser()
        return first_path.samefile(second_path) or filecmp.cmp(first_path, second_path, shallow=False)
    except (TypeError, OSError, ValueError, RuntimeError):
        return False


def iter_detector_sections(values: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the dotted key and the section of each detector in a config's `values`, including nested ones."""
    pending_keys = ["detection.objects", "detection.texts", "dvdet.host.proposals"]
    while pending_keys:
        key = pending_keys.pop(0)
        section = get_nested_value(values, key)
        if isinstance(section, dict):
            yield key, section
            # A two-stage DVDet has a proposal detector among its arguments.
            pending_keys.append(f"{key}.init_args.settings.host.proposals")


def iter_class_sections(values: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the dotted key and the section of everything with a `class_path` in a config's `values`, except `trainer`.

    A `class_path` among another class's `init_args` is only an argument, unless it is that of a proposal detector.
    """
    detector_sections = dict(iter_detector_sections(values))
    yield from detector_sections.items()
    pending_nodes = [(key, node) for key, node in values.items() if key != "trainer"]
    while pending_nodes:
        key, node = pending_nodes.pop(0)
        if isinstance(node, dict) and "class_path" in node:
            if key not in detector_sections:
                yield key, node
        elif isinstance(node, dict | list | tuple):
            children = node.items() if isinstance(node, dict) else enumerate(node)
            pending_nodes += [(f"{key}.{name}", child) for name, child in children]


def format_location(key: str, origins: Mapping[str, str] | None) -> str:
    """Return the error message prefix for the dotted `key`, such as "mine.yaml, line 3: ", or "" without an origin."""
    # A missing setting has no origin, so the nearest enclosing section is reported.
    while origins and key:
        if key in origins:
            return f"{origins[key]}: "
        key = key.rpartition(".")[0]
    return ""


def convert_validation_error(error: ValidationError, origins: Mapping[str, str] | None, prefix: str = "") -> InputError:
    """Return an `InputError` for the first of pydantic's errors, with the file and line of its setting.

    Args:
        prefix: The dotted key of the section that pydantic validated.
    """
    details = error.errors()[0]
    names = [*filter(None, prefix.split(".")), *map(str, details["loc"])]
    key = ".".join(names)
    location = format_location(key, origins)
    if details["type"] == "unexpected_keyword_argument":
        suggestions = difflib.get_close_matches(names[-1], set(_iter_setting_names(Config)) - {names[-1]}, n=1)
        hint = f". Did you mean {suggestions[0]}?" if suggestions else ""
        return InputError(f"{location}unknown setting {key}{hint}")
    if details["type"] == "missing":
        return InputError(f"{location}{key}: {details['msg']}")
    return InputError(f"{location}{key}: {details['msg']}, not {details['input']!r}")


def _iter_setting_names(section_type: Any) -> Iterator[str]:
    """Yield the field names of a config dataclass and of its nested sections."""
    for field in dataclasses.fields(section_type):
        yield field.name
        for field_type in (field.type, *typing.get_args(field.type)):
            if dataclasses.is_dataclass(field_type):
                yield from _iter_setting_names(field_type)


def to_yaml(config: Config) -> str:
    """Return every setting of `config` as YAML that loads as an equal config."""
    return yaml.safe_dump(escape_interpolation(dataclasses.asdict(config)), sort_keys=False, allow_unicode=True)
