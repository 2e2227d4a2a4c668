"""Train and test several configurations (arms), and compare them in one table.

detinfuse study --config table_8.yaml

Overrides apply to every arm, and an arm's `settings` take precedence over them. Repeating the command skips the
finished arms.
"""

import argparse
import logging
from pathlib import Path

from detinfuse.cli.arguments import CommandParser
from detinfuse.config.sources import make_overrides, to_yaml
from detinfuse.tools.studies.runner import run_study
from detinfuse.tools.studies.study import Study
from detinfuse.tools.studies.tables import build_arms_table, build_intervals_table

logger = logging.getLogger(__name__)


def add_arguments(parser: CommandParser) -> None:
    parser.allow_overrides()
    parser.add_argument("--config", required=True, metavar="STUDY", help="a YAML file or the name of a shipped study")
    parser.add_argument("--train", action="append", metavar="PATH", help="training data for every arm")
    parser.add_argument("--benchmark", action="append", metavar="NAME[=PATH]", help="a benchmark for every arm")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="the output directory (default: runs/STUDY, whose arms reuse matching runs under runs/)",
    )
    parser.add_argument("--print_config", action="store_true", help="print every arm's resolved config and exit")


def execute_command(arguments: argparse.Namespace) -> None:
    overrides = {}
    if arguments.train:
        overrides["training.data"] = arguments.train
    if arguments.benchmark:
        overrides["testing.benchmarks"] = arguments.benchmark
    study = Study(arguments.config, [make_overrides(overrides | arguments.overrides)])
    if arguments.print_config:
        for trial in study.trials:
            print(f"--- # {trial.arm}, seed {trial.seed}\n{to_yaml(trial.fit_config or trial.test_config)}", end="")
        return
    study_directory, comparison = run_study(study, arguments.out)
    build_intervals_table(comparison).print_table()
    build_arms_table(comparison, for_display=True).print_table()
    logger.info(f"Saved {study_directory}. `detinfuse report {study_directory}` writes an HTML report.")
