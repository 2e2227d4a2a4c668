"""Select a detector's score threshold on labelled training data, and write it to a config file.

detinfuse calibrate --train instances.json --out threshold.yaml
detinfuse fit --config smolvlm_ftbi.yaml --config threshold.yaml --train questions.csv

With box annotations, the threshold maximizes F1 at an IoU of 0.5. With a question table, it maximizes the accuracy of
the answers computed from the detections alone.
"""

import argparse
from pathlib import Path

from detinfuse.cli.arguments import CommandParser
from detinfuse.inference.config_loader import load_config
from detinfuse.tools.threshold_config import write_threshold_config
from detinfuse.utils.table import Table, format_number


def add_arguments(parser: CommandParser) -> None:
    parser.add_config_arguments("detection", with_run=True)
    parser.add_argument("--train", type=Path, required=True, metavar="PATH", help="box annotations or a question table")
    parser.add_argument(
        "--images", type=Path, metavar="DIR", help="the image directory, if it is not beside the annotations"
    )
    parser.add_argument(
        "--kind", choices=["objects", "texts"], default="objects", help="the detector to calibrate (default: objects)"
    )
    parser.add_argument(
        "--out", type=Path, default="threshold.yaml", metavar="FILE", help="the output file (default: threshold.yaml)"
    )


def execute_command(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.run, arguments.overrides)
    result = write_threshold_config(config.detection, arguments.kind, arguments.train, arguments.images, arguments.out)
    rows = []
    for threshold, score in result.scores.items():
        marker = " <" if threshold == result.best_threshold else ""
        rows.append([f"{threshold:.2f}", format_number(score) + marker])
    Table(["Threshold", result.metric], rows).print_table()
    print(f"{arguments.out}: threshold {result.best_threshold}")
