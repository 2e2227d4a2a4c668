"""Helpers that write and run study files, and read their tables and TensorBoard logs."""

import contextlib
import csv
import io
from pathlib import Path
from typing import NamedTuple

import yaml
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
from werkzeug.test import Client

from detinfuse.cli import run_command
from detinfuse.config.sources import to_yaml


def read_csv_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def write_study(recipe, **fields):
    """Write `study.yaml` in the working directory, and return its name."""
    Path("study.yaml").write_text(yaml.safe_dump({"recipe": str(recipe), **fields}, sort_keys=False))
    return "study.yaml"


def run_in_process(command_name, config, config_path, *arguments):
    """Replace the study's subprocess, which would spend most of its time on imports."""
    config_path.parent.mkdir(parents=True, exist_ok=True)
    config_path.write_text(to_yaml(config))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run_command([command_name, "--config", str(config_path), *map(str, arguments)])
    return output.getvalue().strip().rpartition("\n")[2]


def _load_events(log_directory):
    multiplexer = EventMultiplexer().AddRunsFromDirectory(str(log_directory))
    return multiplexer.Reload()


def read_scalars(log_directory):
    """Return the last value of each scalar by tag, for each run that TensorBoard finds under `log_directory`."""
    multiplexer = _load_events(log_directory)
    tags_by_run = multiplexer.PluginRunToTagToContent("scalars")
    return {
        run: {tag: multiplexer.Tensors(run, tag)[-1].tensor_proto.float_val[0] for tag in tags_by_run.get(run, ())}
        for run in multiplexer.Runs()
    }


class HParamsTab(NamedTuple):
    """`column_types` maps a hyperparameter to FLOAT64, BOOL or STRING. `rows` has their values and the metrics."""

    column_types: dict
    rows: dict


def read_hparams_tab(log_directory):
    """Return what TensorBoard's own backend sends to its HParams tab."""
    data_provider = MultiplexerDataProvider(_load_events(log_directory), str(log_directory))
    applications = HParamsPlugin(TBContext(data_provider=data_provider)).get_plugin_apps()
    experiment = Client(applications["/experiment"]).post(json={}).json
    request = {"allowedStatuses": ["STATUS_UNKNOWN", "STATUS_SUCCESS"], "sliceSize": 100}
    groups = Client(applications["/session_groups"]).post(json=request).json["sessionGroups"]
    return HParamsTab(
        {column["name"]: column["type"].removeprefix("DATA_TYPE_") for column in experiment["hparamInfos"]},
        {
            group["name"]: group["hparams"] | {value["name"]["tag"]: value["value"] for value in group["metricValues"]}
            for group in groups
        },
    )
