"""The two-stage host's proposal detector and background classes, which both depend on the classes to detect."""

from collections.abc import Sequence
from dataclasses import replace

from detinfuse.config.components import DetectorConfig
from detinfuse.config.dvdet import HostConfig
from detinfuse.data.class_names import build_class_matcher
from detinfuse.detection.cached_detector import CachedDetector
from detinfuse.detection.factory import build_cached_detector

# The maximum number of proposals per image that are classified.
MAX_PROPOSALS = 300


def build_proposal_detector(config: HostConfig) -> CachedDetector:
    """Build the detector of `config.proposals`. No weights are loaded."""
    assert config.proposals
    return build_cached_detector(config.proposals, "dvdet.host.proposals")


def resolve_proposals(config: HostConfig, classes: Sequence[str]) -> HostConfig:
    """Return `config`, with `open_set_model` as its `proposals` if their labels lack any of `classes`."""
    if not (config.proposals and config.open_set_model):
        return config
    proposal_detector = build_proposal_detector(config)
    is_closed_set = proposal_detector.labels and proposal_detector.detector.phrases("") is None
    if not is_closed_set or all(map(build_class_matcher(proposal_detector.labels), classes)):
        return config
    # Sorted, so that training and testing share their cache entries.
    init_args = {"model": config.open_set_model, "classes": sorted(classes)}
    return replace(config, proposals=DetectorConfig("detinfuse.detection.OwlVit", init_args))


def list_background_classes(config: HostConfig, classes: Sequence[str]) -> list[str]:
    """Return the proposal detector's labels that are not among `classes`, or none without `has_background_classes`.

    They compete with `classes` in the softmax. Otherwise, every proposed object would get one of `classes`.
    """
    if not (config.proposals and config.has_background_classes):
        return []
    labels = sorted(build_proposal_detector(resolve_proposals(config, classes)).labels)
    matched_labels = set(map(build_class_matcher(labels), classes))
    return [label for label in labels if label not in matched_labels]
