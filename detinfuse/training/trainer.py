"""Building Lightning's Trainer from a config's `trainer` section."""

import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ProgressBar
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from detinfuse.callbacks.checkpoints import SafeCheckpointIO
from detinfuse.callbacks.progress import HideNestedProgress, LogProgress, StderrProgressBar
from detinfuse.config.extensions import allow_imports_from_working_directory
from detinfuse.config.schema import Config
from detinfuse.runs.directory import RunDirectory
from detinfuse.runs.saved_logger import is_file_logger, to_logger_sections
from detinfuse.training.distributed import (
    MAX_TIMEOUT_SECONDS,
    CoordinatedDDPStrategy,
    check_topology,
    find_node_rank_environment,
    get_default_topology,
    get_strategy_setting,
    select_cluster_environment,
)
from detinfuse.training.mlflow_logger import MLFLOW_CLASS_PATH, FileSafeMlflowLogger
from detinfuse.utils import RESUME_HINT, InputError

logger = logging.getLogger(__name__)

DEFAULT_SETTINGS = {"enable_model_summary": False, "num_sanity_val_steps": 0, "log_every_n_steps": 1}
# Parts of the messages of Lightning's warnings about intended behaviour.
IGNORED_WARNINGS = (
    "LeafSpec",
    "Total length of `list`",
    "`transfer_batch_to_device`",
    "is not empty",
    "no pre-optimization state was saved",
)


class ReportSignals(Callback):
    """Log a message at Ctrl-C, and exit with an error at SIGTERM. Lightning would exit with status 0."""

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException):
            exception.code = f"Stopped by SIGTERM. {RESUME_HINT}"
        elif isinstance(exception, KeyboardInterrupt):
            logger.warning(f"Stopped. {RESUME_HINT}")


@contextmanager
def suppress_lightning_warnings() -> Iterator[None]:
    """Suppress Lightning's info messages and `PossibleUserWarning`, and raise its config errors as `InputError`.

    The warnings concern the loaders' worker counts and the frozen modules in eval mode, which are intentional.
    """
    lightning_loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    previous_levels = {lightning_logger: lightning_logger.level for lightning_logger in lightning_loggers}
    try:
        with warnings.catch_warnings(action="ignore", category=PossibleUserWarning):
            warnings.filterwarnings("ignore", f".*({'|'.join(IGNORED_WARNINGS)})")
            for lightning_logger in lightning_loggers:
                lightning_logger.setLevel(logging.WARNING)
            yield
    except MisconfigurationException as error:
        raise InputError(f"trainer: {error}") from None
    finally:
        for lightning_logger, level in previous_levels.items():
            lightning_logger.setLevel(level)


