"""Fine-tune a vision-language model or a detector, and print the run directory.

detinfuse fit --config smolvlm_ftbi.yaml --train questions.csv
detinfuse fit --config own_detector.yaml --train labels

Repeating an interrupted command resumes it from the last checkpoint. --ckpt_path FILE continues from any checkpoint,
for example for more epochs.
"""

import argparse
from pathlib import Path

from detinfuse.cli.arguments import CommandParser
from detinfuse.config.sources import to_yaml
from detinfuse.training.fit import fit, load_fit_config
from detinfuse.utils import is_first_rank


def add_arguments(parser: CommandParser) -> None:
    parser.add_config_arguments()
    parser.add_argument(
        "--train",
        action="append",
        metavar="PATH",
        help="training data: a question table or conversations, or box annotations for a detector",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run directory (default: a new one under runs/)")
    parser.add_argument(
        "--reuse",
        type=Path,
        metavar="DIR",
        help="reuse a run in DIR that has the same training settings and data, or create one there",
    )
    parser.add_argument("--print_config", action="store_true", help="print the resolved config and exit")


def execute_command(arguments: argparse.Namespace) -> None:
    if arguments.print_config:
        print(to_yaml(load_fit_config(arguments.config, arguments.train, arguments.overrides)), end="")
        return
    run = fit(arguments.config, arguments.train, arguments.out, arguments.overrides, arguments.reuse)
    if is_first_rank() and run.path.exists():
        print(run.path)
