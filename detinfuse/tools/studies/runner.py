"""The `study` command: train and test each trial in a subprocess, and write the comparison tables."""

import json
import logging
import math
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import detinfuse
from detinfuse.benchmarks.score_files import save_aggregate
from detinfuse.config.recipes import filter_sample_benchmarks
from detinfuse.config.schema import Config
from detinfuse.config.sources import to_yaml
from detinfuse.runs.directory import RUNS_DIRECTORY, RunDirectory
from detinfuse.tools.studies.comparison import STUDY_FILE, Comparison
from detinfuse.tools.studies.study import Study, Trial, TrialRuns
from detinfuse.tools.studies.tables import build_arms_table, build_intervals_table
from detinfuse.training.fit import run_fit
from detinfuse.training.preflight import RunNotFinishedError, read_benchmarks
from detinfuse.training.resume import get_saved_precision
from detinfuse.training.test import run_test
from detinfuse.utils import InputError
from detinfuse.utils.device import (
    AUTO_PRECISION_VARIABLE,
    AutoPrecision,
    get_auto_precision_override,
    override_auto_precision,
)
from detinfuse.utils.launcher import get_launcher_topology
from detinfuse.utils.outputs import check_overwrite_allowed, write_output

logger = logging.getLogger(__name__)

# Patterns for the start of each output file, which identify it as one that `study` may overwrite.
_ARMS_TABLE_SIGNATURE = rb"[| ]*Arm[ ,][^\n]*Aggregate[ ,|]+Detection tokens"
_INTERVALS_TABLE_SIGNATURE = rb"[| ]*Benchmark[ ,][^\n]*Less the baseline"
_CONFIG_SIGNATURE = rb"seed: \d+\ndata_root: "
OUTPUT_SIGNATURES = {
    STUDY_FILE: rb'\{\s+"arms": \{.*"baseline": ',
    "table.md": _ARMS_TABLE_SIGNATURE,
    "table.csv": _ARMS_TABLE_SIGNATURE,
    "intervals.md": _INTERVALS_TABLE_SIGNATURE,
    "intervals.csv": _INTERVALS_TABLE_SIGNATURE,
}


def run_study(study: Study, output_directory: Path | None) -> tuple[Path, Comparison]:
    """Run the unfinished trials, and write `study.json`, the tables and the TensorBoard logs.

    Args:
        output_directory: Also holds the trained runs, under `fits/`. With None, the output goes to `runs/STUDY`, and
            the trained runs are shared with all others under `runs/`.

    Returns:
        The study's directory, and the comparison of its arms.
    """
    if math.prod(get_launcher_topology().values()) > 1:
        raise InputError("`study` starts each arm's ranks itself. Run it as one process, with --trainer.devices")
    _validate_benchmarks(study)
    study_directory = (output_directory or RUNS_DIRECTORY / study.path.stem).absolute()
    fits_directory = study_directory / "fits" if output_directory else RUNS_DIRECTORY.absolute()
    for name, signature in OUTPUT_SIGNATURES.items():
        check_overwrite_allowed(study_directory / name, signature)
    with RunDirectory(study_directory).acquire_lock():
        fit_runs: dict[str, RunDirectory] = {}
        with override_auto_precision(_get_study_precision(study, study_directory)):
            trial_runs = [_run_trial(trial, study_directory, fits_directory, fit_runs) for trial in study.trials]
        _write_study_file(study, trial_runs, study_directory)
        comparison = Comparison.from_directory(study_directory)
        _write_tables(comparison, study_directory)
        for trial, test_run, _ in trial_runs:
            aggregate = comparison.compute_aggregate(trial.arm)
            save_aggregate(test_run, aggregate._asdict() if aggregate else None)
        from detinfuse.tools.studies.tensorboard import write_tensorboard_logs

        write_tensorboard_logs(study_directory, trial_runs, comparison)
    return study_directory, comparison


def _validate_benchmarks(study: Study) -> None:
    """Read every distinct benchmark configuration once, so that an invalid row fails the study before training."""
    distinct_configs = {}
    for trial in study.trials:
        config = trial.test_config
        stage = trial.fit_config.training if trial.fit_config else None
        benchmarks = config.testing.benchmarks
        if stage and benchmarks and not filter_sample_benchmarks(benchmarks, stage.data):
            raise InputError(
                f"The arm {trial.arm} trains on {', '.join(stage.data)}, and would be tested only on the shipped "
                "samples. Pass a benchmark, or your question table as --benchmark custom=PATH"
            )
        distinct_configs[repr((config.testing, config.ov_coco))] = config
    for config in distinct_configs.values():
        read_benchmarks(config)


