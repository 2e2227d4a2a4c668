"""`validate`: score a checkpoint on the validation data of its training stage, as `Trainer.validate` does."""

import logging
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detinfuse.benchmarks import BOXES
from detinfuse.benchmarks.score_files import save_scores
from detinfuse.config.schema import Config
from detinfuse.config.sources import ConfigSource, make_overrides, read_config_sources, read_yaml
from detinfuse.inference.config_loader import resolve_config
from detinfuse.runs.directory import RUNS_DIRECTORY, RunDirectory, select_run_directory
from detinfuse.runs.loading import check_saved_source
from detinfuse.runs.saved_config import to_training_source
from detinfuse.runs.saved_logger import with_saved_logger
from detinfuse.training.fit import Paths, to_string_list
from detinfuse.training.preflight import read_training_data, reserve_run_directory, run_preflight_checks
from detinfuse.training.test import print_results
from detinfuse.utils import InputError, is_first_rank
from detinfuse.utils.cache import compute_fingerprint
from detinfuse.utils.garbage_collection import reduce_garbage_collection
from detinfuse.utils.nested import replace_nested

if TYPE_CHECKING:
    from detinfuse.training.initial_checkpoint import InitialCheckpoint

logger = logging.getLogger(__name__)


@reduce_garbage_collection()
def validate(
    config: Paths | None = None,
    run: str | Path | None = None,
    train: Paths | None = None,
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
) -> RunDirectory:
    """Score a checkpoint on `training.validation`, or a detector's on its held-out images, and print the scores.

    Args:
        config: One or more recipes. Without them and without `run`, the checkpoint's own config is used.
        run: A run, finished or not. It provides the config, and the checkpoint unless `ckpt_path` is a file.
        train: The files of training data. The scores report their overlap with the validation images.
        out: The output directory. By default it is inside the checkpoint's run, or under `runs/`.
        settings: Overrides by dotted name, such as {"ckpt_path": "epoch=1.ckpt"}. Without a checkpoint, the weights
            before training are scored.

    Returns:
        The output directory. Its `results()` returns the scores by benchmark label.
    """
    data_settings = {"training.data": to_string_list(train)} if train else {}
    run_directory = RunDirectory(run) if run else None
    loaded_config = _load_config(to_string_list(config), run_directory, data_settings | dict(settings or {}))
    output = _run_validation(loaded_config, run_directory, out)
    if is_first_rank() and output.results():
        print_results(output.results())
        logger.info(f"Saved {output.path}")
    return output


def _load_config(recipes: list[str], run: RunDirectory | None, settings: dict[str, Any]) -> Config:
    """Return the config with its training stages, in which `ckpt_path` is a file's path or None."""
    sources = [source for recipe in recipes for source in read_config_sources(recipe)]
    sources.append(make_overrides(settings))
    if run:
        if not (run.config_path.is_file() and "fit" in run.read_parts()):
            raise InputError(f"{run.path}: not the run directory of a `fit`")
        saved_source = to_training_source(read_yaml(run.config_path), run.config_path)
        check_saved_source(saved_source, sources, str(run.config_path))
        config = with_saved_logger(resolve_config([saved_source, *sources]), run)
        return replace_nested(config, {"ckpt_path": _find_run_checkpoint(config, run)})
    if recipes:
        return resolve_config(sources)
    if not settings.get("ckpt_path"):
        raise InputError("`validate` needs --run, --config or --ckpt_path")
    from detinfuse.training.initial_checkpoint import read_initial_checkpoint

    checkpoint = read_initial_checkpoint(settings["ckpt_path"])
    if not checkpoint.config_values:
        raise InputError(f"ckpt_path {checkpoint.path} holds no config. Add --run or --config")
    saved_source = to_training_source(ConfigSource(checkpoint.config_values, {}), checkpoint.path)
    check_saved_source(saved_source, sources, str(checkpoint.path))
    return resolve_config([saved_source, *sources])


def _find_run_checkpoint(config: Config, run: RunDirectory) -> str:
    """Resolve `ckpt_path`: `last`, `best`, or by default the checkpoint whose weights the run keeps."""
    stems_by_value = {None: ["best", "training", "pretraining"], "best": ["best"], "last": ["training", "pretraining"]}
    if config.ckpt_path not in stems_by_value:
        return str(config.ckpt_path)
    paths = [run.path / "checkpoints" / f"{stem}.ckpt" for stem in stems_by_value[config.ckpt_path]]
    for path in paths:
        if path.is_file():
            return str(path)
    raise InputError(f"{run.path}/checkpoints has no {' or '.join(path.name for path in paths)}")


