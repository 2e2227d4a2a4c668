"""The callback that scores a detector's boxes, in validation and in a test."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from detinfuse.benchmarks import BOXES
from detinfuse.benchmarks.box_datasets import ClassSplitDataset
from detinfuse.benchmarks.box_predictions import write_box_predictions
from detinfuse.benchmarks.box_scores import compute_box_grades, compute_box_score, find_worst_images
from detinfuse.benchmarks.score_files import build_score_metrics, get_grades_path, save_scores
from detinfuse.benchmarks.thresholds import compute_validation_score
from detinfuse.callbacks.predictions import get_datamodule
from detinfuse.callbacks.samples import MAX_SAMPLE_IMAGES, log_sample_image
from detinfuse.data.detections import Detections
from detinfuse.runs.directory import RunDirectory
from detinfuse.utils.files import write_text
from detinfuse.utils.timing import measure_stage


class BoxScore(Callback):
    """Score a detector on the validation images and test benchmarks of a `DetectionDataModule`.

    A test also saves its predictions, grades and scores in the DataModule's `output_directory`.

    Args:
        threshold: The score threshold for precision, recall and F1. AP does not depend on it. With None, each
            validation selects the threshold with the best F1, and a test uses that of the last validation, or else
            the module's `detection.objects.threshold`.
        test_fields: Maps a benchmark's label to additional fields for its saved result.

    Attributes:
        results: Maps the step of each validation to its result.
    """

    def __init__(self, threshold: float | None = None, test_fields: Mapping[str, dict[str, Any]] | None = None) -> None:
        self.threshold = threshold
        self.test_fields = test_fields or {}
        self.results: dict[int, dict[str, Any]] = {}
        # This rank's detections, by data loader index and image path.
        self._detections: dict[int, dict[str, Detections]] = defaultdict(dict)

    @property
    def state_key(self) -> str:
        return "BoxScore"

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        for annotated_image, detections in zip(batch, outputs["detections"], strict=True):
            self._detections[dataloader_idx][annotated_image.image.path] = detections

    on_validation_batch_end = on_test_batch_end

    def _gather_detections(
        self, trainer: Trainer, dataset: ClassSplitDataset, dataloader_index: int
    ) -> tuple[ClassSplitDataset, list[Detections]]:
        """Return the images of `dataset` that any rank processed, and their detections.

        These are all its images, except with `fast_dev_run` and in a sanity check.
        """
        local_detections = self._detections.pop(dataloader_index, {})
        detections_by_path: dict[str, Detections] = {}
        for rank_detections in get_datamodule(trainer).distributed.all_gather(local_detections):
            detections_by_path.update(rank_detections)
        images = [annotated for annotated in dataset.images if annotated.image.path in detections_by_path]
        return dataset._replace(images=images), [detections_by_path[annotated.image.path] for annotated in images]

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        validation_dataset = get_datamodule(trainer).training_data.validation_dataset
        dataset, detections = self._gather_detections(trainer, validation_dataset, dataloader_index=0)
        if trainer.sanity_checking:
            return
        result = compute_validation_score(dataset, detections, self.threshold)
        threshold = result["threshold"]
        self.results[trainer.global_step] = result
        pl_module.log_dict(build_score_metrics("val", {BOXES: result}) | {"val/threshold": threshold})
        for index, annotated in enumerate(dataset.images[:MAX_SAMPLE_IMAGES]):
            visible_detections = detections[index].filter_by_score(threshold)
            log_sample_image(trainer, f"samples_{BOXES}/{index + 1}", annotated.image, [visible_detections])

    def _get_test_threshold(self, module: Any) -> float:
        if self.threshold is not None:
            return self.threshold
        if self.results:
            return self.results[max(self.results)]["threshold"]
        return module.config.detection.objects.threshold

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        datamodule = get_datamodule(trainer)
        run = datamodule.get_run_directory()
        threshold = self._get_test_threshold(pl_module)
        for dataloader_index, (label, full_dataset) in enumerate(datamodule.test_datasets.items()):
            dataset, detections = self._gather_detections(trainer, full_dataset, dataloader_index)
            if trainer.is_global_zero:
                with measure_stage("scoring"):
                    _save_predictions_and_grades(run, label, dataset, detections, threshold)
                    result = compute_box_score(dataset, detections, threshold)
                    is_subset = len(dataset.images) < len(full_dataset.images)
                    result["partial"] = is_subset or bool(datamodule.config.testing.limit)
                    save_scores(run, {label: result | self.test_fields.get(label, {})})
        metrics = build_score_metrics("test", run.results()) if trainer.is_global_zero else {}
        pl_module.log_dict(trainer.strategy.broadcast(metrics))

    def state_dict(self) -> dict[str, Any]:
        return {"results": self.results}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.results = state_dict["results"]


def _save_predictions_and_grades(
    run: RunDirectory, label: str, dataset: ClassSplitDataset, detections: list[Detections], threshold: float
) -> None:
    images = [annotated.image for annotated in dataset.images]
    write_box_predictions(run.path / "predictions" / f"{label}.jsonl", images, detections)
    grades = compute_box_grades(dataset, detections)
    if dataset.benchmark == BOXES:
        grades["worst"] = find_worst_images(dataset, detections, threshold)
    write_text(get_grades_path(run, label), json.dumps(grades))
