"""Reads YOLO class lists (`data.yaml`, `classes.txt`, Darknet name files), and selects the one for a label file."""

import re
from collections.abc import Sequence
from fnmatch import fnmatch, translate
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from detinfuse.config.sources import read_yaml
from detinfuse.data.annotations.raw import count_common_parts
from detinfuse.data.tables import Row
from detinfuse.data.tables.json_files import iter_text_lines
from detinfuse.data.tables.splits import match_split_name
from detinfuse.utils import InputError
from detinfuse.utils.case_folding import get_class_key

YAML_SUFFIXES = (".yaml", ".yml")
# In order of precedence within one directory.
FILE_PATTERNS = ("data.y*ml", "*.yaml", "*.yml", "classes.txt", "*.names", "_darknet.labels")
FILE_NAME = re.compile("|".join(map(translate, FILE_PATTERNS)), re.IGNORECASE)
NAMES_KEY = re.compile(rb"""\bnames["']?\s*:""")


class ClassList(NamedTuple):
    """`names` maps class IDs to names. `config` is the content of a YAML file, and empty for a text file."""

    file: Path
    names: dict[str, str]
    config: dict[str, Any]

    @property
    def has_splits(self) -> bool:
        return any(map(match_split_name, self.config))

    def count_keypoint_values(self) -> int:
        """Return the number of keypoint values per label row according to `kpt_shape`, or 0 without that key."""
        if not self.config.get("kpt_shape"):
            return 0
        keypoint_count, dimension_count = Row(self.file, "kpt_shape", self.config).get_numbers("kpt_shape", 2)
        return int(keypoint_count * dimension_count)


def read_class_list(file: Path) -> ClassList:
    """Read a class list. `names` is empty if the file has none."""
    config: dict[str, Any] = {}
    names: Any
    if file.suffix.lower() in YAML_SUFFIXES:
        # Only validates the file, raising `InputError` for a syntax error or an exceeded limit.
        read_yaml(file)
        # BaseLoader keeps scalars as strings. Otherwise the classes `no` and `007` would become False and 7.
        config = yaml.load(file.read_bytes(), yaml.BaseLoader) or {}
        names = config.get("names")
    else:
        names = "\n".join(iter_text_lines(file)).rstrip().splitlines()
    if not isinstance(names, dict):
        names = dict(enumerate(names)) if isinstance(names, list) else {}
    return ClassList(file, {str(class_id): str(name).strip() for class_id, name in names.items()}, config)


def find_class_list(directory: Path) -> ClassList | None:
    """Return the class list directly in `directory`, if there is one."""
    files = sorted(file for file in directory.glob("[!.]*") if FILE_NAME.fullmatch(file.name))
    for pattern in FILE_PATTERNS:
        for file in (file for file in files if fnmatch(file.name.lower(), pattern)):
            # Unrelated YAML files, such as those of training runs, are skipped without being parsed.
            if file.suffix.lower() in YAML_SUFFIXES and not NAMES_KEY.search(file.read_bytes()):
                continue
            if (class_list := read_class_list(file)).names:
                return class_list
    return None


def find_class_lists(root: Path) -> list[ClassList]:
    """Return the class list of each directory under `root` that has one, parents first."""
    directories = [
        path for path in sorted(root.glob("**/")) if not any(part[0] == "." for part in path.relative_to(root).parts)
    ]
    return list(filter(None, map(find_class_list, directories)))


def select_class_list(directory: Path, class_lists: Sequence[ClassList]) -> ClassList:
    """Select the list that is nearest to a `directory` of label files."""

    def rank_list(class_list: ClassList) -> tuple[int, bool]:
        return count_common_parts(class_list.file, directory), directory.is_relative_to(class_list.file.parent)

    best = max(class_lists, key=rank_list)
    for other in class_lists:
        if rank_list(other) == rank_list(best) and other.names != best.names:
            raise InputError(
                f"{directory} has no class list, and {best.file} and {other.file} differ. Copy the correct one into it"
            )
    return best


def check_class_ids(directory: Path, dataset_list: ClassList) -> None:
    """Allow a YAML file to rename the classes of an export below it, but not to give them other IDs.

    Args:
        directory: A directory of label files that `dataset_list` covers.
    """
    dataset_keys = {class_id: get_class_key(name) for class_id, name in dataset_list.names.items()}
    parents = (parent for parent in (directory, *directory.parents) if dataset_list.file.parent in parent.parents)
    for nested_list in filter(None, map(find_class_list, parents)):
        for class_id, name in nested_list.names.items():
            if get_class_key(name) != dataset_keys.get(class_id) and get_class_key(name) in dataset_keys.values():
                raise InputError(
                    f"{nested_list.file} gives the class {name} the ID {class_id}, and {dataset_list.file} gives it "
                    "a different ID. Remove the file that does not match the labels"
                )