def _run_validation(config: Config, run: RunDirectory | None, out: str | Path | None) -> RunDirectory:
    if not config.training:
        raise InputError("`validate` needs a recipe with a `training` section. Score any other with `test`")
    if config.get_batch_limit("limit_val_batches") == 0:
        raise InputError("trainer.limit_val_batches is 0, so nothing would be validated")
    if out and RunDirectory(out).has_trained_model():
        raise InputError(f"{out} holds a trained model, whose scores this would replace. Pass another --out")
    # These import PyTorch.
    from detinfuse.lightning_modules.hyperparameters import serialize_config
    from detinfuse.training.initial_checkpoint import IDENTITY_KEY, check_checkpoint_settings, read_initial_checkpoint
    from detinfuse.training.trainer import build_trainer, suppress_lightning_warnings

    checkpoint = read_initial_checkpoint(config.ckpt_path) if config.ckpt_path else None
    if checkpoint:
        run = run or checkpoint.find_run()
    read_data = partial(read_training_data, run=run)
    data, device = run_preflight_checks(config.with_batch_limit("limit_val_batches"), read_data, training=False)
    if config.dvdet:
        module, datamodule, callbacks, data_identity = _create_detector_modules(config, data, device)
    else:
        module, datamodule, callbacks, data_identity = _create_vlm_modules(config, data, device, checkpoint)
    if checkpoint:
        check_checkpoint_settings(checkpoint, module.config)
    identity = {
        IDENTITY_KEY: checkpoint.compute_digest() if checkpoint else None,
        "config": serialize_config(module.config),
        "data": compute_fingerprint([data_identity, config.get_batch_limit("limit_val_batches")]),
    }
    identities = {"validate": identity}
    step = checkpoint.step if checkpoint else 0
    parent = run.path / "validations" if run else RUNS_DIRECTORY
    output = RunDirectory(out) if out else select_run_directory(parent, f"validate-step{step}", identities, {})

    with reserve_run_directory(config, output, identities) as output, suppress_lightning_warnings():
        # Lightning warns that the checkpoint has the state of callbacks that only training uses.
        warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`")
        datamodule.output_directory = output.path
        trainer = build_trainer(config, device, output, callbacks)
        trainer.validate(module, datamodule=datamodule, ckpt_path=checkpoint and checkpoint.path, verbose=False)
        results = callbacks[-1].results.get(trainer.global_step)
        if is_first_rank() and results:
            if config.dvdet:
                results = {BOXES: results | {"partial": config.get_batch_limit("limit_val_batches") is not None}}
            # `Trainer.validate` does not restore the checkpoint's step.
            save_scores(output, {label: result | {"step": step} for label, result in results.items()})
        datamodule.distributed.barrier()
        if not config.dvdet:
            datamodule.evaluator.raise_errors()
        output.update_part("validate", finished=True)
    return output


def _create_vlm_modules(
    config: Config, data: Any, device: str, checkpoint: "InitialCheckpoint | None"
) -> tuple[Any, Any, list[Any], Any]:
    """Return the module, the DataModule, the callbacks with the scoring one last, and the data's identity."""
    from detinfuse.lightning_modules.vlm import VlmModule
    from detinfuse.training.vlm_training import create_datamodules, create_validation_callbacks

    stage_name = checkpoint.stage_name if checkpoint and checkpoint.stage_name in data else "training"
    datasets = data[stage_name].validation_datasets
    if not datasets:
        raise InputError(
            f"There is nothing to validate: {stage_name}.validation is empty. "
            f"Pass --{stage_name}.validation '[custom=PATH]'"
        )
    datamodule = create_datamodules(config, data, device)[stage_name]
    module = VlmModule(datamodule.config, stage_name, builder=datamodule.builder)
    return module, datamodule, create_validation_callbacks(), [dataset.get_identity() for dataset in datasets]


def _create_detector_modules(config: Config, data: Any, device: str) -> tuple[Any, Any, list[Any], Any]:
    """Return what `_create_vlm_modules` does, for a detector."""
    from detinfuse.callbacks.box_scores import BoxScore
    from detinfuse.lightning_modules.dvdet import DvdetModule
    from detinfuse.training.detector_training import create_datamodules

    assert config.detection.objects
    if not data.validation_dataset.images:
        raise InputError("There is nothing to validate: dvdet.held_back is null, so no image is held out")
    datamodule = create_datamodules(config, data, device)["training"]
    callbacks = [BoxScore(config.detection.objects.threshold)]
    return DvdetModule(datamodule.config), datamodule, callbacks, data.validation_dataset.get_cache_key()
