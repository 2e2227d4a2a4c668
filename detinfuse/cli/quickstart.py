"""Train and test on a few sample images, and print the answers with and without detections."""

import argparse

from detinfuse.cli.arguments import CommandParser
from detinfuse.tools.quickstart import run_quickstart
from detinfuse.utils.table import Table


def add_arguments(parser: CommandParser) -> None:
    parser.allow_overrides("trainer")


def execute_command(arguments: argparse.Namespace) -> None:
    answers = run_quickstart(arguments.overrides)
    detection_texts = {answer.image: answer.detection_text for answer in answers}
    for image, detection_text in detection_texts.items():
        print(f"{image}: {detection_text or 'nothing is detected.'}")
    rows = [
        [answer.image, answer.question, answer.reference, answer.without_detections, answer.with_detections]
        for answer in answers
    ]
    Table(["Image", "Question", "Expected", "Without detections", "With detections"], rows).print_table()
    print("This is a demonstration, not a measurement: a 256M model, a few steps, and model-labelled questions.")
