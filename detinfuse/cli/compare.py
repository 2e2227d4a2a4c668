"""Compare a trained run with the untrained model, the detector alone and a text-only baseline.

detinfuse compare --run runs/mine --benchmark custom=test.csv
"""

import argparse
from pathlib import Path

from detinfuse.cli.arguments import CommandParser
from detinfuse.tools.compare import compare_run
from detinfuse.utils import escape_control_characters


def add_arguments(parser: CommandParser) -> None:
    parser.allow_overrides("model.precision", "detection", "testing")
    parser.add_argument("--run", type=Path, metavar="DIR", help="the trained run (default: the latest under runs/)")
    parser.add_argument(
        "--benchmark", action="append", metavar="NAME[=PATH]", help="a benchmark with images not used in training"
    )


def execute_command(arguments: argparse.Namespace) -> None:
    for verdict in compare_run(arguments.run, arguments.benchmark, arguments.overrides):
        if verdict.table:
            verdict.table.print_table()
        print(escape_control_characters(verdict.text))