def build_trainer(
    config: Config,
    device: str,
    run: RunDirectory,
    callbacks: list[Callback],
    stage_name: str = "",
    defaults: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Trainer:
    """Build the Trainer for `config.trainer`. Lightning starts any further ranks in its `fit` or `test`.

    Args:
        device: The accelerator, unless `config.trainer` sets one.
        run: The Trainer's root directory, which receives the TensorBoard logs.
        callbacks: Added after the config's callbacks.
        stage_name: `pretraining`, `training`, or "" for a test.
        defaults: Trainer arguments that `config.trainer` can override.
        overrides: Trainer arguments that override `config.trainer`.
    """
    allow_imports_from_working_directory()
    settings = {"accelerator": device, **DEFAULT_SETTINGS, **get_default_topology(), **(defaults or {})}
    settings.update(config.trainer, **(overrides or {}))
    # `TrainingModule` clips by the norm itself, and `Config.with_batch_limit` has applied the limits to the datasets.
    settings.pop("gradient_clip_algorithm", None)
    settings.pop("limit_test_batches", None)
    if settings.get("limit_val_batches") and not config.dvdet:
        del settings["limit_val_batches"]
    if settings.get("logger") not in (None, True, False):
        settings["logger"] = [_complete_logger(section, run) for section in to_logger_sections(settings["logger"])]
    if config.uses_fsdp:
        # `VlmModule` shards the frozen weights itself.
        settings["strategy"] = "ddp"
    timeout = _parse_timeout(settings.pop("timeout_seconds", None))
    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_lightning_class_args(Trainer, "trainer")

    def instantiate_trainer(environment: ClusterEnvironment | None = None) -> Trainer:
        try:
            arguments = dict(parser.instantiate(parser.parse_object({"trainer": settings}))["trainer"])
        # A logger's constructor can find its package missing, or reject its storage with the package's own exception.
        except Exception as error:
            raise InputError(f"trainer: {error}") from error
        arguments["callbacks"] = _complete_callbacks(arguments, callbacks, stage_name)
        if arguments["logger"] in (None, True):
            version = "tensorboard/pretraining" if stage_name == "pretraining" else "tensorboard"
            arguments["logger"] = TensorBoardLogger(run.path, name="", version=version, default_hp_metric=False)
        arguments.update(default_root_dir=run.path, use_distributed_sampler=False)
        try:
            arguments["plugins"] = _complete_plugins(_to_list(arguments["plugins"]), environment)
            return Trainer(**arguments)
        except (ValueError, ImportError, RuntimeError) as error:
            raise InputError(f"trainer: {error}") from None

    # Only a Trainer can resolve `auto` to a strategy and a device count. If that is DDP, a second one replaces it.
    trainer = instantiate_trainer()
    if type(trainer.strategy) is DDPStrategy:
        strategy_setting = get_strategy_setting(settings.get("strategy", "auto"), timeout)
        if strategy_setting:
            settings["strategy"] = strategy_setting
            trainer = instantiate_trainer(find_node_rank_environment(trainer))
    if type(trainer.strategy) not in (SingleDeviceStrategy, CoordinatedDDPStrategy):
        raise InputError(
            f"trainer.strategy {config.trainer.get('strategy')} is not supported: each rank must be a process that "
            "runs the whole command and holds all trained weights. Set it to the name ddp or fsdp"
        )
    check_topology(trainer)
    return trainer


def _to_list(value: Any) -> list[Any]:
    """Convert a Trainer argument that is None, one object or a list."""
    if isinstance(value, list):
        return value
    return [value] if value else []


def _complete_logger(section: dict[str, Any], run: RunDirectory) -> dict[str, Any]:
    """Return a logger's `class_path` and `init_args`. A CSV or TensorBoard logger writes to `run` by default."""
    if MLFLOW_CLASS_PATH.fullmatch(str(section.get("class_path"))):
        return section | {"class_path": f"{FileSafeMlflowLogger.__module__}.{FileSafeMlflowLogger.__name__}"}
    init_args = section.get("init_args") or {}
    if is_file_logger(section) and isinstance(init_args, dict):
        return section | {"init_args": {"save_dir": str(run.path)} | init_args}
    return section


def _complete_plugins(user_plugins: list[Any], environment: ClusterEnvironment | None) -> list[Any]:
    """Add the checkpoint I/O and the cluster environment. `environment` replaces any among `user_plugins`."""
    if any(isinstance(plugin, Precision) for plugin in user_plugins):
        raise InputError("trainer.plugins has a precision plugin, which is not supported. Set model.precision")
    user_environment = next((plugin for plugin in user_plugins if isinstance(plugin, ClusterEnvironment)), None)
    plugins = [plugin for plugin in user_plugins if plugin is not user_environment]
    return [*plugins, *_to_list(environment or select_cluster_environment(user_environment)), SafeCheckpointIO()]


def _complete_callbacks(arguments: dict[str, Any], added_callbacks: list[Callback], stage_name: str) -> list[Callback]:
    """Return the callbacks in the Trainer's `arguments`, then `added_callbacks`, then those of every Trainer."""
    callbacks = _to_list(arguments["callbacks"])
    if stage_name == "pretraining":
        # The metrics that these monitor are those of the last stage.
        callbacks = [callback for callback in callbacks if not isinstance(callback, EarlyStopping | Checkpoint)]
    callbacks = [*callbacks, *added_callbacks]
    has_progress_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if arguments["enable_progress_bar"] is not False and not has_progress_bar:
        callbacks.append(StderrProgressBar() if sys.stderr.isatty() else LogProgress())
    return [*callbacks, HideNestedProgress(), ReportSignals()]


def _parse_timeout(seconds: object) -> timedelta | None:
    if seconds is None:
        return None
    if type(seconds) is not int or not 0 < seconds <= MAX_TIMEOUT_SECONDS:
        raise InputError(f"trainer.timeout_seconds must be an integer from 1 to {MAX_TIMEOUT_SECONDS}, not {seconds!r}")
    return timedelta(seconds=seconds)
