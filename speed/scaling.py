"""Measure command latency, and how time and memory grow with the size of the input.

    python speed/scaling.py [latency] [ask] [images] [score] [cache] [mix]

`latency` and `ask` run SmolVLM and DETR. The other suites use a tiny random model or none, so that they measure the
overhead of detinfuse itself. `cache` and `mix` write several GB of temporary files.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import synthetic_mix
from measurement import (
    Measurement,
    measure_detinfuse,
    read_manifest_entry,
    sum_compute_seconds,
    write_jsonl,
    write_tiny_llava,
)
from synthetic_annotations import write_images, write_random_image

from detinfuse.utils.cache import DiskCache, compute_fingerprint
from detinfuse.utils.table import Table

HEADER = ["Workload", "Seconds", "Peak GB"]
CACHE_OPERATION_COUNT = 10_000
VQAV2_QUESTION_COUNT = 450_000
# A Lightning callback that prints the memory of the training process and its DataLoader workers in GB. The
# proportional set size counts shared pages once.
MEMORY_PROBE_SOURCE = """
import lightning, psutil

class MemoryProbe(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 30:
            processes = [psutil.Process(), *psutil.Process().children()]
            print(f"{sum(process.memory_full_info().pss for process in processes) / 1e9:.2f}")
"""

TableRows = Iterator[list[str]]


def format_row(title: str, measurement: Measurement) -> list[str]:
    return [title, f"{measurement.seconds:.2f}", f"{measurement.peak_gb:.2f}"]


def measure_command_latency(directory: Path) -> TableRows:
    image_path = write_random_image(directory / "image.jpg", seed=0, size=640)
    yield format_row("--help", measure_detinfuse("--help"))
    yield format_row("detect, uncached image", measure_detinfuse("detect", image_path))
    yield format_row("detect, cached image", measure_detinfuse("detect", image_path))
    # The first question fills the vision feature cache.
    measure_detinfuse("ask", image_path, "Is this the first question?", "--short")
    yield format_row("ask, cached image", measure_detinfuse("ask", image_path, "Is this a later question?", "--short"))


def measure_batch_inference(directory: Path) -> TableRows:
    flags_by_model = {
        "SmolVLM-256M": [],
        "SmolVLM-500M": ["--model.name", "HuggingFaceTB/SmolVLM-500M-Instruct"],
        "SmolVLM-256M with tiles": ["--model.tiles", 2],
    }
    for image_count in (1, 10):
        image_directory = directory / f"images_{image_count}"
        for index in range(image_count):
            write_random_image(image_directory / f"{index}.jpg", seed=index, size=640)
        arguments = ["ask", image_directory, "Is it red?", "How many dots are there?", "--short"]
        for model, flags in flags_by_model.items():
            measurement = measure_detinfuse(*arguments, *flags, cache_directory=Path(tempfile.mkdtemp(dir=directory)))
            yield format_row(f"ask, {model}, {image_count} uncached images", measurement)


def measure_image_scaling(directory: Path) -> TableRows:
    model_flags = ["--config", "smolvlm_tfi", *write_tiny_llava(directory), *synthetic_mix.DETECTOR_FLAGS]
    for image_count in (200, 2000):
        data_directory = directory / str(image_count)
        write_images(data_directory / "images", image_count)
        rows = []
        for index in range(4 * image_count):
            question = f"Is there a {synthetic_mix.WORDS[index % 7]}?"
            rows.append({"image": f"images/{index // 4}.jpg", "question": question, "answer": "no"})
        table_path = write_jsonl(data_directory / "table.jsonl", rows)

        run_directory = data_directory / "run"
        test_flags = ["--benchmark", f"custom={table_path}", "--testing.max_new_tokens", 2, "--out", run_directory]
        measurement = measure_detinfuse("test", *model_flags, *test_flags)
        seconds = sum_compute_seconds(read_manifest_entry(run_directory, "test"))
        yield format_row(f"test, {image_count:,} images, excluding startup", measurement._replace(seconds=seconds))

        measurement = measure_detinfuse("detect", data_directory / "images", *synthetic_mix.DETECTOR_FLAGS)
        yield format_row(f"detect, {image_count:,} cached images", measurement)


def measure_scoring(directory: Path) -> TableRows:
    rng = random.Random(0)
    question_ids = range(VQAV2_QUESTION_COUNT)
    # The annotations are streamed, because this process's memory would count towards the measured peak.
    with (directory / "v2_mscoco_val2014_annotations.json").open("w") as file:
        file.write('{"annotations": [')
        for question_id in question_ids:
            texts = [f"{rng.choice(synthetic_mix.WORDS)} {question_id % 5000}" for _ in range(10)]
            answers = [
                {"answer": text, "answer_confidence": "yes", "answer_id": index} for index, text in enumerate(texts)
            ]
            if question_id:
                file.write(",")
            file.write(json.dumps({"question_id": question_id, "answer_type": "other", "answers": answers}))
        file.write("]}")
    questions = (
        {"question_id": index, "image_id": index // 5, "question": f"What is in picture {index}?"}
        for index in question_ids
    )
    write_jsonl(directory / "v2_OpenEnded_mscoco_val2014_questions.json", [{"questions": list(questions)}])
    predictions_path = write_jsonl(
        directory / "answers.jsonl", [{"question_id": index, "text": f"Red {index % 5000}."} for index in question_ids]
    )
    measurement = measure_detinfuse("score", f"vqav2={directory}", "--predictions", predictions_path)
    yield format_row(f"score vqav2, {VQAV2_QUESTION_COUNT:,} answers", measurement)


def measure_cache_scaling(directory: Path) -> TableRows:
    """Time the cache that `DETINFUSE_CACHE` selects, which `main` places under `directory`."""
    cache = DiskCache("detections")
    content = synthetic_mix.DETECTIONS.to_bytes()
    entry_count = 0
    for target_count in (10_000, 1_000_000):
        start_time = time.perf_counter()
        for index in range(entry_count, target_count):
            cache.put(compute_fingerprint(index), content)
        write_seconds = (time.perf_counter() - start_time) * CACHE_OPERATION_COUNT / (target_count - entry_count)
        entry_count = target_count
        yield [f"{CACHE_OPERATION_COUNT:,} writes, up to {entry_count:,} entries", f"{write_seconds:.2f}", ""]

        start_time = time.perf_counter()
        for index in random.Random(0).sample(range(entry_count), CACHE_OPERATION_COUNT):
            assert cache.get(compute_fingerprint(index)) == content
        read_seconds = time.perf_counter() - start_time
        yield [f"{CACHE_OPERATION_COUNT:,} reads, at {entry_count:,} entries", f"{read_seconds:.2f}", ""]
    yield format_row(f"store, at {entry_count:,} entries", measure_detinfuse("store"))


def measure_mix_startup(directory: Path) -> TableRows:
    """Time `fit` through its first step, on as many records and images as LLaVA's instruction mix has."""
    mix_path = directory / "mix.json"
    image_names = set()
    with mix_path.open("w") as file:
        for index, record in enumerate(synthetic_mix.generate_records()):
            file.write(("," if index else "[") + json.dumps(record, indent=2))
            if "image" in record:
                image_names.add(record["image"])
        file.write("]")
    for index, name in enumerate(sorted(image_names)):
        write_random_image(directory / name, seed=index, size=8)

    arguments = ["fit", "--config", "smolvlm_ftbi", "--train", mix_path]
    arguments += [*write_tiny_llava(directory), *synthetic_mix.DETECTOR_FLAGS]
    title = f"fit, one step, {synthetic_mix.RECORD_COUNT:,} records on {len(image_names):,} images"
    for cache_state in ("cold", "warm"):
        measurement = measure_detinfuse(*arguments, "--trainer.max_steps", 1, "--out", directory / cache_state)
        yield format_row(f"{title}, {cache_state} cache", measurement)

    (directory / "memory_probe.py").write_text(MEMORY_PROBE_SOURCE)
    os.environ["PYTHONPATH"] = str(directory)
    arguments += ["--trainer.callbacks", "[{class_path: memory_probe.MemoryProbe}]", "--trainer.max_steps", 40]
    measurement = measure_detinfuse(*arguments, "--workers", 4, "--out", directory / "workers")
    yield ["fit with four DataLoader workers, summed over all processes", "", measurement.stdout.split()[0]]


SUITES = {
    "latency": measure_command_latency,
    "ask": measure_batch_inference,
    "images": measure_image_scaling,
    "score": measure_scoring,
    "cache": measure_cache_scaling,
    "mix": measure_mix_startup,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", default=list(SUITES), metavar="SUITE", help="by default all")
    suites = parser.parse_args().suites
    unknown_suites = sorted(set(suites) - SUITES.keys())
    if unknown_suites:
        parser.error(f"unknown suite {unknown_suites[0]!r}; choose from {', '.join(SUITES)}")
    table_rows = []
    for suite in suites:
        with tempfile.TemporaryDirectory() as directory:
            os.environ["DETINFUSE_CACHE"] = f"{directory}/cache"
            for row in SUITES[suite](Path(directory)):
                print(" | ".join(row), file=sys.stderr)
                table_rows.append(row)
    print(Table(HEADER, table_rows).to_markdown())


if __name__ == "__main__":
    main()
