"""The cache keys of DVDet's host and initial descriptors. Computing them loads no weights and does not import torch."""

from collections.abc import Sequence
from typing import Any

from detinfuse.backends.hub import find_model
from detinfuse.config.dvdet import DvdetConfig, HostConfig
from detinfuse.detection.dvdet.descriptor_files import read_descriptors
from detinfuse.detection.dvdet.descriptor_generator import DescriptorGenerator
from detinfuse.detection.dvdet.proposals import build_proposal_detector, resolve_proposals
from detinfuse.utils.cache import compute_fingerprint


def get_host_cache_key(config: HostConfig, classes: Sequence[str] = ()) -> dict[str, Any]:
    """Return the values that determine the host's proposals and features, when it detects `classes`."""
    model_key = find_model(config.model, config.revision).cache_key
    if not config.proposals:
        return {"host": "owlvit", "model": model_key}
    detector = build_proposal_detector(resolve_proposals(config, classes))
    proposals_key = detector.cache_key | {"threshold": detector.threshold, "phrases": detector.detector.phrases("")}
    crop_key = {"crop_size": config.crop_size} if config.crop_size else {}
    return {"host": "clip", "model": model_key, "proposals": proposals_key, **crop_key}


def get_initial_descriptors_cache_key(classes: Sequence[str], config: DvdetConfig) -> dict[str, Any]:
    """Return the values that determine the initial descriptors of `classes`: their source and the merge settings."""
    if not (config.top_n and classes):
        return {}
    merge_key = {"merge_above": config.merge_above, "merge_weight": config.merge_weight}
    if config.descriptors:
        return {"descriptors": compute_fingerprint(read_descriptors(config.descriptors, classes)), **merge_key}
    return {"language_model": DescriptorGenerator(config.language_model).cache_key, **merge_key}
