"""Maps the split names of other tools to `train`, `val` and `test`."""

import re
import unicodedata
from collections.abc import Collection

_SPLITS = dict.fromkeys(("train", "training"), "train")
_SPLITS |= dict.fromkeys(("test", "testing"), "test")
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "minival", "dev", "eval", "evaluation", "holdout"), "val")

# The first match decides, so `train_dev` is held out. `restval` is training data in Karpathy's split of COCO.
_SPLIT_PATTERNS = (
    ("", r"(?:not|non|no)[ _-]?train"),
    ("train", r"train[ _+-]?val|restval"),
    ("test", r"(?:mini)?test"),
    ("val", r"(?:mini)?(?:val|dev|eval|h[oe]ld[ _-]?out)"),
    ("train", r"(?:mini)?train"),
)


def match_split_name(name: str) -> str:
    """Return `train`, `val` or `test` if `name`, a file stem or key, is exactly a split name, and otherwise ""."""
    return _SPLITS.get(name.strip().lower(), "")


def classify_split(name: str) -> str:
    """Return `train`, `val`, `test` or "" for a value that is known to name a split, such as `val2014`."""
    normalized_name = unicodedata.normalize("NFKC", name).lower()
    for split, pattern in _SPLIT_PATTERNS:
        if re.search(rf"(?<![a-z])(?:{pattern})", normalized_name):
            return split
    return ""


def assign_splits(names: Collection[str]) -> dict[str, str]:
    """Map all the split names of one dataset to `train`, `val`, `test` or "".

    Unrecognized names, the empty one included, fill the missing role: they are held out beside a training split, and
    they are training data beside a held-out split. If both roles or neither are filled, they map to "".
    """
    splits = {name: classify_split(name) for name in names}
    has_train = "train" in splits.values()
    has_held_out = "test" in splits.values() or "val" in splits.values()
    if has_train == has_held_out:
        return splits
    missing_role = "val" if has_train else "train"
    return {name: split or missing_role for name, split in splits.items()}
