"""The config checks that need a detector's class. `detinfuse.config.validation` has all the others."""

from collections.abc import Iterator

from detinfuse.config.schema import Config
from detinfuse.config.validation import Conflict
from detinfuse.detection.factory import build_detector


def validate_detectors(config: Config, origins: dict[str, str]) -> None:
    """Construct each detector in `config` without loading its weights, and check it against the other settings.

    Raises:
        InputError: For the first invalid argument or conflict, with the location of its setting from `origins`.
    """
    if conflict := next(_iter_detector_conflicts(config, origins), None):
        raise conflict.to_error(origins)


def _iter_detector_conflicts(config: Config, origins: dict[str, str]) -> Iterator[Conflict]:
    feeding = config.detection.feeding
    for kind, detector_config in config.detection.get_detector_configs().items():
        key = f"detection.{kind}"
        detector = build_detector(detector_config, key, origins)
        threshold = detector_config.threshold
        if threshold is not None and threshold < detector.score_floor:
            yield Conflict(
                f"{key}.threshold",
                f"{key}.threshold is {threshold}, which is under {detector.score_floor}, the lowest cached score",
            )
        if feeding != "text" and not detector.has_vectors:
            yield Conflict(
                "detection.feeding",
                f"detection.feeding {feeding} needs vectors, and {key} ({detector_config.class_path}) outputs none",
            )
    if config.dvdet and config.dvdet.host.proposals:
        key = "dvdet.host.proposals"
        proposal_detector = build_detector(config.dvdet.host.proposals, key, origins)
        if proposal_detector.phrases("") == ():
            yield Conflict(key, f"{key} is an open-set detector, and needs init_args.classes to propose any box")
