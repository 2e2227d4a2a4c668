"""A study's TensorBoard logs: one run per trial, with the tables' scores and the settings in which the arms differ.

TensorBoard shows every directory that has a file with "tfevents" in its name. The event files that the study's `fit`
and `test` commands wrote are therefore archived, by renaming them, so that no trial appears twice.
"""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from detinfuse.benchmarks.score_files import build_score_metrics
from detinfuse.config.sources import read_yaml
from detinfuse.inference.effective_settings import (
    UNUSED,
    Settings,
    collect_effective_settings,
    select_differing_settings,
    to_hyperparameters,
)
from detinfuse.runs.directory import RunDirectory
from detinfuse.tools.studies.comparison import Comparison
from detinfuse.tools.studies.results import OVERALL
from detinfuse.tools.studies.study import TrialRuns

EVENT_FILE_PREFIX = "events.out.tfevents."
ARCHIVED_FILE_PREFIX = "events.out.archived."
# The study writes the scores and settings itself, since a test's own scores may include training images. Earlier
# releases logged a score on Table 4's bounds as `val/aggregate`.
OMITTED_TAGS = re.compile(r"(test/|_hparams_/|val/aggregate).*|epoch", re.DOTALL)


def write_tensorboard_logs(study_directory: Path, trial_runs: Sequence[TrialRuns], comparison: Comparison) -> None:
    """Replace the logs in `tensorboard/ARM-seedN` under `study_directory`, including those of removed arms."""
    log_directory = study_directory / "tensorboard"
    for event_path in log_directory.glob(f"*-seed[0-9]*/**/{EVENT_FILE_PREFIX}*"):
        event_path.unlink()
    for test_path in study_directory.glob("arms/*/seed[0-9]*"):
        _archive_event_files(RunDirectory(test_path))
    working_directory = Path.cwd()
    is_in_working_directory = study_directory.is_relative_to(working_directory)
    study_name = study_directory.relative_to(working_directory) if is_in_working_directory else study_directory

    all_settings = select_differing_settings(list(map(_collect_trial_settings, trial_runs)))
    for (trial, test_run, fit_run), settings in zip(trial_runs, all_settings, strict=True):
        if fit_run and fit_run.read_parts()["fit"].get("for_study"):
            _archive_event_files(fit_run)
        # The HParams tab shows the runs with one `trial_id` as one row, with the mean of their metrics.
        summaries = [
            hparams_pb({"arm": trial.arm} | to_hyperparameters(settings), trial_id=f"{study_name}/{trial.arm}")
        ]
        metrics = _build_trial_metrics(comparison, trial.arm, test_run)
        summaries += [Summary(value=[Summary.Value(tag=tag, simple_value=value)]) for tag, value in metrics.items()]
        with closing(EventFileWriter(str(log_directory / f"{trial.arm}-seed{trial.seed}"))) as writer:
            for run in filter(None, (fit_run, test_run)):
                for event in _iter_events(run):
                    writer.add_event(event)
            for summary in summaries:
                writer.add_event(Event(wall_time=time.time(), summary=summary))


def _archive_event_files(run: RunDirectory) -> None:
    for path in list(run.path.glob(f"tensorboard/**/{EVENT_FILE_PREFIX}*")):
        path.rename(path.with_name(ARCHIVED_FILE_PREFIX + path.name.removeprefix(EVENT_FILE_PREFIX)))


def _iter_events(run: RunDirectory) -> Iterator[Event]:
    """Yield the summaries that `run` logged, except `OMITTED_TAGS`. A first stage's tags end in /pretraining."""
    for directory, tag_suffix in (("tensorboard/pretraining", "/pretraining"), ("tensorboard", "")):
        # An archived file is older than any other, and its name sorts first.
        for path in sorted((run.path / directory).glob("events.out.*")):
            for event in LegacyEventFileLoader(str(path)).Load():
                values = event.summary.value
                if values and not OMITTED_TAGS.fullmatch(values[0].tag):
                    for value in values:
                        value.tag += tag_suffix
                    yield event


def _collect_trial_settings(runs: TrialRuns) -> Settings:
    """Return the effective settings of the trial's saved configs, in which paths and revisions are resolved."""
    settings = collect_effective_settings(read_yaml(runs.test_run.get_test_config_path()).values)
    fit_config = runs.trial.fit_config
    if fit_config and fit_config.run_key in settings:
        # The test loads the trial's own run, whose path is a result and not a setting.
        settings[fit_config.run_key] = fit_config.model.adapter
    return settings | {"seed": UNUSED}


def _build_trial_metrics(comparison: Comparison, arm: str, test_run: RunDirectory) -> dict[str, float]:
    """Return the scores of one of the arm's tests as the tables have them, and the arm's aggregate, by tag."""
    metrics = {}
    for label, seed_results in comparison.arms[arm].items():
        [result] = (result for result in seed_results if result.test.path == test_run.path)
        if OVERALL in result.scores:
            metrics[f"score/{label}"] = result.scores[OVERALL]
            if not result.excluded_images:
                # These include breakdowns that have no intervals, such as MM-Vet's capabilities.
                metrics |= build_score_metrics("test", {label: result.summary})
        for category, score in result.scores.items():
            metrics[f"test/{label}" if category == OVERALL else f"test/{label}/{category}"] = score
    if aggregate := comparison.compute_aggregate(arm):
        metrics["aggregate_partial" if aggregate.partial else "aggregate"] = aggregate.score
    if (table_4_score := comparison.compute_table_4_score(arm)) is not None:
        metrics["table_4_score"] = table_4_score
    return metrics
