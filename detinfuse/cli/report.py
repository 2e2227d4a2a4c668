"""Write an HTML report on a run or a study. It is one file that opens offline, with thumbnails of the images.

detinfuse report runs/table_8
"""

import argparse
from pathlib import Path

from detinfuse.cli.arguments import CommandParser
from detinfuse.tools.reporting.page import write_report


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument(
        "directory",
        nargs="?",
        type=Path,
        metavar="DIR",
        help="the directory of a study, a run or a test (default: the latest run under runs/)",
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="the output file (default: DIR/report.html)")


def execute_command(arguments: argparse.Namespace) -> None:
    print(write_report(arguments.directory, arguments.out))
