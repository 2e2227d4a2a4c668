"""The callback that writes a model's answers to the prediction files."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from detinfuse.inference.evaluator import Evaluator
from detinfuse.models.packing import GenerationBatch


def get_datamodule(trainer: Trainer) -> Any:
    """Return the Trainer's DataModule. The callbacks read it by attribute, because they do not import its class."""
    return trainer.datamodule  # type: ignore[attr-defined]


def get_evaluator(trainer: Trainer) -> Evaluator:
    """Return the `VlmDataModule`'s evaluator for the running validation or test."""
    return get_datamodule(trainer).evaluator


class PredictionWriter(Callback):
    """Append each batch's answers to `predictions/LABEL.jsonl`, so that a killed test loses at most one batch.

    The files are in the `output_directory` of the `VlmDataModule`. Those of validation are under `validation/` there.
    """

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        evaluator = get_evaluator(trainer)
        if evaluator.is_resumed:
            return
        if trainer.is_global_zero:
            for prediction_file in evaluator.prediction_files:
                prediction_file.delete_files()
        trainer.strategy.barrier()

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: GenerationBatch, *_: Any, **__: Any
    ) -> None:
        details = outputs.get("details") or [{}] * len(batch.question_indices)
        rows = zip(batch.question_indices, batch.prompts, outputs["answers"], details, strict=True)
        # An answer of None is a failed request. It gets no record, so a resumed test repeats the request.
        answered_rows = [
            (index, prompt, answer, fields) for index, prompt, answer, fields in rows if answer is not None
        ]
        prediction_file = get_evaluator(trainer).prediction_files[batch.dataset_index]
        prediction_file.append_records(answered_rows, trainer.global_rank)

    on_validation_epoch_start = on_test_epoch_start
    on_validation_batch_end = on_test_batch_end