def _get_study_precision(study: Study, study_directory: Path) -> AutoPrecision:
    """Return what `auto` resolved to in the arms tested so far, so that all arms are compared in one precision."""
    precision = AutoPrecision()
    for trial in study.trials:
        test_identity = RunDirectory(trial.get_directory(study_directory)).get_identity("test")
        detector = trial.test_config.detection.objects
        requested_precision = {
            "model": trial.test_config.model.precision,
            "detector": detector.init_args.get("precision") if detector else None,
        }
        for component, value in get_saved_precision([test_identity]).items():
            if requested_precision[component] == "auto":
                precision[component] = value
    return precision


def _run_trial(
    trial: Trial, study_directory: Path, fits_directory: Path, fit_runs: dict[str, RunDirectory]
) -> TrialRuns:
    """Train and test one trial, unless it is finished.

    Args:
        fits_directory: The directory in which trained runs are looked up and created.
        fit_runs: The runs trained so far, by their config's YAML text. This trial's run is added.
    """
    logger.info(f"Arm {trial.arm}, seed {trial.seed}")
    trial_directory = trial.get_directory(study_directory)
    fit_run = None
    if RunDirectory(trial_directory).results():
        # Check in this process whether the trial is finished, which saves the start-up time of two subprocesses.
        with suppress(RunNotFinishedError):
            if trial.fit_config:
                fit_run = run_fit(trial.fit_config, trial.arm, None, fits_directory, only_finished=True)
            test_run = run_test(trial.resolve_test_config(fit_run), fits_directory, trial_directory, only_finished=True)
            return TrialRuns(trial, test_run, fit_run)
    if trial.fit_config:
        config_text = to_yaml(trial.fit_config)
        if config_text not in fit_runs:
            config_path = trial_directory / f"{trial.arm}.yaml"
            run_path = _run_subprocess("fit", trial.fit_config, config_path, "--reuse", fits_directory)
            fit_runs[config_text] = RunDirectory(run_path)
        fit_run = fit_runs[config_text]
    config_path = trial_directory / f"{trial.arm}.test.yaml"
    _run_subprocess("test", trial.resolve_test_config(fit_run), config_path, "--out", trial_directory)
    return TrialRuns(trial, RunDirectory(trial_directory), fit_run)


def _run_subprocess(command_name: str, config: Config, config_path: Path, *arguments: str | Path) -> str:
    """Write `config` to `config_path`, run a detinfuse command with it, and return the last line of its output.

    A separate process lets each arm launch its ranks, and releases all of its memory on exit.
    """
    write_output(config_path, to_yaml(config), _CONFIG_SIGNATURE)
    command = [sys.executable, "-m", "detinfuse.cli", command_name, "--config", config_path, *arguments]
    # The subprocess must import this copy of detinfuse, and nothing from the working directory.
    package_parent = str(Path(detinfuse.__file__).parents[1])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [package_parent, os.environ.get("PYTHONPATH")])),
        "PYTHONSAFEPATH": "1",
        AUTO_PRECISION_VARIABLE: json.dumps(get_auto_precision_override()),
    }
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment)
    if process.returncode:
        raise InputError(
            f"`detinfuse {command_name} --config {config_path}` exited with status {process.returncode}; its error is "
            "printed above. Repeat the `study` command to resume"
        )
    return process.stdout.strip().rpartition("\n")[2]


def _write_study_file(study: Study, trial_runs: Sequence[TrialRuns], study_directory: Path) -> None:
    """Write the manifest from which `Comparison.from_directory` reads the study."""
    test_paths = defaultdict(list)
    for trial, test_run, _ in trial_runs:
        test_paths[trial.arm].append(str(test_run.path.relative_to(study_directory)))
    manifest = {
        "arms": test_paths,
        "baseline": study.baseline,
        "by_paper": study.config.aggregate == "paper",
        "published": study.published_rows,
    }
    write_output(study_directory / STUDY_FILE, json.dumps(manifest, indent=2) + "\n", OUTPUT_SIGNATURES[STUDY_FILE])


def _write_tables(comparison: Comparison, study_directory: Path) -> None:
    tables = {"intervals": build_intervals_table(comparison), "table": build_arms_table(comparison)}
    for stem, table in tables.items():
        for name, text in ((f"{stem}.md", table.to_markdown()), (f"{stem}.csv", table.to_csv())):
            write_output(study_directory / name, text, OUTPUT_SIGNATURES[name])
