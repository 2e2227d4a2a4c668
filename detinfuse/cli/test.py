"""Generate answers for benchmarks or your own question table, and score them.

detinfuse test --benchmark custom=questions.csv --benchmark pope=data/eval/pope
detinfuse test --run runs/detector --benchmark boxes=labels

Without --config or --run, it tests the latest run under runs/, or the quickstart recipe if there is none. Repeating an
interrupted command resumes it.
"""

import argparse
from pathlib import Path

from detinfuse.cli.arguments import CommandParser
from detinfuse.config.sources import to_yaml
from detinfuse.training.test import load_test_config, test


def add_arguments(parser: CommandParser) -> None:
    parser.add_config_arguments(
        "model", "detection", "arbiter", "testing", "ov_coco", "trainer", "data_root", "workers", with_run=True
    )
    parser.add_argument(
        "--benchmark",
        action="append",
        metavar="NAME[=PATH]",
        help="a benchmark; to test several question tables, pass custom:LABEL=PATH for each",
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the output directory (default: inside the run, or under runs/)"
    )
    parser.add_argument("--print_config", action="store_true", help="print the resolved config and exit")


def execute_command(arguments: argparse.Namespace) -> None:
    if arguments.print_config:
        config, _ = load_test_config(arguments.config, arguments.run, arguments.benchmark, arguments.overrides)
        print(to_yaml(config), end="")
        return
    test(arguments.config, arguments.run, arguments.benchmark, arguments.out, arguments.overrides)
