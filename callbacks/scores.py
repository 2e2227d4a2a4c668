"""The callback that computes each benchmark's score and the scores over all benchmarks."""

import logging
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from detinfuse.benchmarks.score_files import build_score_metrics, save_scores
from detinfuse.callbacks.predictions import PredictionWriter, get_evaluator
from detinfuse.utils import InputError

logger = logging.getLogger(__name__)


class AggregateScore(Callback):
    """Score the files of a `PredictionWriter` after each validation or test, and log and save the scores.

    Attributes:
        results: Maps the step of each validation to its results by benchmark label. Only rank 0 has the results.
    """

    def __init__(self) -> None:
        self.results: dict[int, dict[str, Any]] = {}
        self._logged_errors: set[str] = set()

    @property
    def state_key(self) -> str:
        return "AggregateScore"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not any(isinstance(callback, PredictionWriter) for callback in trainer.callbacks):  # type: ignore[attr-defined]
            raise InputError("AggregateScore reads the files of a PredictionWriter. Add one to the Trainer's callbacks")

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _is_partial_pass(trainer):
            return
        step = trainer.global_step
        self.results[step] = {label: result | {"step": step} for label, result in _compute_results(trainer).items()}
        _save_and_log_results(trainer, pl_module, "val", self.results[step])
        for error in get_evaluator(trainer).errors:
            if error not in self._logged_errors:
                self._logged_errors.add(error)
                logger.warning(error)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not _is_partial_pass(trainer):
            _save_and_log_results(trainer, pl_module, "test", _compute_results(trainer))

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        get_evaluator(trainer).raise_errors()

    def state_dict(self) -> dict[str, Any]:
        return {"results": self.results}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.results = state_dict["results"]


def _is_partial_pass(trainer: Trainer) -> bool:
    """Return whether the running loop answers only the first few batches, which cannot be scored."""
    return trainer.sanity_checking or bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def _compute_results(trainer: Trainer) -> dict[str, dict[str, Any]]:
    """Wait for all ranks to write their predictions. Return the results on rank 0, and {} on the other ranks."""
    trainer.strategy.barrier()
    return get_evaluator(trainer).compute_results() if trainer.is_global_zero else {}


def _save_and_log_results(
    trainer: Trainer, module: LightningModule, prefix: str, results: dict[str, dict[str, Any]]
) -> None:
    if trainer.is_global_zero:
        save_scores(get_evaluator(trainer).run, results)
    module.log_dict(trainer.strategy.broadcast(build_score_metrics(prefix, results)))
