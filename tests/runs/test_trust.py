"""Which detectors and settings a stored config may name."""

import pytest

from detinfuse import InputError, detection
from detinfuse.runs.saved_config import remove_machine_settings
from detinfuse.runs.trust import BUILTIN_DETECTORS, check_classes_trusted, trust_classes
from detinfuse.utils.nested import nest_value


def test_the_builtin_detectors_are_those_that_the_package_exports():
    exported_classes = [getattr(detection, name) for name in detection.__all__ if name != "Detector"]
    detector_names = [cls.__name__ for cls in exported_classes if issubclass(cls, detection.Detector)]
    assert {f"detinfuse.detection.{name}" for name in detector_names} == BUILTIN_DETECTORS


def test_an_external_detector_is_trusted_only_with_the_arguments_that_the_user_named():
    values = {"detection": {"texts": {"class_path": "my.Ocr", "init_args": {"language": "en"}}}}
    with pytest.raises(InputError, match="last.ckpt: .*--detection.texts.class_path my.Ocr"):
        check_classes_trusted(values, "last.ckpt")
    trust_classes(values)
    check_classes_trusted(values, "last.ckpt")
    values["detection"]["texts"]["init_args"]["language"] = "fr"
    with pytest.raises(InputError, match="a class outside detinfuse"):
        check_classes_trusted(values, "last.ckpt")


def test_machine_settings_are_removed_from_a_copy():
    def make_values(**endpoint):
        detector = {"init_args": {"settings": {"language_model": {"name": "generator", **endpoint}}}}
        return {
            "model": {"name": "vlm", **endpoint},
            "detection": {"objects": detector},
            "dvdet": {"language_model": {**endpoint}},
            "training": {"epochs": 2},
            "testing": {},
        }

    endpoint = {"url": "http://127.0.0.1:1/v1"}
    values = make_values(endpoint=endpoint) | {"trainer": {"devices": 2}, "workers": 4, "testing": {"judge": endpoint}}
    assert remove_machine_settings(values) == make_values()
    assert values["model"]["endpoint"] == endpoint


@pytest.mark.parametrize("key", ["detection.format", "training.optimizer", "testing.classes.mine"])
def test_every_class_path_needs_trust(key):
    values = nest_value(key, {"class_path": "my.Class"})
    with pytest.raises(InputError, match=f"--{key}.class_path my.Class"):
        check_classes_trusted(values, "config.yaml")
    check_classes_trusted(values, "config.yaml", user_keys={f"{key}.class_path"})
    trust_classes(values)
    check_classes_trusted(values, "config.yaml")


def test_the_optimizers_and_schedulers_of_pytorch_need_no_trust():
    stage = {
        "optimizer": {"class_path": "torch.optim.SGD"},
        "lr_scheduler": {"class_path": "torch.optim.lr_scheduler.StepLR"},
    }
    check_classes_trusted({"training": stage}, "last.ckpt")
    stage["optimizer"]["class_path"] = "torch.optimizers.SGD"
    with pytest.raises(InputError, match="a class outside detinfuse"):
        check_classes_trusted({"training": stage}, "last.ckpt")
