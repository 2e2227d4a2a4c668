"""Time each feature through the command line and through Python, on a small and on a large input.

    python speed/interfaces.py annotations commands
    python speed/interfaces.py inference adapters --run RUN --table TABLE

`annotations` runs no model, and `commands` a tiny random one, so they measure the overhead of detinfuse itself.
`inference` asks RUN about the images of the question table TABLE, and `adapters` trains SmolVLM-256M on its questions.
Each time is that of one process, including its startup. Both interfaces start from the same cache contents.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any, NamedTuple

import synthetic_annotations
import synthetic_mix
from measurement import measure_detinfuse, measure_process, read_jsonl, write_jsonl, write_tiny_llava
from synthetic_annotations import write_images

from detinfuse.data.examples import MAX_IMAGES
from detinfuse.utils.table import Table

HEADER = ["Workload", "Images", "Command, s", "Python, s", "Command, GB", "Python, GB"]
TEMPLATE_QUESTION = "How many dogs are in the image?"
FREE_QUESTION = "Would you say that the people here outnumber the cars?"
SCHEMA = {
    "type": "object",
    "properties": {"dog_count": {"type": "integer", "minimum": 0, "maximum": 99}, "setting": {"enum": ["in", "out"]}},
    "required": ["dog_count", "setting"],
}
# The tiny model's random answers would otherwise run to the default limit. It leaves room for `SCHEMA`.
TINY_ANSWER_TOKENS = 48


class Workload(NamedTuple):
    """One job in both interfaces.

    Args:
        arguments: Those of the command.
        statement: Python code that does the same job after `import detinfuse`, or "" if only the command can.
    """

    title: str
    image_count: int
    arguments: Sequence[object]
    statement: str = ""


def format_flags(settings: Mapping[str, Any]) -> list[str]:
    return [argument for name, value in settings.items() for argument in (f"--{name}", json.dumps(value).strip('"'))]


def measure_workload(workload: Workload, cache_directory: Path) -> list[str]:
    """Return a table row. Python gets a copy of `cache_directory`, and the command keeps its entries there."""
    python_cells = ["", ""]
    if workload.statement:
        with tempfile.TemporaryDirectory() as cache_copy:
            shutil.copytree(cache_directory, cache_copy, copy_function=os.link, dirs_exist_ok=True)
            command = [sys.executable, "-c", f"import detinfuse; {workload.statement}"]
            python = measure_process(command, Path(cache_copy))
        python_cells = [f"{python.seconds:.1f}", f"{python.peak_gb:.2f}"]
    cli = measure_detinfuse(*workload.arguments, cache_directory=cache_directory)
    time_cells = [f"{cli.seconds:.1f}", python_cells[0]]
    return [workload.title, f"{workload.image_count:,}", *time_cells, f"{cli.peak_gb:.2f}", python_cells[1]]


def iter_annotation_workloads(directory: Path, options: argparse.Namespace) -> Iterator[Workload]:
    for image_count in (50, 5000):
        data_directory = directory / str(image_count)
        image_directory = write_images(data_directory / "images", image_count)
        detect_arguments = ["detect", image_directory, *synthetic_annotations.DETECTOR_FLAGS]
        yield Workload("detect, with a detector that computes nothing", image_count, detect_arguments)
        paths = {
            "COCO": data_directory / "coco.json",
            "YOLO": directory / f"yolo{image_count}",
            "LabelMe": image_directory,
        }
        for name, path in paths.items():
            flags = ["--out", path, "--format", name.lower()]
            yield Workload(f"detect --out, {name}", image_count, [*detect_arguments, *flags])
        paths["CVAT"] = synthetic_annotations.write_cvat_annotations(data_directory / "cvat.xml", image_count)
        paths["Label Studio"] = synthetic_annotations.write_label_studio_annotations(
            data_directory / "tasks.json", image_count
        )
        for name, path in paths.items():
            arguments = ["prepare", "--boxes", path, "--out", directory / f"{name}{image_count}"]
            yield Workload(f"prepare --boxes, {name}", image_count, arguments)


def iter_ask_workloads(run: Path, image_paths: Sequence[Path], settings: Mapping[str, Any]) -> Iterator[Workload]:
    """Yield three kinds of question on each image. Only the first workload finds the images uncached."""
    names = list(map(str, image_paths))
    schema_path = write_jsonl(Path("schema.json"), [SCHEMA])
    assistant = f"detinfuse.Assistant.from_run({str(run)!r}, {settings!r})"
    cases = [
        ("ask, a free wording, uncached images", FREE_QUESTION, ["--short"], "short=True"),
        ("ask --no-disagreement, a template", TEMPLATE_QUESTION, ["--no-disagreement"], "disagreement=False"),
        ("ask --schema", "Describe the scene.", ["--schema", schema_path], f"schema={SCHEMA!r}"),
    ]
    for title, question, flags, keyword_arguments in cases:
        arguments = ["ask", *names, question, *flags, "--run", run, *format_flags(settings)]
        statement = f"list({assistant}.ask_many({names!r}, {question!r}, {keyword_arguments}))"
        yield Workload(title, len(names), arguments, statement)
    if len(names) <= MAX_IMAGES:
        question = "Which of these looks the most crowded with people?"
        arguments = ["ask", *names, question, "--together", "--short", "--run", run, *format_flags(settings)]
        yield Workload("ask --together", len(names), arguments, f"{assistant}.ask({names!r}, {question!r}, short=True)")


def build_fit_workload(title: str, recipe: str, table_path: Path, settings: Mapping[str, Any], run: Path) -> Workload:
    image_count = len({row["image"] for row in read_jsonl(table_path)})
    arguments = ["fit", "--config", recipe, "--train", table_path, "--out", run, *format_flags(settings)]
    statement = f"detinfuse.fit({recipe!r}, {str(table_path)!r}, {f'{run}_python'!r}, {settings!r})"
    return Workload(title, image_count, arguments, statement)


def iter_command_workloads(directory: Path, options: argparse.Namespace) -> Iterator[Workload]:
    model_flags = [*write_tiny_llava(directory), *synthetic_mix.DETECTOR_FLAGS]
    model_settings = {
        str(flag)[2:]: str(value) for flag, value in zip(model_flags[::2], model_flags[1::2], strict=True)
    }
    for image_count in (25, 500):
        image_paths = sorted(write_images(directory / f"images{image_count}", image_count).iterdir())
        rows = [
            {"image": str(path), "question": question, "answer": answer}
            for path in image_paths
            for question, answer in ((TEMPLATE_QUESTION, "3"), (FREE_QUESTION, "No"), ("Is it day?", "Yes"))
        ]
        split_index = len(rows) // 5 * 4
        train_path = write_jsonl(directory / f"train{image_count}.jsonl", rows[:split_index])
        benchmark = f"custom={write_jsonl(directory / f'test{image_count}.jsonl', rows[split_index:])}"
        run = directory / f"run{image_count}"
        settings = model_settings | {
            "training.epochs": 1,
            "training.evidence_examples": image_count,
            "training.validation": [benchmark],
            "testing.max_new_tokens": 2,
        }
        yield build_fit_workload("fit, with evidence and an arbiter", "smolvlm_best", train_path, settings, run)
        test_count = image_count // 5
        yield Workload(
            "validate", test_count, ["validate", "--run", run], f"detinfuse.validate(run={f'{run}_python'!r})"
        )
        statement = f"detinfuse.test(run={f'{run}_python'!r}, benchmarks={benchmark!r})"
        yield Workload("test", test_count, ["test", "--run", run, "--benchmark", benchmark], statement)
        yield Workload("report", test_count, ["report", run])
        yield Workload("export", image_count, ["export", "--run", run, "--out", directory / f"export{image_count}"])
        inbox_paths = sorted(write_images(directory / f"inbox{image_count}", 2 * image_count).iterdir())
        yield from iter_ask_workloads(run, inbox_paths, {"testing.max_new_tokens": TINY_ANSWER_TOKENS})


def group_rows_by_image(table_path: Path) -> dict[Path, list[dict[str, Any]]]:
    """Return the rows of a JSON Lines question table, with absolute image paths."""
    rows_by_image: dict[Path, list[dict[str, Any]]] = {}
    for row in read_jsonl(table_path):
        image_path = table_path.parent / row["image"]
        rows_by_image.setdefault(image_path, []).append(row | {"image": str(image_path)})
    return rows_by_image


def iter_inference_workloads(directory: Path, options: argparse.Namespace) -> Iterator[Workload]:
    image_paths = list(group_rows_by_image(options.table))
    yield from iter_ask_workloads(options.run, image_paths[:2], {})
    yield from iter_ask_workloads(options.run, image_paths[2 : 2 + MAX_IMAGES], {})


def iter_adapter_workloads(directory: Path, options: argparse.Namespace) -> Iterator[Workload]:
    image_rows = list(group_rows_by_image(options.table).values())
    variants: dict[str, dict[str, Any]] = {
        "uncached images": {},
        "LoRA": {},
        "DoRA": {"model.lora.use_dora": True},
        "nf4": {"model.quantization": "nf4"},
        "int8": {"model.quantization": "int8"},
    }
    for size, rows_by_image in (("small", image_rows[:1]), ("large", image_rows[1:9])):
        table_path = write_jsonl(directory / f"{size}.jsonl", [row for rows in rows_by_image for row in rows])
        for index, (name, settings) in enumerate(variants.items()):
            settings = settings | {"training.epochs": 1}
            workload = build_fit_workload(f"fit, {name}", "smolvlm_ftbi", table_path, settings, Path(f"{size}{index}"))
            # The later variants run the same code in both interfaces.
            yield workload._replace(statement="") if index else workload


SUITES = {
    "annotations": iter_annotation_workloads,
    "commands": iter_command_workloads,
    "inference": iter_inference_workloads,
    "adapters": iter_adapter_workloads,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="+", choices=list(SUITES))
    parser.add_argument("--run", type=lambda name: Path(name).absolute(), help="a run of smolvlm_best.yaml")
    parser.add_argument("--table", type=lambda name: Path(name).absolute(), help="JSON Lines, on at least ten images")
    options = parser.parse_args()
    if "inference" in options.suites and not options.run:
        parser.error("the suite inference needs --run")
    if {"inference", "adapters"} & set(options.suites) and not options.table:
        parser.error("the suites inference and adapters need --table")
    table_rows = []
    for suite in options.suites:
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            cache_directory = Path(directory, "cache")
            cache_directory.mkdir()
            for workload in SUITES[suite](Path(directory), options):
                table_rows.append(measure_workload(workload, cache_directory))
                print(" | ".join(table_rows[-1]), file=sys.stderr)
    print(Table(HEADER, table_rows).to_markdown())


if __name__ == "__main__":
    main()
