"""Score a checkpoint on training.validation, or a detector's checkpoint on its held-out images.

detinfuse validate --run runs/mine
detinfuse validate --ckpt_path runs/mine/checkpoints/training.ckpt --training.validation '[custom=held_out.csv]'

With --run, the checkpoint is the one whose weights the run keeps, or --ckpt_path last or best. With only --config, the
weights before training are scored.
"""

import argparse
from pathlib import Path

from detinfuse.cli.arguments import CommandParser
from detinfuse.training.validate import validate


def add_arguments(parser: CommandParser) -> None:
    parser.add_config_arguments("ckpt_path", "training.validation", "detection", "testing", "trainer", with_run=True)
    parser.add_argument("--train", action="append", metavar="PATH", help="the training data, as in `fit`")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the output directory (default: inside the run, or under runs/)"
    )


def execute_command(arguments: argparse.Namespace) -> None:
    validate(arguments.config, arguments.run, arguments.train, arguments.out, arguments.overrides)
