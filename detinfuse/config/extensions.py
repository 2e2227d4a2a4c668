"""Extension points: importing, checking and constructing the class that a config names by `class_path`.

In each function, `key` is the dotted key of the section, such as "detection.format", and `origins` has the file and
line of each dotted key. Both are for error messages.
"""

import functools
import importlib
import inspect
import sys
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import GenericAlias
from typing import Any, TypeVar

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from detinfuse.config.components import ClassConfig
from detinfuse.config.sources import convert_validation_error, format_location
from detinfuse.utils import InputError
from detinfuse.utils.cache import compute_fingerprint
from detinfuse.utils.path_hashes import replace_paths_with_hashes

T = TypeVar("T")
Origins = Mapping[str, str] | None

# The source code of these packages is not part of an identity, so that a run resumes after an upgrade.
_LIBRARY_PACKAGES = {"detinfuse", "torch", "transformers", "bitsandbytes", *sys.stdlib_module_names}
_CONVERSION_CONFIG = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)


def allow_imports_from_working_directory() -> None:
    """Append the working directory to `sys.path`, since an installed entry point does not have it there.

    The entry is kept, because the user's module can import its sibling modules later, for example in `Detector.load`.
    """
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def import_class(class_path: str, base_class: Callable[..., T], key: str, origins: Origins = None) -> type[T]:
    """Import `package.module.Class`, whose module can be in the working directory.

    Raises:
        InputError: The import fails, or the class is not a concrete subclass of `base_class`.
    """
    # mypy rejects an abstract class for a parameter of type `type[T]`.
    assert isinstance(base_class, type)
    subject = f"{format_location(f'{key}.class_path', origins)}{key}.class_path {class_path}"
    module_name, _, class_name = class_path.rpartition(".")
    if not module_name:
        raise InputError(f"{subject} cannot be imported (expected the form module.Class)")
    allow_imports_from_working_directory()
    try:
        imported_class = getattr(importlib.import_module(module_name), class_name)
    # The module's own code can raise any exception.
    except Exception as error:
        raise InputError(f"{subject} cannot be imported ({type(error).__name__}: {error})") from error
    if not (isinstance(imported_class, type) and issubclass(imported_class, base_class)):
        raise InputError(f"{subject} is not a subclass of {_get_public_name(base_class)}")
    if missing_methods := sorted(getattr(imported_class, "__abstractmethods__", ())):
        raise InputError(f"{subject} does not implement {', '.join(missing_methods)}")
    return typing.cast(type[T], imported_class)


def _get_public_name(cls: type) -> str:
    """Return the shortest import path of `cls`."""
    names = cls.__module__.split(".")
    module_names = (".".join(names[:length]) for length in range(1, len(names) + 1))
    exporting_modules = (name for name in module_names if getattr(sys.modules.get(name), cls.__name__, None) is cls)
    return f"{next(exporting_modules, cls.__module__)}.{cls.__name__}"


def convert_init_args(cls: type, init_args: Mapping[str, Any], key: str, origins: Origins = None) -> dict[str, Any]:
    """Convert `init_args` to the types of the constructor's parameters. For example, YAML reads 1e-8 as a string.

    A parameter without an annotation is converted only if its default is a float.
    """
    constructor = cls.__init__  # type: ignore[misc]
    parameters = inspect.signature(constructor).parameters
    annotations: dict[str, Any] = {name: float for name, item in parameters.items() if type(item.default) is float}
    # An annotation can name a type that is imported only for type checkers.
    with suppress(NameError):
        annotations |= typing.get_type_hints(constructor, include_extras=True)
    converted_args = dict(init_args)
    for name, value in init_args.items():
        if name not in annotations or name not in parameters or value is parameters[name].default:
            continue
        try:
            # The tuple makes `config` apply to a dataclass too.
            tuple_type: Any = GenericAlias(tuple, annotations[name])
            adapter = TypeAdapter(tuple_type, config=_CONVERSION_CONFIG)
            (converted_args[name],) = adapter.validate_python([value])
        except ValidationError as error:
            argument_key = f"{key}.init_args.{name}"
            message = f"{argument_key}: {error.errors()[0]['msg']}, not {value!r}"
            raise InputError(format_location(argument_key, origins) + message) from None
        except PydanticUserError:
            continue
    return converted_args


def call_constructor(cls: Callable[..., T], init_args: Mapping[str, Any], key: str, origins: Origins = None) -> T:
    """Return `cls(**init_args)`, and raise the constructor's rejection of an argument as `InputError`."""
    try:
        return cls(**init_args)
    except InputError:
        raise
    except ValidationError as error:
        raise convert_validation_error(error, origins, f"{key}.init_args") from None
    except (TypeError, ValueError, OSError) as error:
        raise InputError(f"{format_location(f'{key}.init_args', origins)}{key}.init_args: {error}") from error


def instantiate_class(config: ClassConfig, base_class: Callable[..., T], key: str, origins: Origins = None) -> T:
    """Import the subclass of `base_class` that `config` names, and construct it with its `init_args`.

    Raises:
        InputError: The class cannot be imported, has another interface, or rejects its arguments.
    """
    cls = import_class(config.class_path, base_class, key, origins)
    return call_constructor(cls, convert_init_args(cls, config.init_args, key, origins), key, origins)


def get_class_identity(config: ClassConfig, key: str) -> dict[str, Any]:
    """Return the entry of a class in a run's identity: its path, its arguments and a hash of its code.

    An argument that names a file is replaced by the hash of its content, and so is a directory if the parameter's type
    is `Path`.
    """
    cls: type = import_class(config.class_path, object, key)
    init_args = convert_init_args(cls, config.init_args, key)
    identity = {
        "class_path": config.class_path,
        # A string such as the separator "/" is not meant as a directory.
        "init_args": replace_paths_with_hashes(init_args, with_string_directories=False),
    }
    if code_hash := hash_class_code(cls):
        identity["code"] = code_hash
    return identity


@functools.cache
def hash_class_code(cls: type) -> str | None:
    """Hash the source of the modules that define `cls` and its base classes. Return None if all are libraries.

    The result is cached, because a file that is edited later does not change the imported class.
    """
    sources = []
    for module_name in dict.fromkeys(base_class.__module__ for base_class in cls.__mro__):
        if module_name.partition(".")[0] not in _LIBRARY_PACKAGES:
            # A notebook has no source file.
            with suppress(OSError, TypeError):
                sources.append(Path(inspect.getfile(sys.modules[module_name])).read_bytes().splitlines())
    return compute_fingerprint(sources) if sources else None
