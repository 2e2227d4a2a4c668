"""A `Config` as hyperparameters: plain values for a checkpoint, and the effective settings for the loggers."""

import dataclasses
import time
from contextlib import closing
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from pydantic import ValidationError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from detinfuse.config.schema import Config
from detinfuse.inference.effective_settings import collect_effective_settings, to_hyperparameters
from detinfuse.runs.saved_config import remove_machine_settings
from detinfuse.runs.trust import check_classes_trusted
from detinfuse.utils import InputError


def log_hyperparameters(trainer: Trainer, config: Config) -> None:
    """On rank 0, send the settings of `config` that have an effect to each of the Trainer's loggers."""
    if not trainer.is_global_zero:
        return
    hyperparameters = to_hyperparameters(collect_effective_settings(dataclasses.asdict(config)))
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            # `log_hyperparams` would also declare the HParams tab's columns, for every run under the log directory.
            logger.hparams.update(hyperparameters)
            # The logger's own writer has no public method for a raw summary, and is closed after each stage.
            with closing(EventFileWriter(logger.log_dir)) as writer:
                writer.add_event(Event(wall_time=time.time(), summary=hparams_pb(hyperparameters, trial_id="")))
        else:
            logger.log_hyperparams(hyperparameters)


def serialize_config(config: Config) -> dict[str, Any]:
    """Return the values of `config` for a checkpoint, without its `trainer` section, its endpoints and its judge."""
    return remove_machine_settings(dataclasses.asdict(config))


def deserialize_config(values: dict[str, Any]) -> Config:
    """Return the `Config` of a checkpoint, which may be someone else's. Nothing in `values` is interpolated.

    Raises:
        InputError: If the values are invalid, or name a class that can execute code and that this user has not used.
    """
    values = remove_machine_settings(values)
    try:
        check_classes_trusted(values, "The checkpoint")
    except InputError as error:
        raise InputError(f"{error}\nIn Python, pass your own `config` to load_from_checkpoint.") from None
    try:
        return Config(**values)
    except ValidationError as error:
        raise InputError(f"The checkpoint's hyperparameter `config` is invalid: {error}") from None
