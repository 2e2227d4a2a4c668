"""`fit`: find or create the run directory for a config, and train from the run's last checkpoint."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from detinfuse.config.schema import Config
from detinfuse.config.steps import compute_step_count
from detinfuse.inference.config_loader import load_config
from detinfuse.runs.directory import RUNS_DIRECTORY, Identities, RunDirectory, select_run_directory
from detinfuse.runs.saved_config import save_config
from detinfuse.training.preflight import (
    RunNotFinishedError,
    read_training_data,
    reserve_run_directory,
    run_preflight_checks,
)
from detinfuse.training.resume import get_precision_to_restore, has_overrun_schedule, is_resumable
from detinfuse.utils import InputError
from detinfuse.utils.device import override_auto_precision
from detinfuse.utils.garbage_collection import reduce_garbage_collection
from detinfuse.utils.nested import replace_nested
from detinfuse.utils.timing import pop_resource_usage

logger = logging.getLogger(__name__)

Paths = str | Path | Sequence[str | Path]

# A callback whose class name ends in one of these only observes or saves. Any other may affect the weights.
PASSIVE_CALLBACK_SUFFIXES = ("Checkpoint", "Monitor", "ProgressBar", "ModelSummary", "Timer")


def to_string_list(paths: Paths | None) -> list[str]:
    """Convert None, one path or several paths to a list of strings."""
    if isinstance(paths, str | Path):
        return [str(paths)]
    return [str(path) for path in paths or []]


def load_fit_config(config: Paths, train: Paths | None, settings: Mapping[str, Any] | None) -> Config:
    """Load the config for these arguments of `fit`."""
    if not config:
        raise InputError("`fit` needs a recipe. Pass one such as --config smolvlm_ftbi.yaml, which runs on a laptop")
    data_settings = {"training.data": to_string_list(train)} if train else {}
    return load_config(to_string_list(config), None, data_settings | dict(settings or {}))


@reduce_garbage_collection()
def fit(
    config: Paths,
    train: Paths | None = None,
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    reuse: Path | None = None,
) -> RunDirectory:
    """Train a vision-language model or a detector. After an interruption, the same call resumes the run.

    Args:
        config: One or more recipes, as files or by their shipped names.
        train: The files of training data.
        out: The run directory. By default it is under `runs/`.
        settings: Overrides by dotted name, such as {"training.epochs": 3} or {"ckpt_path": "epoch=1.ckpt"}.
        reuse: A directory of runs. Any run in it with the same training is used, whatever its name and its test
            settings. Otherwise a new run is added to it. A study passes this.

    Returns:
        The finished run.
    """
    return run_fit(load_fit_config(config, train, settings), Path(to_string_list(config)[0]).stem, out, reuse)


def run_fit(
    config: Config, name: str, out: str | Path | None, reuse: Path | None, only_finished: bool = False
) -> RunDirectory:
    """Run `fit` with a loaded config.

    Args:
        name: The prefix of a new run directory's name.
        out, reuse: As in `fit`.
        only_finished: Raise `RunNotFinishedError` instead of training.
    """
    if not config.training:
        raise InputError(
            "This recipe has no `training` section. Use it with `test`, or fit a recipe such as smolvlm_ftbi.yaml"
        )
    if config.ckpt_path == "last":
        # Lightning's name for what every `fit` does.
        config = replace_nested(config, {"ckpt_path": None})
    read_data = partial(read_training_data, run=RunDirectory(out) if out else None)
    data, device = run_preflight_checks(config.with_batch_limit("limit_val_batches"), read_data, training=True)
    # These import PyTorch, which takes seconds, so they follow the preflight checks.
    from detinfuse.lightning_modules.optimization import check_optimization
    from detinfuse.training import detector_training, vlm_training
    from detinfuse.training.initial_checkpoint import select_continuation

    workflow: ModuleType = detector_training if config.dvdet else vlm_training
    datamodules = workflow.create_datamodules(config, data, device)
    pinned_config = datamodules["training"].config
    step_counts = _compute_step_counts(config, datamodules, ignores_epochs=False)
    for stage_name, stage in config.get_stages().items():
        check_optimization(stage, stage_name, step_counts[stage_name])
    identities = _build_identities(config, workflow.build_identity(config, datamodules, step_counts))
    if config.ckpt_path:
        out, identities = select_continuation(pinned_config, identities, step_counts, out)
    run = RunDirectory(out) if out else _select_directory(config, pinned_config, name, identities, reuse)

    if precision := get_precision_to_restore(config, identities, run):
        # The DataModules have resolved `auto` and modified the data, so both are created again.
        del datamodules, data
        with override_auto_precision(precision):
            return run_fit(config, name, run.path, reuse, only_finished)
    if not config.ckpt_path and has_overrun_schedule(config, identities, run):
        step_counts = _compute_step_counts(config, datamodules, ignores_epochs=True)
        identities = _build_identities(config, workflow.build_identity(config, datamodules, step_counts))
        logger.info(f"{run.path} keeps its original {step_counts['training']} steps, which exceed training.epochs.")
    if only_finished and not run.is_finished("fit"):
        raise RunNotFinishedError

    with reserve_run_directory(config, run, identities) as run:
        # `test` without arguments uses the newest run that is not a study's. A study that reuses a run leaves its flag.
        if not (reuse and run.config_path.exists()):
            run.update_part("fit", for_study=bool(reuse))
        if run.is_finished("fit"):
            if not reuse:
                # The modification time of its config makes it the newest run.
                run.config_path.touch()
            logger.info("This run is finished already. It is unchanged, and keeps its original test settings.")
            return run
        save_config(pinned_config, run.config_path)
        workflow.train_and_save(config, datamodules, step_counts, run, device)
        run.update_part("fit", finished=True, **pop_resource_usage())
        # The caller may use the run at once, on every rank.
        datamodules["training"].distributed.barrier()
    return run


def _compute_step_counts(config: Config, datamodules: Mapping[str, Any], ignores_epochs: bool) -> dict[str, int]:
    return {
        stage_name: compute_step_count(config, stage_name, datamodule.schedule.steps_per_epoch, ignores_epochs)
        for stage_name, datamodule in datamodules.items()
    }


def _build_identities(config: Config, model_identity: dict[str, Any]) -> Identities:
    """Return the identity of the part `fit`: `model_identity`, the seed, and the classes and flags that matter."""
    from detinfuse.lightning_modules.optimization import get_optimization_identity

    callback_setting = config.trainer.get("callbacks") or []
    callbacks = callback_setting if isinstance(callback_setting, list) else [callback_setting]
    active_callbacks = []
    for callback in callbacks:
        class_path = callback.get("class_path") if isinstance(callback, dict) else callback
        if not str(class_path).endswith(PASSIVE_CALLBACK_SUFFIXES):
            active_callbacks.append(callback)
    identity: dict[str, Any] = {"seed": config.seed, "callbacks": active_callbacks} | model_identity
    for stage_name, stage in config.get_stages().items():
        identity[stage_name] = identity[stage_name] | get_optimization_identity(stage, stage_name)
    # Validation affects the weights only if a callback or `keep_best` acts on its scores.
    if active_callbacks or any(stage.keep_best for stage in config.get_stages().values()):
        schedule = [config.trainer.get(name) for name in ("val_check_interval", "check_val_every_n_epoch", "min_steps")]
        identity["validation"] = [model_identity.get("validation"), *schedule]
    else:
        identity["validation"] = None
    # A detector's threshold is selected on the validation images.
    validation_limit = config.get_batch_limit("limit_val_batches")
    if validation_limit is not None and (identity["validation"] or config.dvdet):
        identity["limit_val_batches"] = validation_limit
    return {"fit": identity}


def _select_directory(
    config: Config, pinned_config: Config, name: str, identities: Identities, reuse: Path | None
) -> RunDirectory:
    """Return the existing run that has this training, or else a new directory."""
    # Runs that differ in what `test --run` would do get separate directories, unless a study reuses them.
    test_defaults = {}
    if not reuse:
        test_defaults["detection"] = dataclasses.asdict(pinned_config.detection)
        test_defaults["testing"] = dataclasses.asdict(pinned_config.testing)
        del test_defaults["testing"]["judge"]
    can_resume = partial(is_resumable, config, identities)
    return select_run_directory(
        reuse or RUNS_DIRECTORY, name, identities, test_defaults, any_name=bool(reuse), is_resumable=can_resume
    )
