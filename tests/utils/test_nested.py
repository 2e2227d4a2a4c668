"""Replacement of nested settings by dotted key."""

import dataclasses

import pytest
from pydantic import ValidationError

from detinfuse.config.components import DetectorConfig
from detinfuse.config.detection import DetectionConfig
from detinfuse.config.schema import Config
from detinfuse.utils.nested import replace_nested


def test_a_copy_has_the_new_values_and_the_original_is_unchanged():
    detector = DetectorConfig("my.Detector", init_args={"size": {"width": 1, "height": 2}})
    config = Config(detection=DetectionConfig(objects=detector))
    original_values = dataclasses.asdict(config)
    changes = {"model.lora.rank": 2, "detection.objects.init_args.size.width": 3, "trainer.logger.name": "mine"}
    changed_config = replace_nested(config, changes)
    assert changed_config.model.lora.rank == 2
    assert changed_config.detection.objects.init_args == {"size": {"width": 3, "height": 2}}
    assert changed_config.trainer == {"logger": {"name": "mine"}}
    assert dataclasses.asdict(config) == original_values


@pytest.mark.parametrize("changes", [{"model.lora.rank": 0}, {"model.lora.rnak": 2}])
def test_an_invalid_value_or_an_unknown_setting_is_rejected(changes):
    with pytest.raises(ValidationError, match="rank|rnak"):
        replace_nested(Config(), changes)
