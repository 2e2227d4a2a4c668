"""Score a prediction file, in detinfuse's or LLaVA's format, with the benchmark's official metric.

detinfuse score pope=data/eval/pope --predictions answers.jsonl
detinfuse score mm_vet=data/eval/mm-vet --run DIR --testing.judge.url URL --testing.judge.model NAME
detinfuse score vqav2 --run DIR --server_score 79.0

It needs no images and no model.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from detinfuse.benchmarks import BOX_BENCHMARKS, BenchmarkSpec
from detinfuse.benchmarks.aggregate import summarize_results
from detinfuse.cli.arguments import CommandParser
from detinfuse.config.sources import make_overrides
from detinfuse.inference.config_loader import resolve_config
from detinfuse.inference.result_tables import build_details_table, build_score_table
from detinfuse.tools.score import record_server_score, rescore_test, score_box_file, score_prediction_file
from detinfuse.utils import InputError


def add_arguments(parser: CommandParser) -> None:
    parser.allow_overrides(
        "testing.benchmark_classes",
        "testing.judge",
        "testing.limit",
        "testing.seed_video",
        "testing.textvqa_ocr_line",
        "ov_coco",
    )
    parser.add_argument("benchmark", metavar="NAME[=PATH]", help="PATH is the file or directory of the annotations")
    source_group = parser.add_mutually_exclusive_group(required=True)
    source_group.add_argument(
        "--predictions", type=Path, metavar="FILE", help="the prediction file, plain or gzipped, in any order"
    )
    source_group.add_argument(
        "--run", type=Path, metavar="DIR", help="a test directory: score its predictions, and update its scores.json"
    )
    parser.add_argument("--server_score", type=float, metavar="SCORE", help="record a test server's score in --run")
    parser.add_argument("--grades", metavar="FILE", help="a file of MM-Vet grades, used instead of a judge model")
    parser.add_argument("--submission", type=Path, metavar="DIR", help="write the test server's submission file to DIR")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def execute_command(arguments: argparse.Namespace) -> None:
    spec = BenchmarkSpec.from_string(arguments.benchmark)
    results = _compute_results(arguments, spec)
    if arguments.json:
        print(json.dumps(results[spec.label]))
        return
    details_table = build_details_table(results[spec.label])
    if details_table.rows:
        details_table.print_table()
    build_score_table(results, summarize_results(results) if arguments.run else None).print_table()


def _compute_results(arguments: argparse.Namespace, spec: BenchmarkSpec) -> dict[str, Any]:
    """Return the results by benchmark label. With `--run`, they include the test's other benchmarks."""
    has_server_score = arguments.server_score is not None
    is_box_benchmark = spec.name in BOX_BENCHMARKS
    if is_box_benchmark and (arguments.run or arguments.submission or arguments.grades or has_server_score):
        raise InputError(
            f"{spec.name} has no judge and no test server. "
            "It accepts only --predictions, in detinfuse's format or as COCO results"
        )
    if has_server_score:
        if not arguments.run:
            raise InputError("--server_score is recorded in a test directory. Pass that directory as --run DIR")
        return record_server_score(arguments.run, spec.label, arguments.server_score)

    overrides = arguments.overrides
    if arguments.grades:
        overrides = overrides | {"testing.judge.grades": arguments.grades}
    config = resolve_config([make_overrides(overrides)])
    if is_box_benchmark:
        return {spec.label: score_box_file(spec, config, arguments.predictions)}
    if arguments.run:
        return rescore_test(arguments.run, spec, config.testing, arguments.submission)
    return {spec.label: score_prediction_file(spec, config.testing, arguments.predictions, arguments.submission).result}
