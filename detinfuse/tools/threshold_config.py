"""The config file that `calibrate` writes: a detector with its calibrated score threshold."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import yaml

from detinfuse.benchmarks.thresholds import select_best_threshold
from detinfuse.config.detection import DetectionConfig
from detinfuse.config.sources import escape_interpolation, read_yaml
from detinfuse.data.annotations import contains_box_annotations, read_box_dataset
from detinfuse.detection.factory import build_cached_detector
from detinfuse.tools.calibration import calibrate_on_boxes, calibrate_on_questions
from detinfuse.utils import InputError
from detinfuse.utils.outputs import check_overwrite_allowed, write_output

# The start of the file, which identifies it as one that `calibrate` may overwrite.
HEADER = "# Chosen by `detinfuse calibrate`"


class CalibrationResult(NamedTuple):
    """The value of `metric` (0 to 100) at each candidate threshold, and the selected threshold."""

    metric: str
    scores: dict[float, float]
    best_threshold: float


def write_threshold_config(
    config: DetectionConfig, kind: str, data_path: Path, image_directory: Path | None, output_path: Path
) -> CalibrationResult:
    """Calibrate one detector, and write it with the best threshold to `output_path`.

    If `output_path` exists, its entry for the other kind of detector is kept.

    Args:
        kind: The detector to calibrate: "objects" or "texts".
        data_path: Box annotations or a question table.
        image_directory: The directory of the annotated images. None searches beside the annotations.
    """
    detector_config = config.get_detector_configs().get(kind)
    if not detector_config:
        raise InputError(f"There is no detector to calibrate: detection.{kind} is null")
    check_overwrite_allowed(output_path, HEADER.encode())
    detector = build_cached_detector(detector_config, f"detection.{kind}", class_names=config.get_class_names(kind))
    class_groups = config.class_groups
    if contains_box_annotations(data_path):
        dataset = read_box_dataset(data_path, image_directory, config.class_names)
        class_groups = {**dataset.class_groups, **class_groups}
        metric = "box F1"
        scores = calibrate_on_boxes(detector, dataset, data_path, config)
    else:
        metric = "accuracy"
        scores = calibrate_on_questions(detector, kind, data_path)
    best_threshold = select_best_threshold(scores)

    section = read_yaml(output_path).values.get("detection", {}) if output_path.exists() else {}
    # The file repeats the detector's config, because the threshold is valid for that detector only.
    section[kind] = escape_interpolation(dataclasses.asdict(detector_config)) | {"threshold": best_threshold}
    if config.class_names:
        section["class_names"] = escape_interpolation(config.class_names)
    if class_groups:
        section["class_groups"] = escape_interpolation(class_groups)
    comment = f"{HEADER}. Last calibrated: detection.{kind}, with {metric} {scores[best_threshold]:.1f}.\n"
    write_output(output_path, comment + yaml.safe_dump({"detection": section}, sort_keys=False), HEADER.encode())
    return CalibrationResult(metric, scores, best_threshold)
