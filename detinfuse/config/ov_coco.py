"""The split into base classes, which training may use, and novel classes, which only tests use."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic.dataclasses import dataclass

from detinfuse.config.fields import STRICT
from detinfuse.utils import InputError
from detinfuse.utils.case_folding import get_class_key

NOVEL_CLASSES = (
    "airplane bus cat dog cow elephant umbrella tie snowboard skateboard cup knife cake couch keyboard sink scissors"
).split()
BASE_CLASSES = (
    "person bicycle car motorcycle train truck boat bench bird horse sheep bear zebra giraffe backpack handbag "
    "suitcase frisbee skis kite surfboard bottle fork spoon bowl banana apple sandwich orange broccoli carrot pizza "
    "donut chair bed toilet tv laptop mouse remote microwave oven toaster refrigerator book clock vase toothbrush"
).split()


class ClassSplit(NamedTuple):
    base: list[str]
    novel: list[str]

    @property
    def classes(self) -> list[str]:
        return self.base + self.novel


@dataclass(config=STRICT, frozen=True)
class OvCocoConfig:
    """The class split of the benchmark `ov_coco` and of DVDet's training. If both lists are null, it is OV-COCO's.

    Args:
        base_classes: The classes that training may use. If only `novel_classes` is set: the label file's other classes.
        novel_classes: The classes whose boxes are excluded from training. If only `base_classes` is set: the label
            file's other classes.
        image_root: The directory of the test images. null is the label file's directory or its subdirectory `images`.
    """

    base_classes: list[str] | None = None
    novel_classes: list[str] | None = None
    image_root: str | None = None

    def get_configured_split(self) -> ClassSplit:
        """Return the configured lists, or OV-COCO's split if both are null. `resolve_split` fills in a missing list."""
        if self.base_classes is None and self.novel_classes is None:
            return ClassSplit(BASE_CLASSES, NOVEL_CLASSES)
        return ClassSplit(self.base_classes or [], self.novel_classes or [])

    def resolve_split(self, categories: Sequence[str], path: Path) -> ClassSplit:
        """Return the complete split, spelled as in `categories`, which are the classes of the label file at `path`."""
        category_by_key = {get_class_key(name): name for name in categories}
        configured = self.get_configured_split()
        if missing_classes := [name for name in configured.classes if get_class_key(name) not in category_by_key]:
            raise InputError(
                f"{path}: its categories lack {', '.join(missing_classes)}. "
                "Set ov_coco.base_classes or ov_coco.novel_classes to classes that the file has"
            )

        def to_categories(names: list[str]) -> list[str]:
            return list(dict.fromkeys(category_by_key[get_class_key(name)] for name in names))

        base = to_categories(configured.base)
        novel = to_categories(configured.novel)
        unassigned = [name for name in category_by_key.values() if name not in base + novel]
        if self.base_classes is None and self.novel_classes is not None:
            base = unassigned
        elif self.novel_classes is None and self.base_classes is not None:
            novel = unassigned
        return ClassSplit(base, novel)
