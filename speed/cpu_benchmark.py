"""Benchmark detinfuse against llama.cpp's server, lmms-eval, TRL and `generate`, with SmolVLM on a CPU.

    python speed/cpu_benchmark.py DATA_DIRECTORY [--images 24] [--runs 3] [--only pope single] [--baselines llama.cpp]

DATA_DIRECTORY has `pope` and `mm-vet` in their official layouts, and the question table `coco_train/probes.jsonl`.
Results are saved under runs/speed after each measurement, and the same command resumes from them. Delete them after
changing the code.
"""

import argparse
import json
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp_server
from chat_client import ChatClient, start_detinfuse_server
from measurement import (
    BASELINE_VENV,
    ROOT,
    measure_detinfuse,
    measure_process,
    read_jsonl,
    read_manifest_entry,
    sum_compute_seconds,
    write_jsonl,
)

from detinfuse.backends.hub import find_model
from detinfuse.benchmarks import BenchmarkSpec
from detinfuse.config.benchmarks import BenchmarkConfig
from detinfuse.utils.files import write_json
from detinfuse.utils.table import Table

HEADER = [
    "Workload",
    "Baseline",
    "detinfuse, s",
    "Baseline, s",
    "Speedup",
    "detinfuse, GB",
    "Baseline, GB",
    "Identical answers",
    "Baseline options",
]
DETINFUSE = "detinfuse"
DETINFUSE_INT8 = "detinfuse int8"
LLAMA_CPP = "llama.cpp"
LMMS_EVAL = "lmms-eval"
TRL = "TRL"
GENERATE = "generate"
BASELINES = (LLAMA_CPP, LMMS_EVAL, TRL, GENERATE)
# On a CPU, the baselines are fastest with small batches for short answers, and with large batches for long ones.
BATCH_SIZES = (1, 4, 8)
# A baseline's options are tuned on this many rows, or for llama.cpp on this many images.
TUNING_ROW_COUNT = 8
TUNING_IMAGE_COUNT = 4
SHORT_ANSWER_TOKENS = 128
LONG_ANSWER_TOKENS = 256
CLIENT_COUNT = 8

# Each row has `image`, `question`, `prompt` and `answer`.
Rows = list[dict[str, Any]]
# Has `seconds`, `peak_gb` and usually `answers`. A baseline's also has its `options`.
Result = dict[str, Any]
# By system, the function that measures it. A baseline's returns one result, and detinfuse's one result per table row.
Runners = dict[str, Callable[[], dict[str, Any]]]
# Takes the client, the rows, and the number of server slots.
ServerWorkload = Callable[[ChatClient, Rows, int], Result]


def install_baselines() -> None:
    """Create a virtual environment on top of the current one, so that both sides use the same library versions."""
    if (BASELINE_VENV / "installed").exists():
        return
    subprocess.run([sys.executable, "-m", "venv", BASELINE_VENV], check=True)
    site_packages = next(BASELINE_VENV.glob("lib/*/site-packages"))
    (site_packages / "detinfuse_libraries.pth").write_text(sysconfig.get_path("purelib"))
    requirements_path = ROOT / "speed/baseline_requirements.txt"
    subprocess.run([BASELINE_VENV / "bin/pip", "install", "-q", "-r", requirements_path], check=True)
    (BASELINE_VENV / "installed").touch()


def load_rows(benchmark_spec: str, image_count: int) -> Rows:
    benchmark = BenchmarkSpec.from_string(benchmark_spec).create_benchmark(BenchmarkConfig(limit=image_count))
    return [
        {
            "image": benchmark.resolve_image_path(question),
            "question": question.text,
            "prompt": question.prompt,
            "answer": question.reference if isinstance(question.reference, str) else question.reference[0],
        }
        for question in benchmark.questions
    ]


