"""Replacing a trained model with the untrained one, if training lowered its score on the validation images."""

import logging
from typing import Any, NamedTuple

from detinfuse.benchmarks.box_datasets import ClassSplitDataset
from detinfuse.benchmarks.thresholds import compute_validation_score
from detinfuse.detection.dvdet.model import DvdetModel
from detinfuse.detection.dvdet.serialization import build_dvdet_model, build_untrained_model

logger = logging.getLogger(__name__)

TRAINED = "trained"
UNTRAINED = "untrained"
HOST = "host"


class ModelSelection(NamedTuple):
    """The model to save.

    Args:
        kind: `TRAINED`, `UNTRAINED` (with the initial descriptors) or `HOST` (untrained, with only the class names).
        scores: The validation AP50 of each kind that was scored.
        result: The output of `compute_validation_score` for `model`.
    """

    model: DvdetModel
    kind: str
    scores: dict[str, float]
    result: dict[str, Any]


def select_model(trained_model: DvdetModel, dataset: ClassSplitDataset, threshold: float | None) -> ModelSelection:
    """Select `trained_model` unless it scores below its host on `dataset`, and otherwise the best untrained model."""
    config = trained_model.config
    host = trained_model.host
    untrained_model = build_untrained_model(config, trained_model.descriptor_bank.foreground_classes, host)
    host_model = build_dvdet_model(untrained_model.descriptor_bank.keep_descriptors([]), config, host)
    results = {}

    def score_model(kind: str, model: DvdetModel) -> float:
        detections = [model.detect(annotated.image) for annotated in dataset.images]
        results[kind] = compute_validation_score(dataset, detections, threshold)
        return results[kind]["score"] or 0.0

    scores = {TRAINED: score_model(TRAINED, trained_model), HOST: score_model(HOST, host_model)}
    comparison = (
        f"AP50 on {len(dataset.images):,} validation images is {scores[TRAINED]:.1f} after training, and "
        f"{scores[HOST]:.1f} for the untrained base detector."
    )
    if scores[TRAINED] >= scores[HOST]:
        logger.info(comparison)
        return ModelSelection(trained_model, TRAINED, scores, results[TRAINED])
    if untrained_model.descriptor_bank.texts:
        scores[UNTRAINED] = score_model(UNTRAINED, untrained_model)
        if scores[UNTRAINED] >= scores[HOST]:
            logger.warning(f"{comparison} Keeping the untrained weights, with the initial descriptors.")
            return ModelSelection(untrained_model, UNTRAINED, scores, results[UNTRAINED])
    logger.warning(f"{comparison} Keeping the untrained weights, with only the class names.")
    return ModelSelection(host_model, HOST, scores, results[HOST])
