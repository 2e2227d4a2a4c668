"""Matching the different names that annotation files, detectors and questions use for the same class."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping

from detinfuse.data.detections import Detections
from detinfuse.data.inflection import singularize_word, to_readable_name
from detinfuse.utils.case_folding import get_class_key

# Darknet uses Pascal VOC's names for six COCO classes, and the configs of D-FINE and RT-DETR inherit them.
UNSPACED_VOC_NAMES = {"diningtable": "dining table", "pottedplant": "potted plant", "tvmonitor": "tv"}
VOC_TO_COCO_NAMES = UNSPACED_VOC_NAMES | {"sofa": "couch", "motorbike": "motorcycle", "aeroplane": "airplane"}


def map_voc_to_coco_names(classes: Collection[str]) -> dict[str, str]:
    """Map the Pascal VOC names in `classes` to COCO's names.

    The result is empty unless `classes` contains one of `UNSPACED_VOC_NAMES`, so a custom "sofa" class keeps its name.
    """
    if UNSPACED_VOC_NAMES.keys().isdisjoint(classes):
        return {}
    return {name: VOC_TO_COCO_NAMES[name] for name in classes if name in VOC_TO_COCO_NAMES}


@functools.lru_cache(maxsize=10_000)
def _get_fuzzy_key(name: str) -> str:
    """Return a key that ignores letter case, word separators, plurals, a "pair of" prefix and VOC synonyms."""
    spaced_name = get_class_key(to_readable_name(name)).replace("-", " ")
    singular_name = singularize_word(re.sub(r"^pairs? of ", "", spaced_name))
    return VOC_TO_COCO_NAMES.get(singular_name, singular_name)


def build_rename_map(labels: Iterable[str], class_names: Mapping[str, str]) -> dict[str, str]:
    """Return the new name of each label that is a key of `class_names`, ignoring letter case."""
    new_name_by_key = {get_class_key(old_name): new_name for old_name, new_name in class_names.items()}
    rename_map = {}
    for label in labels:
        new_name = class_names.get(label) or new_name_by_key.get(get_class_key(label))
        if new_name:
            rename_map[label] = new_name
    return rename_map


def build_class_matcher(classes: Iterable[str]) -> Callable[[str], str | None]:
    """Return a function that maps a name to its match in `classes`, or to None.

    A case-insensitive exact match takes precedence over a plural, a synonym or a snake_case form.
    """
    class_by_exact_key = {get_class_key(name): name for name in classes}
    class_by_fuzzy_key = {_get_fuzzy_key(name): name for name in class_by_exact_key.values()}
    return lambda name: class_by_exact_key.get(get_class_key(name)) or class_by_fuzzy_key.get(_get_fuzzy_key(name))


def filter_by_classes(detections: Detections, classes: Iterable[str]) -> Detections:
    """Return the boxes whose label matches one of `classes`, relabeled with that class's name."""
    match_class = build_class_matcher(classes)
    class_by_label = {label: name for label in set(detections.labels) if (name := match_class(label))}
    rows = [row for row, label in enumerate(detections.labels) if label in class_by_label]
    return detections.select_rows(rows).rename_labels(class_by_label)
