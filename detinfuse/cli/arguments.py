"""The argument parser of all commands, which also accepts config overrides such as `--training.epochs 3`."""

import argparse
import dataclasses
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml

from detinfuse.utils import InputError

# The fields of `Config`. They are repeated here so that parsing does not import pydantic.
TOP_LEVEL_SETTINGS = """
    seed data_root workers feature_store_gb model detection pretraining training testing arbiter dvdet ov_coco trainer
    ckpt_path
""".split()


def _parse_override_value(key: str, text: str) -> Any:
    """Parse `text` as YAML if it is null, a boolean, a list or a mapping, or if the schema has no type for `key`.

    Any other value stays a string, which config validation converts to the field's type.
    """
    if text.lower() == "none":
        return None
    is_untyped = key.startswith("trainer.") or ".init_args." in key or ".parameters." in key
    is_yaml_literal = text.lower() in ("null", "true", "false") or text.startswith(("[", "{"))
    if not (is_untyped or is_yaml_literal):
        return text
    try:
        value = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"--{key}: {text!r} is not a valid YAML value") from None
    # YAML reads a string such as "note: text" as a mapping.
    if isinstance(value, dict) and not text.startswith("{"):
        return text
    return value


class CommandParser(argparse.ArgumentParser):
    """Parses a command's flags, and collects config overrides by dotted key in the namespace's `overrides`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)
        # None if the command accepts no overrides.
        self._help_prefixes: Sequence[str] | None = None

    def allow_overrides(self, *help_prefixes: str) -> None:
        """Accept overrides of any setting. `--help` lists those that start with one of `help_prefixes`, or all."""
        self._help_prefixes = help_prefixes

    def add_config_arguments(self, *help_prefixes: str, with_run: bool = False) -> None:
        """Accept overrides as `allow_overrides` does, and add `--config`, and `--run` if `with_run` is set."""
        self.allow_overrides(*help_prefixes)
        self.add_argument(
            "--config",
            action="append",
            default=[],
            metavar="RECIPE",
            help="a YAML file or the name of a shipped recipe; later ones override earlier ones",
        )
        if with_run:
            self.add_argument("--run", type=Path, metavar="DIR", help="the directory of a trained run or an export")

    def parse_command_line(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Separate the config overrides from `arguments`, and parse the others with argparse."""
        command_arguments = []
        overrides = {}
        remaining_arguments = iter(arguments)
        for argument in remaining_arguments:
            key, equals_sign, text = argument.removeprefix("--").partition("=")
            is_override = argument.startswith("--") and ("." in key or key in TOP_LEVEL_SETTINGS)
            if argument == "--":
                command_arguments += [argument, *remaining_arguments]
            elif is_override and self._help_prefixes is not None:
                value_text = text if equals_sign else next(remaining_arguments, None)
                if value_text is None or value_text.startswith("--"):
                    self.error(f"--{key} needs a value")
                overrides[key] = _parse_override_value(key, value_text)
            else:
                command_arguments.append(argument)
        return self.parse_intermixed_args(command_arguments, argparse.Namespace(overrides=overrides))

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`")

    def format_help(self) -> str:
        if self._help_prefixes is None:
            return super().format_help()
        from detinfuse.config.schema import Config

        prefixes = tuple(self._help_prefixes) or ("",)
        entries = "".join(entry for key, entry in _iter_help_entries(Config) if key.startswith(prefixes))
        return f"{super().format_help()}\nsettings (a recipe may override these defaults):\n{entries}"


def _iter_help_entries(config_class: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted key and help text of each field that the `Args` of a config dataclass describe, recursively."""
    import docstring_parser

    descriptions = {}
    for base_class in reversed(config_class.__mro__):
        for parameter in docstring_parser.parse(base_class.__doc__ or "").params:
            descriptions[parameter.arg_name] = " ".join((parameter.description or "").split())
    for field in dataclasses.fields(config_class):
        key = f"{prefix}{field.name}"
        type_arguments = typing.get_args(field.type)
        if field.name in descriptions:
            # A setting with named values can also take a class, which is a section with its own entries.
            literal_type = type_arguments[0] if type_arguments and typing.get_args(type_arguments[0]) else field.type
            choices = "|".join(argument for argument in typing.get_args(literal_type) if isinstance(argument, str))
            heading = f"  --{key} {choices}".rstrip()
            if field.default not in (dataclasses.MISSING, None):
                heading += f" (default: {field.default})"
            yield key, f"{heading}\n        {descriptions[field.name]}\n"
        # `pretraining` has the same fields as `training`, so they are listed once.
        if field.name == "pretraining":
            continue
        for field_type in (field.type, *type_arguments):
            if isinstance(field_type, type) and dataclasses.is_dataclass(field_type):
                yield from _iter_help_entries(field_type, f"{key}.")
                break
