"""The checkpoint that `ckpt_path` names, which `fit` continues from and `validate` scores."""

import logging
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import torch

from detinfuse.config.schema import Config
from detinfuse.lightning_modules.hyperparameters import serialize_config
from detinfuse.runs.directory import Identities, RunDirectory
from detinfuse.utils import InputError, format_list
from detinfuse.utils.digests import hash_files
from detinfuse.utils.identity import normalize_identity
from detinfuse.utils.nested import flatten_dict, get_nested_value

logger = logging.getLogger(__name__)

# The key of the checkpoint's hash in an identity.
IDENTITY_KEY = "checkpoint"
# The settings that are part of the optimizer's state. The checkpoint's values would replace any others.
_RESTORED_STAGE_SETTINGS = ("optimizer", "lr_scheduler", "lora_lr", "projector_lr", "weight_decay")
_RESTORED_DVDET_KEYS = ("dvdet.lr", "dvdet.heads.lr", "dvdet.heads.vector_lr")
# A change to a setting with one of these prefixes is allowed, with a warning.
_REPORTED_PREFIXES = ("model.", "detection.", "dvdet.", "training.data", "training.batch_size")


class InitialCheckpoint(NamedTuple):
    """A checkpoint's metadata.

    Args:
        config_values: The config that it was trained with, or {} if an earlier release wrote it.
    """

    path: Path
    stage_name: str
    step: int
    has_optimizer_state: bool
    config_values: dict[str, Any]

    def compute_digest(self) -> str:
        return hash_files([self.path])

    def find_run(self) -> RunDirectory | None:
        """Return the run whose directory holds this checkpoint, if there is one."""
        for run in map(RunDirectory, self.path.parents):
            if run.config_path.is_file() and "fit" in run.read_parts():
                return run
        return None


def read_initial_checkpoint(ckpt_path: str) -> InitialCheckpoint:
    """Read a checkpoint's metadata, without executing any code from it and without reading its tensors."""
    path = Path(ckpt_path).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"ckpt_path {ckpt_path}: not a file. A run's checkpoint is RUN/checkpoints/training.ckpt")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
        raise InputError(f"ckpt_path {ckpt_path}: the checkpoint is damaged, or not plain tensors") from None
    if not (isinstance(checkpoint, dict) and {"state_dict", "global_step"} <= checkpoint.keys()):
        raise InputError(f"ckpt_path {ckpt_path}: not a Lightning checkpoint")
    stage_name = get_nested_value(checkpoint, "hyper_parameters.stage_name")
    if not stage_name:
        stage_name = "pretraining" if path.stem == "pretraining" else "training"
    config_values = normalize_identity(get_nested_value(checkpoint, "hyper_parameters.config") or {})
    has_optimizer_state = "optimizer_states" in checkpoint
    return InitialCheckpoint(path, stage_name, checkpoint["global_step"], has_optimizer_state, config_values)


def check_checkpoint_settings(checkpoint: InitialCheckpoint, pinned_config: Config) -> None:
    """Check that the config has the checkpoint's stage, and warn about the settings in which the two differ."""
    if checkpoint.stage_name not in pinned_config.get_stages():
        raise InputError(f"ckpt_path {checkpoint.path} is of the stage {checkpoint.stage_name}, which the config lacks")
    saved_values = flatten_dict(checkpoint.config_values)
    differences = [
        f"{key}: was {saved_values[key]!s:.80}, is now {value!s:.80}"
        for key, value in flatten_dict(normalize_identity(serialize_config(pinned_config))).items()
        if key.startswith(_REPORTED_PREFIXES) and saved_values.get(key, value) != value
    ]
    if differences:
        logger.warning(f"{checkpoint.path} was trained with other settings:{format_list(differences, 10)}")


def _check_continuable(checkpoint: InitialCheckpoint, pinned_config: Config, step_counts: dict[str, int]) -> None:
    """Raise `InputError` unless `fit` can restore the checkpoint's optimizer and continue with this config."""
    subject = f"ckpt_path {checkpoint.path}"
    if not checkpoint.has_optimizer_state:
        raise InputError(f"{subject} holds only weights, and no optimizer state. Pass checkpoints/training.ckpt")
    if checkpoint.config_values:
        values = normalize_identity(serialize_config(pinned_config))
        for key in (*(f"{checkpoint.stage_name}.{name}" for name in _RESTORED_STAGE_SETTINGS), *_RESTORED_DVDET_KEYS):
            saved_value = get_nested_value(checkpoint.config_values, key)
            value = get_nested_value(values, key)
            if saved_value != value:
                raise InputError(
                    f"{subject} restores an optimizer with {key} {saved_value}, but {key} is now {value}. To train a "
                    "finished run's weights with a new optimizer, pass the run as --model.adapter"
                )
    check_checkpoint_settings(checkpoint, pinned_config)
    step_count = step_counts[checkpoint.stage_name]
    if checkpoint.step > step_count:
        raise InputError(
            f"{subject} is at step {checkpoint.step}, but {checkpoint.stage_name}.epochs and trainer.max_steps give "
            f"only {step_count} steps in total"
        )


def select_continuation(
    pinned_config: Config, identities: Identities, step_counts: dict[str, int], out: str | Path | None
) -> tuple[str | Path | None, Identities]:
    """Return `out` and `identities` for a `fit` with `ckpt_path`.

    With the settings of the checkpoint's own run, and no other `out`, that run is resumed. Otherwise the checkpoint's
    hash becomes part of a separate run's identity.
    """
    assert pinned_config.ckpt_path
    checkpoint = read_initial_checkpoint(pinned_config.ckpt_path)
    _check_continuable(checkpoint, pinned_config, step_counts)
    run = checkpoint.find_run()
    has_same_settings = run and run.get_changed_keys(identities) <= {IDENTITY_KEY}
    if run and has_same_settings and (not out or RunDirectory(out).path.resolve() == run.path.resolve()):
        return run.path, {"fit": identities["fit"] | {IDENTITY_KEY: run.get_identity("fit").get(IDENTITY_KEY)}}
    return out, {"fit": identities["fit"] | {IDENTITY_KEY: checkpoint.compute_digest()}}
