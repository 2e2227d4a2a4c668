"""Run the detectors on images, cache the results, and print the detection text that a prompt would contain.

detinfuse detect image.jpg --draw drawings
detinfuse detect images --out labels.json
torchrun --nproc-per-node 8 run.py detect data/llava_v1_5_mix665k.json --config ftbi_7b.yaml > /dev/null

Under torchrun, the images are sharded across the ranks.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from detinfuse.cli.arguments import CommandParser
from detinfuse.data.annotations.writing import WRITERS
from detinfuse.data.detections import Detections
from detinfuse.inference.config_loader import load_config
from detinfuse.models.prompts.prompt import Prompt
from detinfuse.tools.detect import detect_images
from detinfuse.utils import InputError, escape_control_characters


def add_arguments(parser: CommandParser) -> None:
    parser.add_config_arguments("detection", with_run=True)
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="an image, a directory, or a training data file")
    parser.add_argument(
        "--question", default="", help="the question from which the evidence and an open-set detector's phrases derive"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object per image")
    parser.add_argument("--draw", type=Path, metavar="DIR", help="save a copy of each image with its boxes in DIR")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="save the objects' boxes as annotations: COCO for FILE.json, and YOLO for FILE.yaml or a directory",
    )
    parser.add_argument("--format", choices=list(WRITERS), help="the format of --out; labelme needs a directory")


def execute_command(arguments: argparse.Namespace) -> None:
    if arguments.format and not arguments.out:
        raise InputError(f"--format {arguments.format} needs --out")
    config = load_config(arguments.config, arguments.run, arguments.overrides)
    results = detect_images(
        config, arguments.images, arguments.question, arguments.draw, arguments.out, arguments.format
    )
    for image_path, prompt in results:
        if arguments.json:
            print(json.dumps(_build_record(image_path, prompt, with_evidence=config.detection.evidence)))
        else:
            print(escape_control_characters(_format_detections(image_path, prompt)))


def _build_record(image_path: str, prompt: Prompt, with_evidence: bool) -> dict[str, Any]:
    record: dict[str, Any] = {"image": image_path}
    for kind in ("objects", "texts"):
        record[kind] = prompt.detections.get(kind, Detections()).as_records_with_descriptors()
    record["prompt"] = prompt.detection_text
    if with_evidence:
        record["evidence"] = prompt.last_evidence
    return record


def _format_detections(image_path: str, prompt: Prompt) -> str:
    box_count = sum(map(len, prompt.detections.values()))
    lines = [image_path, prompt.detection_text or f"{box_count} detections."]
    if prompt.last_evidence:
        lines.append(prompt.last_evidence)
    return "\n".join(lines)
