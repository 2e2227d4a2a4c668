"""Pins a config, so that it names the same models, files and thresholds later and from any working directory."""

from pathlib import Path
from typing import Any

from detinfuse.backends.hub import find_model
from detinfuse.benchmarks import BenchmarkSpec
from detinfuse.config.components import DetectorConfig
from detinfuse.config.dvdet import DvdetConfig
from detinfuse.config.model import ModelConfig
from detinfuse.config.schema import Config
from detinfuse.detection.factory import build_detector
from detinfuse.utils.nested import replace_nested


def pin_config(config: Config, with_detectors: bool = True, with_model: bool = True) -> Config:
    """Return a copy of `config` with absolute paths, each model's revision and each detector's threshold.

    Finding a revision can contact the hub, so exclude the components that a command does not use.

    Args:
        with_detectors: Pin the detectors and the `dvdet` section.
        with_model: Pin `model.name` and `model.revision`.
    """
    config = replace_nested(config, {"model": _pin_model(config.model, with_model and config.loads_weights)})
    if with_detectors:
        if config.dvdet:
            dvdet_config = _pin_dvdet(config.dvdet, is_training=bool(config.training))
            config = replace_nested(config, {"dvdet": dvdet_config}).with_dvdet_arguments()
        for kind, detector_config in config.detection.get_detector_configs().items():
            key = f"detection.{kind}"
            config = replace_nested(config, {key: _pin_detector(detector_config, key)})
    return _pin_data_paths(config)


def _make_absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _pin_benchmarks(specs: list[str]) -> list[str]:
    return [str(BenchmarkSpec.from_string(spec)) for spec in specs]


def _pin_data_paths(config: Config) -> Config:
    changes: dict[str, Any] = {
        "data_root": _make_absolute(config.data_root),
        "ov_coco.image_root": config.ov_coco.image_root and _make_absolute(config.ov_coco.image_root),
        "testing.image_root": config.testing.image_root and _make_absolute(config.testing.image_root),
        "testing.benchmarks": _pin_benchmarks(config.testing.benchmarks),
    }
    for name, stage in config.get_stages().items():
        changes[f"{name}.data"] = [_make_absolute(path) for path in stage.data]
        changes[f"{name}.image_root"] = stage.image_root and _make_absolute(stage.image_root)
        changes[f"{name}.validation"] = _pin_benchmarks(stage.validation)
    return replace_nested(config, changes)


def _pin_model(model_config: ModelConfig, pins_name: bool) -> ModelConfig:
    changes: dict[str, Any] = {"adapter": model_config.adapter and _make_absolute(model_config.adapter)}
    if pins_name:
        source = find_model(model_config.name, model_config.revision)
        changes.update(name=source.name, revision=source.revision)
    if model_config.vision_tower:
        source = find_model(model_config.vision_tower, model_config.vision_revision)
        changes.update(vision_tower=source.name, vision_revision=source.revision)
    return replace_nested(model_config, changes)


def _pin_detector(detector_config: DetectorConfig, key: str) -> DetectorConfig:
    detector = build_detector(detector_config, key)
    changes: dict[str, Any] = {"init_args": detector_config.init_args | detector.pinned()}
    if detector_config.threshold is None:
        changes["threshold"] = detector.default_threshold
    return replace_nested(detector_config, changes)


def _pin_dvdet(dvdet_config: DvdetConfig, is_training: bool) -> DvdetConfig:
    host = dvdet_config.host
    source = find_model(host.model, host.revision)
    changes: dict[str, Any] = {"host.model": source.name, "host.revision": source.revision}
    if host.proposals:
        changes["host.proposals"] = _pin_detector(host.proposals, "dvdet.host.proposals")
    if host.open_set_model and Path(host.open_set_model).is_dir():
        changes["host.open_set_model"] = _make_absolute(host.open_set_model)
    language_model = dvdet_config.language_model
    if is_training and dvdet_config.updates_descriptors and not language_model.endpoint.url:
        source = find_model(language_model.name, language_model.revision)
        changes.update({"language_model.name": source.name, "language_model.revision": source.revision})
    # Any other value is the name of a shipped file.
    if dvdet_config.descriptors and Path(dvdet_config.descriptors).is_file():
        changes["descriptors"] = _make_absolute(dvdet_config.descriptors)
    return replace_nested(dvdet_config, changes)
