"""Importing, constructing and identifying a class by `class_path`, and settings that stored runs lack."""

import dataclasses
import sys
from pathlib import Path

import pytest
from pydantic.dataclasses import dataclass

from detinfuse import InputError
from detinfuse.config.components import ClassConfig
from detinfuse.config.extensions import get_class_identity, instantiate_class
from detinfuse.config.fields import STRICT, declare_added_field, to_identity
from detinfuse.detection import Detector

MODULE_SOURCE = """
from pathlib import Path
from detinfuse.detection import Detector

class Incomplete(Detector):
    pass

class Complete(Detector):
    def __init__(self, size: int = 1, epsilon=0.5, separator: str = ",", directory: Path | None = None):
        if size < 0:
            raise ValueError("size is negative")
        self.arguments = size, epsilon, separator, directory

    def detect(self, inputs):
        return []
"""


@pytest.fixture(autouse=True)
def _write_modules(tmp_path, monkeypatch):
    # Each test adds its working directory to the path.
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "user_classes.py").write_text(MODULE_SOURCE)
    (tmp_path / "invalid_syntax.py").write_text("class :")
    yield
    sys.modules.pop("user_classes", None)


def test_arguments_are_converted_to_the_parameter_types():
    config = ClassConfig("user_classes.Complete", {"size": "3", "epsilon": "1e-8", "directory": "words"})
    assert instantiate_class(config, Detector, "section").arguments == (3, 1e-8, ",", Path("words"))


@pytest.mark.parametrize(
    ("class_path", "init_args", "message"),
    [
        ("Complete", {}, "section.class_path Complete cannot be imported .*module.Class"),
        ("absent.Complete", {}, "section.class_path absent.Complete cannot be imported .*No module"),
        ("user_classes.Absent", {}, "section.class_path user_classes.Absent cannot be imported"),
        ("invalid_syntax.Complete", {}, "section.class_path .*SyntaxError.*line 1"),
        ("user_classes.Path", {}, "section.class_path .* is not a subclass of detinfuse.detection.Detector"),
        ("user_classes.Incomplete", {}, "section.class_path user_classes.Incomplete does not implement detect"),
        ("user_classes.Complete", {"sise": 1}, "section.init_args: .*'sise'"),
        ("user_classes.Complete", {"size": "large"}, "section.init_args.size: .*integer.*'large'"),
        ("user_classes.Complete", {"size": -1}, "section.init_args: size is negative"),
    ],
)
def test_an_error_names_the_line_the_setting_and_the_cause(class_path, init_args, message):
    with pytest.raises(InputError, match=f"^mine.yaml, line 3: {message}"):
        instantiate_class(ClassConfig(class_path, init_args), Detector, "section", {"section": "mine.yaml, line 3"})


def test_the_identity_covers_arguments_files_and_code(tmp_path):
    def get_identity(**init_args):
        return get_class_identity(ClassConfig("user_classes.Complete", init_args), "section")

    assert get_identity(epsilon="1e-8") == get_identity(epsilon=1e-8) != get_identity(epsilon=1e-7)
    assert get_identity(separator=".")["init_args"] == {"separator": "."}
    words_path = tmp_path / "words/list.txt"
    words_path.parent.mkdir()
    for init_args in ({"separator": str(words_path)}, {"directory": "words"}):
        words_path.write_text("cat")
        identity = get_identity(**init_args)
        assert get_identity(**init_args) == identity
        words_path.write_text("horse")
        assert get_identity(**init_args) != identity
    identity = get_identity()
    (tmp_path / "user_classes.py").write_text(MODULE_SOURCE + "CONSTANT = 2\n")
    assert get_identity() == identity
    del sys.modules["user_classes"]
    assert get_identity() != identity


def test_an_added_field_is_in_the_identity_only_if_it_differs_from_its_default():
    @dataclass(config=STRICT, frozen=True)
    class Inner:
        rank: int = 8
        use_dora: bool = declare_added_field(False)

    @dataclass(config=STRICT, frozen=True)
    class Outer:
        inner: Inner = dataclasses.field(default_factory=Inner)

    assert to_identity(Outer()) == {"inner": {"rank": 8}}
    assert to_identity(Outer({"use_dora": True})) == {"inner": {"rank": 8, "use_dora": True}}
