"""Running one stage of training with Lightning's Trainer."""

import logging
import math
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Timer

from detinfuse.callbacks.checkpoints import BEST_CHECKPOINT_STEM, BestWeights, SafeCheckpointIO, StepCheckpoints
from detinfuse.callbacks.throughput import Throughput
from detinfuse.datamodules.base import BaseDataModule
from detinfuse.lightning_modules.base import TrainingModule
from detinfuse.runs.directory import RunDirectory
from detinfuse.training.initial_checkpoint import read_initial_checkpoint
from detinfuse.training.trainer import build_trainer, suppress_lightning_warnings
from detinfuse.utils import RESUME_HINT, InputError
from detinfuse.utils.timing import measure_stage

logger = logging.getLogger(__name__)


class _NewBestWeights(BestWeights):
    """Ignore the best score in another run's checkpoint, because the weights with that score are not in this run."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def run_stage(
    module: TrainingModule,
    datamodule: BaseDataModule,
    callbacks: list[Callback],
    step_count: int,
    run: RunDirectory,
    device: str,
    monitor: str | None,
) -> tuple[dict[str, Any], Throughput]:
    """Train `module` for `step_count` steps, from the stage's checkpoint in `run`, or else from any `ckpt_path`.

    Args:
        monitor: The validation metric by which `keep_best` selects the weights, or None without validation.

    Returns:
        The stage's `epochs` and `step` for `run.json`, where `step` is that of the module's final weights, and the
        stage's statistics.
    """
    config = module.config
    checkpoint_directory = run.path / "checkpoints"
    checkpoint_path = checkpoint_directory / f"{module.stage_name}.ckpt"
    initial_path = None if checkpoint_path.exists() else _find_initial_checkpoint(module)
    steps_per_epoch = datamodule.schedule.steps_per_epoch
    throughput = Throughput()
    callbacks = [throughput, *callbacks]
    if module.stage_config.keep_best and monitor:
        best_weights_class = _NewBestWeights if initial_path else BestWeights
        callbacks.append(best_weights_class(checkpoint_directory, monitor))
    if config.trainer.get("enable_checkpointing", True) and not config.trainer.get("fast_dev_run"):
        callbacks.append(StepCheckpoints(checkpoint_path, module.stage_config.checkpoint_steps))
    defaults = {"max_epochs": math.ceil(step_count / steps_per_epoch)}
    if step_count < steps_per_epoch:
        # Lightning validates at the end of an epoch, which this stage would not reach.
        defaults["val_check_interval"] = step_count

    datamodule.output_directory = run.path
    with suppress_lightning_warnings():
        trainer = build_trainer(config, device, run, callbacks, module.stage_name, defaults, {"max_steps": step_count})
        _check_validation_interval(trainer, steps_per_epoch)
        with measure_stage(module.stage_name):
            ckpt_path = checkpoint_path if checkpoint_path.exists() else initial_path
            trainer.fit(module, datamodule=datamodule, ckpt_path=ckpt_path)

    final_step = trainer.global_step
    # Early stopping finishes a run, whereas `max_time` leaves it to be resumed.
    if final_step < step_count and _has_reached_time_limit(trainer):
        raise InputError(f"Stopped at step {final_step} of {step_count} by trainer.max_time. {RESUME_HINT}")
    best_path = checkpoint_directory / f"{BEST_CHECKPOINT_STEM}.ckpt"
    if module.stage_config.keep_best and best_path.exists():
        best_checkpoint = SafeCheckpointIO().load_checkpoint(best_path)
        module.load_weights(best_checkpoint)
        final_step = best_checkpoint["global_step"]
        logger.info(f"Keeping the weights of step {final_step}, which had the best validation score.")
    return {"epochs": throughput.summarize_epochs(steps_per_epoch), "step": final_step}, throughput


def _find_initial_checkpoint(module: TrainingModule) -> Path | None:
    """Return `ckpt_path` if it is set, and is a checkpoint of the module's stage."""
    if not module.config.ckpt_path:
        return None
    checkpoint = read_initial_checkpoint(module.config.ckpt_path)
    return checkpoint.path if checkpoint.stage_name == module.stage_name else None


def _check_validation_interval(trainer: Trainer, steps_per_epoch: int) -> None:
    """Raise before the caches are populated what Lightning would raise after that."""
    interval = trainer.val_check_interval
    if type(interval) is int and interval > steps_per_epoch and trainer.check_val_every_n_epoch:
        raise InputError(
            f"trainer.val_check_interval is {interval}, but an epoch has only {steps_per_epoch} steps. "
            "Use trainer.check_val_every_n_epoch"
        )


def _has_reached_time_limit(trainer: Trainer) -> bool:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    remaining_times = [callback.time_remaining() for callback in callbacks if isinstance(callback, Timer)]
    return any(seconds is not None and seconds <= 0 for seconds in remaining_times)
