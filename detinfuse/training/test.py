"""`test`: find or create the directory for a test, and compute the answers and scores that it lacks."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from detinfuse.benchmarks import BOX_BENCHMARKS
from detinfuse.benchmarks.aggregate import summarize_results
from detinfuse.config.schema import Config
from detinfuse.inference.config_loader import load_config, require_trained
from detinfuse.inference.result_tables import build_box_tables, build_category_table, build_score_table
from detinfuse.runs.directory import RUNS_DIRECTORY, RunDirectory, find_latest_run, select_run_directory
from detinfuse.runs.saved_config import save_config
from detinfuse.runs.saved_logger import with_saved_logger
from detinfuse.training.fit import Paths, to_string_list
from detinfuse.training.preflight import (
    RunNotFinishedError,
    read_benchmarks,
    reserve_run_directory,
    run_preflight_checks,
)
from detinfuse.training.resume import get_precision_to_restore, is_resumable
from detinfuse.utils import InputError, is_first_rank
from detinfuse.utils.device import override_auto_precision
from detinfuse.utils.garbage_collection import reduce_garbage_collection
from detinfuse.utils.timing import pop_resource_usage

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer

logger = logging.getLogger(__name__)

MAX_DIRECTORY_PREFIX_LENGTH = 40


def load_test_config(
    config: Paths | None, run: str | Path | None, benchmarks: Paths | None, settings: Mapping[str, Any] | None
) -> tuple[Config, Path]:
    """Return the config for these arguments of `test`, and the parent directory of its test directories."""
    benchmark_settings = {"testing.benchmarks": to_string_list(benchmarks)} if benchmarks else {}
    settings = benchmark_settings | dict(settings or {})
    if not (config or run):
        if latest_run := find_latest_run():
            run = latest_run.path
            logger.info(f"Testing the newest run, {run}")
        else:
            config = "quickstart.yaml"
            settings = {"training": None} | settings
            logger.info(
                f"There is no trained run under {RUNS_DIRECTORY}/, so this tests the quickstart recipe, untrained."
            )
    loaded_config = load_config(to_string_list(config), run, settings)
    if run:
        loaded_config = with_saved_logger(loaded_config, RunDirectory(run))
    parent_directory = Path(run, "tests") if run and not RunDirectory(run).is_export() else RUNS_DIRECTORY
    return loaded_config, parent_directory


@reduce_garbage_collection()
def test(
    config: Paths | None = None,
    run: str | Path | None = None,
    benchmarks: Paths | None = None,
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
) -> RunDirectory:
    """Score a model on questions, or a detector on boxes, and print the scores.

    Args:
        config: One or more recipes. With `run`, they are applied on top of its settings.
        run: A trained run or an export. Without `config` and `run`, the newest run under `runs/` is tested.
        benchmarks: Each is NAME[:LABEL][=PATH], such as "custom=test.csv".
        out: The test's directory. By default each distinct test gets its own, inside the run or under `runs/`.
        settings: Overrides by dotted name, such as {"detection.in_testing": False}.

    Returns:
        The test's directory. Its `results()` returns the scores by benchmark label.
    """
    test_run = run_test(*load_test_config(config, run, benchmarks, settings), out)
    if is_first_rank() and test_run.results():
        print_results(test_run.results())
        logger.info(f"Saved {test_run.path}")
    return test_run


# Otherwise pytest would collect this function in every test file that imports it.
test.__test__ = False  # type: ignore[attr-defined]


def print_results(results: dict[str, Any]) -> None:
    """Print the tables of scores for each benchmark's result by label."""
    tables = []
    for label, result in results.items():
        if result["benchmark"] in BOX_BENCHMARKS:
            tables.extend(build_box_tables(label, result))
    tables.append(build_category_table(results))
    tables.append(build_score_table(results, summarize_results(results)))
    for table in tables:
        if table.rows:
            table.print_table()


def run_test(config: Config, parent: Path, out: str | Path | None = None, only_finished: bool = False) -> RunDirectory:
    """Run `test` with a loaded config, without printing the scores.

    Args:
        parent: The directory under which the test's directory is found or created, unless `out` is given.
        out: The test's directory.
        only_finished: Raise `RunNotFinishedError` instead of running a model or a detector.
    """
    require_trained(config)
    if config.get_batch_limit("limit_test_batches") == 0:
        raise InputError("trainer.limit_test_batches is 0, so nothing would be tested")
    config = config.with_batch_limit("limit_test_batches")
    datasets, device = run_preflight_checks(config, read_benchmarks, training=False)
    # These import PyTorch, which takes seconds, so they follow the preflight checks.
    from detinfuse.training import detector_testing, vlm_testing
    from detinfuse.training.trainer import build_trainer, suppress_lightning_warnings

    workflow: ModuleType = detector_testing if isinstance(datasets, dict) else vlm_testing
    module, datamodule = workflow.create_modules(config, datasets, device)
    identities = workflow.build_identities(module, datamodule)
    if out:
        run = RunDirectory(out)
    else:
        labels = [part.removeprefix("test/") for part in identities if part != "test"]
        name = "-".join(labels)[:MAX_DIRECTORY_PREFIX_LENGTH]
        run = select_run_directory(parent, name, identities, {}, is_resumable=partial(is_resumable, config, identities))
    if precision := get_precision_to_restore(config, identities, run):
        with override_auto_precision(precision):
            return run_test(config, parent, run.path, only_finished)
    run.check_tested_weights(workflow.get_weights_path(module.config))

    with reserve_run_directory(config, run, identities) as run, suppress_lightning_warnings():

        def create_trainer(callbacks: list["Callback"]) -> "Trainer":
            if only_finished:
                raise RunNotFinishedError
            if config.uses_fsdp:
                logger.info("`test` ignores trainer.strategy fsdp. Each rank holds the full model.")
            save_config(module.config, run.get_test_config_path())
            return build_trainer(module.config, device, run, callbacks)

        datamodule.output_directory = run.path
        workflow.complete_test(module, datamodule, run, create_trainer)
        if datamodule.trainer:
            run.update_part("test", **pop_resource_usage())
            # The caller may read the scores at once, on every rank.
            datamodule.distributed.barrier()
    return run
