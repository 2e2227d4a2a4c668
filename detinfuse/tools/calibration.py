"""Calibrating a detector's score threshold on training data. A threshold is specific to one detector's scores."""

import logging
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from detinfuse.benchmarks.box_scores import match_detections
from detinfuse.benchmarks.custom import Custom
from detinfuse.benchmarks.thresholds import THRESHOLDS, compute_box_f1, select_best_threshold
from detinfuse.config.benchmarks import BenchmarkConfig
from detinfuse.config.detection import DetectionConfig
from detinfuse.data.annotations import AnnotatedImage, BoxDataset
from detinfuse.data.annotations.dataset import DEFAULT_TEST_FRACTION
from detinfuse.data.annotations.image_hashes import exclude_detector_images, exclude_images
from detinfuse.data.annotations.shared_split import find_test_hashes
from detinfuse.data.class_names import filter_by_classes
from detinfuse.data.detections import Detections
from detinfuse.detection.cached_detector import CachedDetector
from detinfuse.inference.datasets import EvalDataset
from detinfuse.models.evidence.detector_answers import answer_from_detections
from detinfuse.utils import InputError

logger = logging.getLogger(__name__)

# In percent. Below this F1, about four boxes in five are errors, and the detection text would mislead the model.
MIN_F1 = 20
TRAINING_HINT = "Train a detector on box labels: detinfuse fit --config own_detector.yaml --train"


def calibrate_on_boxes(
    detector: CachedDetector, dataset: BoxDataset, path: Path, config: DetectionConfig
) -> dict[float, float]:
    """Compute the box F1 in percent for each threshold, on the training split of `dataset`.

    Args:
        path: The location of `dataset`, for messages.
        config: Identifies the detector's own training images, which are excluded.

    Raises:
        InputError: If no threshold reaches `MIN_F1`.
    """
    test_hashes = find_test_hashes([dataset], DEFAULT_TEST_FRACTION)
    dataset = dataset._replace(images=exclude_images(dataset.get_train_split().images, test_hashes))
    images = exclude_detector_images(dataset.images, config, ["trained"], path)
    if detector.detector.phrases("") == ():
        raise InputError("An open-set detector needs a class list: --detection.objects.init_args.classes '[a, b]'")
    logger.info(f"Calibrating on {len(images):,} training images")
    detector.populate_cache((image.image, "") for image in images)
    classes = dataset.classes
    predictions = [filter_by_classes(detector.get_unfiltered_detections(image.image), classes) for image in images]
    f1_by_threshold = compute_box_f1(images, predictions)
    best_f1 = max(f1_by_threshold.values())
    if best_f1 < MIN_F1:
        if any(predictions):
            cause = f"its best box F1 is {best_f1:.1f} of 100, below the minimum of {MIN_F1}"
        else:
            cause = "it detects none of the annotated classes"
        raise InputError(
            f"Cannot calibrate {detector.name} on {path}: {cause}. No config was written. {TRAINING_HINT} {path}"
        )
    undetected_classes = _find_undetected_classes(images, predictions, select_best_threshold(f1_by_threshold))
    if undetected_classes:
        logger.warning(
            f"{detector.name} has no correct detection of: {', '.join(undetected_classes)}. {TRAINING_HINT} {path}"
        )
    return f1_by_threshold


def _find_undetected_classes(
    images: Sequence[AnnotatedImage], predictions: Sequence[Detections], threshold: float
) -> list[str]:
    """Return the annotated classes that have no true positive above `threshold`."""
    undetected_classes = {name for image in images for name in image.boxes.labels}
    for image, detections in zip(images, predictions, strict=True):
        detections, matched_indices = match_detections(image, detections.filter_by_score(threshold))
        undetected_classes.difference_update(detections.labels[row] for row in np.flatnonzero(matched_indices >= 0))
    return sorted(undetected_classes)


def calibrate_on_questions(detector: CachedDetector, kind: str, path: Path) -> dict[float, float]:
    """Compute the accuracy in percent for each threshold, when questions are answered from the detections alone.

    Args:
        kind: "objects" or "texts".
        path: A table of questions with reference answers. Questions that detections cannot answer are skipped.

    Raises:
        InputError: If no question is usable, or no threshold scores higher than an empty set of detections.
    """
    dataset = EvalDataset(Custom(path.absolute(), BenchmarkConfig(), training=True))
    question_images = [
        (question, example.image)
        for question, example in zip(dataset.questions, dataset.examples, strict=True)
        if example.image
        and not example.extra_images
        and question.reference
        and answer_from_detections(question.text, {kind: (Detections(), 0)})
    ]
    if not question_images:
        raise InputError(f"{path} has no question that detections can answer. Pass box labels to --train instead")
    detector.populate_cache((image, question.text) for question, image in question_images)
    question_detections = [
        (question, detector.get_unfiltered_detections(image, question.text)) for question, image in question_images
    ]

    def compute_accuracy(threshold: float) -> float:
        scores = []
        for question, detections in question_detections:
            answer = answer_from_detections(question.text, {kind: (detections.filter_by_score(threshold), 0)})
            scores.append(dataset.benchmark.score_answer(question, answer or ""))
        return 100 * fmean(scores)

    accuracy_by_threshold = {threshold: compute_accuracy(threshold) for threshold in THRESHOLDS}
    baseline_accuracy = compute_accuracy(np.inf)
    if max(accuracy_by_threshold.values()) <= baseline_accuracy < 100:
        message = (
            f"Cannot calibrate {detector.name} on {path}: no threshold exceeds {baseline_accuracy:.1f}, the accuracy "
            "without any detections. No config was written."
        )
        if kind == "objects":
            message += f" {TRAINING_HINT} LABELS"
        raise InputError(message)
    return accuracy_by_threshold
