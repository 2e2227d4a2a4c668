"""The classes that a run's object detector is known to detect, stored beside the trained weights."""

from collections.abc import Iterable
from pathlib import Path

from detinfuse.config.schema import Config
from detinfuse.data.examples import Example
from detinfuse.data.tables.json_files import read_json_object
from detinfuse.models.prompts.prompt_builder import DetectionPromptBuilder
from detinfuse.runs.migration import FORMAT_2_KNOWN_CLASSES_FILE
from detinfuse.utils import InputError
from detinfuse.utils.cache import compute_fingerprint
from detinfuse.utils.files import write_json

KNOWN_CLASSES_FILE = "classes.json"
_CANDIDATE_FILES = (KNOWN_CLASSES_FILE, FORMAT_2_KNOWN_CLASSES_FILE)


def _get_detector_key(prompt_builder: DetectionPromptBuilder) -> str:
    """Return a hash of the object detector that does not depend on the paths of its files."""
    detector = prompt_builder.detectors.get("objects")
    if not detector:
        return ""
    return compute_fingerprint([detector.get_portable_cache_key(), detector.class_names, detector.detector.phrases("")])


def collect_known_classes(prompt_builder: DetectionPromptBuilder, examples: Iterable[Example]) -> frozenset[str]:
    """Return the labels that were detected at any score in `examples`, after `prompt_builder.populate_cache`."""
    detector = prompt_builder.detectors.get("objects")
    if not detector:
        return frozenset()
    labels = set[str]()
    for example in {prompt_builder.get_detection_key(example): example for example in examples}.values():
        for image in example.images:
            labels.update(detector.get_unfiltered_detections(image, example.question_text).labels)
    return frozenset(labels)


def save_known_classes(directory: Path, prompt_builder: DetectionPromptBuilder) -> None:
    content = {"classes": sorted(prompt_builder.known_classes), "detector": _get_detector_key(prompt_builder)}
    write_json(directory / KNOWN_CLASSES_FILE, content)


def find_known_classes_file(config: Config) -> Path | None:
    """Return the file in the config's adapter or run, or else in its model's directory, as in a merged export."""
    directory = Path(config.model.adapter or config.model.name).expanduser()
    paths = (parent / name for parent in (directory / "adapter", directory) for name in _CANDIDATE_FILES)
    return next(filter(Path.is_file, paths), None)


def load_known_classes(config: Config, prompt_builder: DetectionPromptBuilder) -> frozenset[str]:
    """Return the stored classes, or none if the detector differs: it might report unknown classes as absent."""
    path = find_known_classes_file(config)
    content = read_json_object(path) if path else {}
    classes = content.get("classes", [])
    if not (isinstance(classes, list) and all(isinstance(name, str) for name in classes)):
        raise InputError(f"{path}: 'classes' must be a list of strings")
    if classes and content.get("detector") == _get_detector_key(prompt_builder):
        return frozenset(classes)
    return frozenset()
