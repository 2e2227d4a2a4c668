"""Reading and writing descriptor files: YAML that maps each class name to a list of short phrases."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from detinfuse.config.sources import find_config_file, read_yaml
from detinfuse.utils import InputError
from detinfuse.utils.case_folding import get_class_key
from detinfuse.utils.files import write_text

MAX_DESCRIPTORS_PER_CLASS = 100
MAX_DESCRIPTOR_LENGTH = 200


def read_descriptors(file_name: str, classes: Sequence[str]) -> dict[str, list[str]]:
    """Read the descriptors of `classes`. A class that is not in the file gets an empty list.

    Args:
        file_name: A path, or the name of a shipped file such as "descriptors/coco.yaml".
    """
    path = find_config_file(file_name)
    values, origins = read_yaml(path)
    if not values:
        raise InputError(f"{path}: the descriptor file is empty. To disable descriptors, set dvdet.top_n to 0")
    descriptors_by_key: dict[str, list[str]] = {}
    for yaml_key, value in values.items():
        class_name = str(yaml_key)
        location = origins.get(class_name, str(path))
        descriptors = _parse_descriptor_list(value, class_name, location)
        if get_class_key(class_name) in descriptors_by_key:
            raise InputError(f"{location}: the class {class_name} is defined twice (letter case is ignored)")
        descriptors_by_key[get_class_key(class_name)] = descriptors
    return {name: descriptors_by_key.get(get_class_key(name), []) for name in classes}


def _parse_descriptor_list(value: object, class_name: str, location: str) -> list[str]:
    """Validate one class's YAML value, normalize its whitespace, and drop empty and duplicate descriptors."""
    texts = [value] if isinstance(value, str) else value or []
    if not isinstance(texts, list) or not all(isinstance(text, str | None) for text in texts):
        raise InputError(
            f"{location}: {class_name} needs a list of strings. Quote a descriptor that is a number or contains a colon"
        )
    descriptors = list(dict.fromkeys(" ".join(text.split()) for text in texts if text and text.strip()))
    if len(descriptors) > MAX_DESCRIPTORS_PER_CLASS or any(len(text) > MAX_DESCRIPTOR_LENGTH for text in descriptors):
        raise InputError(
            f"{location}: {class_name} exceeds the limit of {MAX_DESCRIPTORS_PER_CLASS} descriptors per class, or "
            f"{MAX_DESCRIPTOR_LENGTH} characters per descriptor"
        )
    return descriptors


def write_descriptors(path: Path, descriptors: Mapping[str, Sequence[str]]) -> None:
    """Write a run's final descriptors in the format of `read_descriptors`."""
    text = yaml.safe_dump(dict(descriptors), sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)
    write_text(
        path, f"# The descriptors at the end of training. Those added during training are model-written.\n{text}"
    )