class CpuBenchmark:
    """Each `plan_` method returns the runners of one workload.

    Args:
        memo: Saved with the results. It has each baseline's tuned options, and the POPE answers without detections.
        uses_int8: Whether detinfuse runs its image encoders in int8.
    """

    def __init__(
        self, arguments: argparse.Namespace, temporary_directory: Path, memo: dict[str, Any], uses_int8: bool
    ) -> None:
        self.image_count = arguments.images
        self.precision = arguments.precision
        self.temporary_directory = temporary_directory
        self.memo = memo
        self.model_directory = find_model(arguments.model).fetch_directory()
        data_directory = arguments.data_directory.absolute()
        self.pope_spec = f"pope={data_directory}/pope"
        self.mm_vet_spec = f"mm_vet={data_directory}/mm-vet"
        self.table_spec = f"custom={data_directory}/coco_train/probes.jsonl"
        self.model_flags = ["--model.name", arguments.model, "--model.precision", self.precision]
        # The baselines get each benchmark's original instruction, so detinfuse must not replace it.
        self.model_flags += ["--model.short_instruction", "null"]
        self.detector_flags = []
        self.pope_answers_key = "pope_answers"
        if uses_int8:
            self.model_flags += ["--model.vision_quantization", "int8"]
            self.detector_flags += ["--detection.objects.init_args.quantization", "int8"]
            self.pope_answers_key += " int8"

    def create_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.temporary_directory))

    def write_table(self, rows: Rows) -> Path:
        return write_jsonl(self.create_directory() / "rows.jsonl", rows)

    def run_detinfuse(self, command: str, *flags: object, cache_directory: Path | None = None) -> Result:
        """Run `fit` or `test`, by default with a cold cache. The result includes the run's manifest entry."""
        run_directory = self.create_directory()
        arguments = [command, *flags, *self.model_flags, "--out", run_directory]
        measurement = measure_detinfuse(*arguments, cache_directory=cache_directory or self.create_directory())
        manifest_entry = read_manifest_entry(run_directory, command)
        return manifest_entry | {
            "seconds": sum_compute_seconds(manifest_entry),
            "stage_seconds": manifest_entry["seconds"],
            "process_seconds": measurement.seconds,
            "peak_gb": measurement.peak_gb,
            "answers": [record["text"] for path in run_directory.glob("predictions/*") for record in read_jsonl(path)],
        }

    def run_without_detector(self, row_title: str, *flags: object) -> dict[str, Result]:
        return {row_title: self.run_detinfuse("test", "--config", "smolvlm_base", *flags)}

    def run_detinfuse_server(self, row_title: str, workload: ServerWorkload, rows: Rows) -> dict[str, Result]:
        with start_detinfuse_server(["--config", "smolvlm_base", *self.model_flags], self.create_directory()) as client:
            return {row_title: workload(client, rows, CLIENT_COUNT)}

    def run_worker(self, baseline: str, precision: str, max_new_tokens: int, batch_size: int, rows: Rows) -> Result:
        """Run baseline_worker.py. If it reports no `seconds`, the time of the entire process is used."""
        arguments = [baseline, self.model_directory, precision, batch_size, self.write_table(rows), max_new_tokens]
        measurement = measure_process([BASELINE_VENV / "bin/python", ROOT / "speed/baseline_worker.py", *arguments])
        result = {
            "seconds": measurement.seconds,
            "peak_gb": measurement.peak_gb,
            "options": {"batch_size": batch_size, "precision": precision},
        }
        return result | json.loads(measurement.stdout.splitlines()[-1])

    def run_tuned_worker(self, baseline: str, rows: Rows, max_new_tokens: int) -> Result:
        """Run a Python baseline at the batch size that is fastest on the first rows."""
        run_baseline = partial(self.run_worker, baseline, self.precision, max_new_tokens)
        key = f"{baseline} {max_new_tokens}"
        if key not in self.memo:
            self.memo[key] = min(BATCH_SIZES, key=lambda size: run_baseline(size, rows[:TUNING_ROW_COUNT])["seconds"])
        return run_baseline(self.memo[key], rows)

    def run_llama_cpp(self, key: str, workload: ServerWorkload, rows: Rows, slot_counts: tuple[int, ...]) -> Result:
        """Run llama.cpp's server with the options that are fastest on the first images."""

        def run_workload(options: llama_cpp_server.ServerOptions, rows: Rows) -> Result:
            with llama_cpp_server.start_server(self.model_directory, options) as client:
                return workload(client, rows, options["slots"]) | {"options": options}

        if key not in self.memo:
            tuning_image_count = TUNING_IMAGE_COUNT if max(slot_counts) > 1 else 1
            tuning_images = list(dict.fromkeys(row["image"] for row in rows))[:tuning_image_count]
            tuning_rows = [row for row in rows if row["image"] in tuning_images]
            self.memo[key] = llama_cpp_server.find_fastest_options(
                lambda options: run_workload(options, tuning_rows)["seconds"], slot_counts
            )
        return run_workload(self.memo[key], rows)

    def plan_evaluation_baselines(self, key: str, rows: Rows, max_new_tokens: int) -> Runners:
        def answer_rows(client: ChatClient, rows: Rows, slot_count: int) -> Result:
            return client.measure_throughput(rows, slot_count, max_new_tokens)

        return {
            LLAMA_CPP: partial(self.run_llama_cpp, key, answer_rows, rows, (1, TUNING_IMAGE_COUNT)),
            LMMS_EVAL: partial(self.run_tuned_worker, LMMS_EVAL, rows, max_new_tokens),
        }

    def plan_pope(self) -> Runners:
        def run_cold_and_warm() -> dict[str, Result]:
            flags = ["--benchmark", self.pope_spec, "--testing.limit", self.image_count]
            run_test = partial(self.run_detinfuse, "test", *flags, cache_directory=self.create_directory())
            cold_result = run_test("--config", "smolvlm_tfi", *self.detector_flags)
            warm_result = run_test("--config", "smolvlm_tfi", *self.detector_flags)
            # The baselines get no detections, so their answers are compared with those of a run without a detector.
            if self.pope_answers_key not in self.memo:
                self.memo[self.pope_answers_key] = run_test("--config", "smolvlm_base")["answers"]
            answers = {"answers": self.memo[self.pope_answers_key]}
            return {"POPE, with DETR, cold cache": cold_result | answers, "POPE, warm cache": warm_result | answers}

        rows = load_rows(self.pope_spec, self.image_count)
        return {DETINFUSE: run_cold_and_warm} | self.plan_evaluation_baselines("pope", rows, SHORT_ANSWER_TOKENS)

    def plan_single_questions(self) -> Runners:
        rows = list({row["image"]: row for row in load_rows(self.pope_spec, self.image_count)}.values())
        flags = ["--benchmark", f"custom={self.write_table(rows)}"]
        runners = {DETINFUSE: partial(self.run_without_detector, "One question per image", *flags)}
        return runners | self.plan_evaluation_baselines("single", rows, SHORT_ANSWER_TOKENS)

    def plan_streaming(self) -> Runners:
        def stream_descriptions(client: ChatClient, rows: Rows, slot_count: int) -> Result:
            description_rows = [row | {"prompt": "Describe this image in detail."} for row in rows]
            return client.measure_decoding(description_rows, SHORT_ANSWER_TOKENS)

        # The time per token does not depend on the image, so a quarter of the images is enough.
        rows = load_rows(self.mm_vet_spec, max(self.image_count // 4, 1))
        return {
            DETINFUSE: partial(self.run_detinfuse_server, "1,000 tokens at batch size 1", stream_descriptions, rows),
            LLAMA_CPP: partial(self.run_llama_cpp, "stream", stream_descriptions, rows, (1,)),
        }

    def plan_serving(self) -> Runners:
        def answer_rows(client: ChatClient, rows: Rows, slot_count: int) -> Result:
            return client.measure_throughput(rows, slot_count, SHORT_ANSWER_TOKENS)

        rows = load_rows(self.table_spec, self.image_count)
        return {
            DETINFUSE: partial(self.run_detinfuse_server, f"serve, {CLIENT_COUNT} clients", answer_rows, rows),
            LLAMA_CPP: partial(self.run_llama_cpp, "serve", answer_rows, rows, (CLIENT_COUNT,)),
        }

    def plan_long_answers(self) -> Runners:
        flags = ["--benchmark", self.mm_vet_spec, "--testing.limit", self.image_count]
        flags += ["--testing.max_new_tokens", LONG_ANSWER_TOKENS]
        runners = {DETINFUSE: partial(self.run_without_detector, "MM-Vet, batched long answers", *flags)}
        rows = load_rows(self.mm_vet_spec, self.image_count)
        return runners | self.plan_evaluation_baselines("long", rows, LONG_ANSWER_TOKENS)

    def plan_training(self) -> Runners:
        def run_two_epochs() -> dict[str, Result]:
            flags = ["--config", "smolvlm_ftbi", "--train", self.write_table(rows), "--training.epochs", 2]
            result = self.run_detinfuse("fit", *flags, *self.detector_flags)
            second_epoch_seconds = result["training"]["epochs"][1]["seconds"]
            return {
                "fit, first epoch": result | {"seconds": result["seconds"] - second_epoch_seconds},
                "fit, later epochs": result | {"seconds": second_epoch_seconds},
            }

        rows = load_rows(self.table_spec, self.image_count)
        return {DETINFUSE: run_two_epochs, TRL: partial(self.run_tuned_worker, TRL, rows, 0)}

    def plan_end_to_end(self) -> Runners:
        def run_test_command() -> dict[str, Result]:
            flags = ["--config", "smolvlm_tfi", "--benchmark", self.pope_spec, "--testing.limit", image_count]
            result = self.run_detinfuse("test", *flags, *self.detector_flags)
            row_title = f"End-to-end test on {image_count} POPE images, with DETR"
            return {row_title: result | {"seconds": result["process_seconds"], "answers": []}}

        image_count = max(self.image_count * 2 // 3, 1)
        rows = load_rows(self.pope_spec, image_count)
        return {
            DETINFUSE: run_test_command,
            GENERATE: partial(self.run_worker, GENERATE, "fp32", SHORT_ANSWER_TOKENS, 1, rows),
        }


WORKLOADS = {
    "pope": CpuBenchmark.plan_pope,
    "single": CpuBenchmark.plan_single_questions,
    "stream": CpuBenchmark.plan_streaming,
    "serve": CpuBenchmark.plan_serving,
    "long": CpuBenchmark.plan_long_answers,
    "fit": CpuBenchmark.plan_training,
    "end-to-end": CpuBenchmark.plan_end_to_end,
}


def select_median_result(results: list[Result]) -> Result:
    return sorted(results, key=lambda result: result["seconds"])[len(results) // 2]


def format_comparison(result: Result, baseline_result: Result) -> list[str]:
    """Return the cells of a table row from "detinfuse, s" onwards."""
    matches = list(map(str.__eq__, result["answers"], baseline_result.get("answers", [])))
    return [
        f"{result['seconds']:.1f}",
        f"{baseline_result['seconds']:.1f}",
        f"{baseline_result['seconds'] / result['seconds']:.2f}",
        f"{result['peak_gb']:.2f}",
        f"{baseline_result['peak_gb']:.2f}",
        f"{sum(matches)} of {len(matches)}" if matches else "",
        ", ".join(f"{name} {value}" for name, value in baseline_result["options"].items()),
    ]


def format_table_rows(runs_by_system: dict[str, list[dict[str, Any]]]) -> list[list[str]]:
    """Compare the median run of detinfuse with that of each baseline, for one workload."""
    table_rows = []
    for variant, title_suffix in ((DETINFUSE, ""), (DETINFUSE_INT8, ", int8")):
        variant_runs = runs_by_system.get(variant) or [{}]
        for row_title in variant_runs[0]:
            result = select_median_result([run[row_title] for run in variant_runs])
            for system, runs in runs_by_system.items():
                if system in BASELINES and runs:
                    cells = format_comparison(result, select_median_result(runs))
                    table_rows.append([row_title + title_suffix, system, *cells])
    return table_rows


def detect_default_precision() -> str:
    """Return the CPU's `auto` precision. A subprocess imports PyTorch, which would inflate the measured peak memory."""
    script = "from detinfuse.utils.device import choose_precision; print(choose_precision('auto', 'cpu'))"
    return measure_process([sys.executable, "-c", script]).stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path, metavar="DATA_DIRECTORY")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="for detinfuse, lmms-eval and TRL; default: auto")
    parser.add_argument("--images", type=int, default=24, help="the number of images per workload")
    parser.add_argument("--runs", type=int, default=3, help="the number of repetitions; the table shows the median")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--baselines", nargs="+", choices=BASELINES, default=BASELINES)
    parser.add_argument("--int8", action="store_true", help="also measure detinfuse with int8 image encoders")
    arguments = parser.parse_args()
    arguments.precision = arguments.precision or detect_default_precision()
    install_baselines()
    if LLAMA_CPP in arguments.baselines:
        llama_cpp_server.build_server()

    results_path = ROOT / "runs/speed" / f"{Path(arguments.model).name}-{arguments.precision}-{arguments.images}.json"
    results = json.loads(results_path.read_text()) if results_path.exists() else {"memo": {}}
    with tempfile.TemporaryDirectory() as temporary_directory:
        create_benchmark = partial(CpuBenchmark, arguments, Path(temporary_directory), results["memo"])
        benchmark = create_benchmark(uses_int8=False)
        int8_benchmark = create_benchmark(uses_int8=True)
        # The systems alternate, so that a change in the machine's load affects all of them.
        for run_index in range(arguments.runs):
            for workload in arguments.only:
                runners = WORKLOADS[workload](benchmark)
                if arguments.int8:
                    runners[DETINFUSE_INT8] = WORKLOADS[workload](int8_benchmark)[DETINFUSE]
                for system, run_system in runners.items():
                    runs = results.setdefault(workload, {}).setdefault(system, [])
                    if system in (DETINFUSE, DETINFUSE_INT8, *arguments.baselines) and len(runs) == run_index:
                        print(f"Run {run_index + 1} of {workload}: {system}", file=sys.stderr)
                        runs.append(run_system())
                        write_json(results_path, results)
    table_rows = [row for workload in arguments.only for row in format_table_rows(results[workload])]
    print(Table(HEADER, table_rows).to_markdown())
    print(f"The stage times of each run are in {results_path}")


if __name__ == "__main__":
    main()
