"""Benchmark detinfuse against transformers with PEFT, or against vLLM, on LLaVA-1.5-7B with random weights.

    python speed/gpu_benchmark.py [WORKLOAD]...   on one 80 GB GPU; needs no network and no data
    python speed/gpu_benchmark.py --tiny          checks the same steps on a CPU; its timings are meaningless

Both sides get the same images and the same text, including the detection text, and are timed after a warmup. No
detector time is included.
"""

import argparse
import gc
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import peft
import synthetic_mix
import torch
import transformers
from gpu_workload import QUESTIONS_PER_IMAGE, SPECIAL_TOKENS, STEP_COUNT, GpuWorkload, read_clock
from measurement import read_jsonl, read_manifest_entry
from PIL import Image

from detinfuse.cli import run_command
from detinfuse.models.attention import disable_cudnn_attention
from detinfuse.models.families.base import ModelFamily
from detinfuse.models.prompts.formats import TEXT_FORMATS
from detinfuse.models.prompts.templates import VICUNA_TEMPLATE

H100_BF16_FLOPS = 989e12
WARMUP_STEP_COUNT = 1
WARMUP_IMAGE_COUNT = 20
# Enough for the capture of a CUDA graph.
WARMUP_TOKEN_COUNT = 16
UNTIMED_STAGES = ("loading", "detecting objects")
MAX_NEW_TOKENS = 2
BASELINE_STEP_COUNT = 2
BASELINE_MICRO_BATCH_SIZE = 16
BASELINE_TEST_IMAGE_COUNT = 8
DETECTION_TEXT = TEXT_FORMATS["paper"].format_objects(synthetic_mix.DETECTIONS)

# A training record in LLaVA's format, or a question with `image` and `question`.
Row = dict[str, Any]


@dataclass
class Result:
    """One side's measurement. The items are questions, the tokens of long answers, or training conversations."""

    items_per_second: float
    answers: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    peak_gib: float = 0.0


def format_prompt(row: Row) -> str:
    """Return the text that detinfuse builds for `row`, for the baselines."""
    text = VICUNA_TEMPLATE.preamble
    if "image" in row:
        text += f"<image>\n{DETECTION_TEXT}\n"
    if "conversations" in row:
        turns = [turn["value"].removeprefix("<image>\n") for turn in row["conversations"]]
    else:
        turns = [row["question"]]
    for index, turn in enumerate(turns):
        text += f" {turn}</s>USER: " if index % 2 else f"{turn} ASSISTANT:"
    return text.removesuffix("USER: ")


def estimate_length(record: Row) -> int:
    """Return a sort key that approximates the record's length in characters, with 4,000 for an image."""
    return len(str(record)) + (4000 if "image" in record else 0)


def split_batches(rows: Sequence[Row], batch_size: int) -> list[Sequence[Row]]:
    return [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]


def compare_results(workload_name: str, result: Result, baseline_result: Result) -> dict[str, Any]:
    comparison = {
        "workload": workload_name,
        "items_per_second": round(result.items_per_second, 2),
        "baseline_items_per_second": round(baseline_result.items_per_second, 2),
        "speedup": round(result.items_per_second / baseline_result.items_per_second, 2),
        "peak_gib": round(result.peak_gib, 2),
        "baseline_peak_gib": round(baseline_result.peak_gib, 2),
    }
    if baseline_result.answers:
        match_count = sum(map(str.__eq__, result.answers, baseline_result.answers))
        comparison["identical_answers"] = f"{match_count} of {len(baseline_result.answers)}"
    return comparison | result.details


class GpuBenchmark:
    """Runs both sides in this process, each with a newly initialized model."""

    def __init__(self, workload: GpuWorkload) -> None:
        self.workload = workload
        self.processor = transformers.AutoProcessor.from_pretrained(workload.model_directory)

    def free_memory(self) -> None:
        """Free the previous model, and reset the peak GPU memory."""
        gc.unfreeze()
        gc.collect()
        if self.workload.device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def track_peak_memory(self, measure_side: Callable[[], Result]) -> Result:
        """Free the previous model, call `measure_side`, and add its peak reserved GPU memory to the result."""
        self.free_memory()
        result = measure_side()
        if self.workload.device == "cuda":
            result.peak_gib = torch.cuda.max_memory_reserved() / 2**30
        return result

    def measure_baseline(self, measure_side: Callable[[], Result]) -> Result:
        """Measure transformers with the attention kernels that detinfuse uses, which exclude cuDNN's."""
        with disable_cudnn_attention(torch.device(self.workload.device)):
            return self.track_peak_memory(measure_side)

    def run_detinfuse(self, command: str, recipe: str, *flags: object) -> Path:
        """Run `fit` or `test` with random weights instead of weights from disk, and return the run directory."""

        def load_random_network(*_: Any, **__: Any) -> Any:
            return self.workload.create_random_model().requires_grad_(False)

        run_directory = Path(tempfile.mkdtemp(dir=self.workload.directory))
        arguments = [command, *self.workload.get_recipe_flags(recipe), "--out", run_directory, *flags]
        with mock.patch.object(ModelFamily, "load_network", load_random_network):
            run_command(list(map(str, arguments)))
        return run_directory

    def measure_training(self, *flags: object) -> Result:
        batch_size = self.workload.batch_size
        flags += ("--train", self.workload.records_path, "--training.batch_size", batch_size)
        run_directory = self.run_detinfuse("fit", "ftbi_7b", "--trainer.max_steps", STEP_COUNT, *flags)
        checkpoint_path = run_directory / "checkpoints/training.ckpt"
        checkpoint = torch.load(checkpoint_path, mmap=True)
        step_statistics = checkpoint["callbacks"]["Throughput"]
        seconds = sum(step_statistics["seconds"][WARMUP_STEP_COUNT:])
        token_count = sum(step_statistics["tokens"][WARMUP_STEP_COUNT:])

        # Per token, a frozen weight costs 4 FLOPs and a trainable one 6. Attention and recomputation are not counted.
        text_config = transformers.AutoConfig.from_pretrained(self.workload.model_directory).text_config
        layer_size = text_config.hidden_size * (4 * text_config.hidden_size + 3 * text_config.intermediate_size)
        frozen_count = text_config.num_hidden_layers * layer_size
        trainable_count = sum(map(torch.numel, checkpoint["state_dict"].values()))
        flops = token_count * (4 * frozen_count + 6 * trainable_count)
        checkpoint_path.unlink()
        details = {
            "tokens_per_second": round(token_count / seconds),
            "h100_utilization_percent": round(100 * flops / seconds / H100_BF16_FLOPS, 1),
            "first_step_seconds": round(step_statistics["seconds"][0]),
            **checkpoint["execution"],
        }
        return Result((STEP_COUNT - WARMUP_STEP_COUNT) * batch_size / seconds, details=details)

    def run_test(self, questions_path: Path, max_new_tokens: int, *flags: object) -> tuple[list[str], dict[str, float]]:
        """Return detinfuse's answers, and the seconds of each timed stage of `test`."""
        flags += ("--benchmark", f"custom={questions_path}", "--testing.short_answers", "false")
        run_directory = self.run_detinfuse("test", "tfi_7b", "--testing.max_new_tokens", max_new_tokens, *flags)
        answers = [prediction["text"] for prediction in read_jsonl(run_directory / "predictions/custom.jsonl")]
        stage_seconds = read_manifest_entry(run_directory, "test")["seconds"]
        return answers, {stage: seconds for stage, seconds in stage_seconds.items() if stage not in UNTIMED_STAGES}

    def measure_evaluation(self) -> Result:
        questions_path = self.workload.questions_path
        _, warmup_seconds = self.run_test(questions_path, MAX_NEW_TOKENS, "--testing.limit", WARMUP_IMAGE_COUNT)
        self.free_memory()
        answers, stage_seconds = self.run_test(questions_path, MAX_NEW_TOKENS)
        details = {"seconds": stage_seconds, "warmup_seconds": round(sum(warmup_seconds.values()), 1)}
        return Result(len(answers) / sum(stage_seconds.values()), answers, details)

    def count_tokens(self, answers: Sequence[str]) -> int:
        return sum(len(self.processor.tokenizer.tokenize(answer)) for answer in answers)

    def measure_long_answers(self) -> Result:
        """Return the tokens per second of one answer at a time, including its prefill."""
        workload = self.workload
        flags = ["--testing.batch_tokens", 1, "--workers", 0]
        self.run_test(workload.long_questions_path, WARMUP_TOKEN_COUNT, *flags, "--testing.limit", 1)
        self.free_memory()
        answers, stage_seconds = self.run_test(workload.long_questions_path, workload.long_answer_tokens, *flags)
        return Result(self.count_tokens(answers) / sum(stage_seconds.values()), details={"seconds": stage_seconds})

    def prepare_inputs(self, rows: Sequence[Row], padding_side: str) -> Any:
        images = [Image.open(self.workload.directory / row["image"]) for row in rows if "image" in row]
        inputs = self.processor(
            images=images or None,
            text=list(map(format_prompt, rows)),
            return_tensors="pt",
            padding=True,
            padding_side=padding_side,
            truncation=True,
            max_length=2048,
        )
        return inputs.to(self.workload.device, self.workload.dtype)

    def measure_baseline_training(self) -> Result:
        """Train with LLaVA's settings: length-grouped micro-batches and gradient checkpointing.

        Preprocessing is excluded from the time.
        """
        workload = self.workload
        lora_config = peft.LoraConfig(
            r=128, lora_alpha=256, lora_dropout=0.05, target_modules=r".*language_model.*_proj"
        )
        model = peft.get_peft_model(workload.create_random_model(), lora_config).train()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trainable_parameters, lr=2e-4, fused=True)
        shuffled_records = list(np.random.default_rng(0).permutation(np.array(workload.records)))

        def measure_step(records: Sequence[Row]) -> float:
            length_groups = split_batches(sorted(records, key=estimate_length), BASELINE_MICRO_BATCH_SIZE)
            micro_batches = [self.prepare_inputs(rows, "right") for rows in length_groups]
            start_time = read_clock(self.workload.device)
            for inputs in micro_batches:
                labels = inputs["input_ids"].masked_fill(inputs["input_ids"] < len(SPECIAL_TOKENS), -100)
                with torch.autocast(workload.device, torch.bfloat16, enabled=workload.dtype == torch.bfloat16):
                    loss = model(**inputs, labels=labels, use_cache=False).loss
                (loss / len(micro_batches)).backward()
            optimizer.step()
            optimizer.zero_grad()
            return read_clock(self.workload.device) - start_time

        # The warmup.
        measure_step(shuffled_records[-BASELINE_MICRO_BATCH_SIZE:])
        seconds = sum(map(measure_step, split_batches(shuffled_records, workload.batch_size)[:BASELINE_STEP_COUNT]))
        return Result(BASELINE_STEP_COUNT * workload.batch_size / seconds)

    def run_generate(self, batches: Sequence[Sequence[Row]], max_new_tokens: int) -> tuple[list[str], float]:
        """Return the answers of transformers' `generate`, and the seconds that they took after one warmup batch."""
        model = self.workload.create_random_model()

        def generate_answers(rows: Sequence[Row], token_count: int) -> list[str]:
            inputs = self.prepare_inputs(rows, "left")
            output_ids = model.generate(**inputs, do_sample=False, max_new_tokens=token_count, pad_token_id=0)
            return self.processor.batch_decode(output_ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

        generate_answers(batches[0], MAX_NEW_TOKENS)
        start_time = read_clock(self.workload.device)
        answers = [answer for batch in batches for answer in generate_answers(batch, max_new_tokens)]
        return answers, read_clock(self.workload.device) - start_time

    def measure_generate(self, batch_size: int) -> Result:
        batches = split_batches(self.workload.questions[: QUESTIONS_PER_IMAGE * BASELINE_TEST_IMAGE_COUNT], batch_size)
        answers, seconds = self.run_generate(batches, MAX_NEW_TOKENS)
        return Result(len(answers) / seconds, answers)

    def measure_baseline_long_answer(self) -> Result:
        answers, seconds = self.run_generate([self.workload.long_questions[:1]], self.workload.long_answer_tokens)
        return Result(self.count_tokens(answers) / seconds)

    def measure_vllm(self) -> Result:
        """Answer all questions with prefix caching. vLLM has other random weights, so its answers are not compared."""
        import vllm

        engine = vllm.LLM(
            str(self.workload.model_directory),
            enable_prefix_caching=True,
            load_format="dummy",
            dtype="bfloat16",
            max_model_len=2048,
            gpu_memory_utilization=0.6,
        )
        questions = self.workload.questions
        images = {row["image"]: Image.open(self.workload.directory / row["image"]) for row in questions}
        prompts = [
            {"prompt": format_prompt(row), "multi_modal_data": {"image": images[row["image"]]}} for row in questions
        ]
        sampling_parameters = vllm.SamplingParams(temperature=0, max_tokens=MAX_NEW_TOKENS)
        # The warmup's prefixes are cleared before the timed call.
        engine.generate(prompts[:QUESTIONS_PER_IMAGE], sampling_parameters, use_tqdm=False)
        engine.reset_prefix_cache()
        start_time = read_clock(self.workload.device)
        engine.generate(prompts, sampling_parameters, use_tqdm=False)
        return Result(len(prompts) / (read_clock(self.workload.device) - start_time))

    def compare_with_vllm(self) -> Iterator[dict[str, Any]]:
        result = self.track_peak_memory(self.measure_evaluation)
        yield compare_results("POPE, against vLLM", result, self.track_peak_memory(self.measure_vllm))

    def compare_evaluation(self) -> Iterator[dict[str, Any]]:
        result = self.track_peak_memory(self.measure_evaluation)
        for batch_size in (1, 2 * QUESTIONS_PER_IMAGE):
            baseline_result = self.measure_baseline(partial(self.measure_generate, batch_size))
            yield compare_results(f"POPE, against batch size {batch_size}", result, baseline_result)

    def compare_long_answers(self) -> Iterator[dict[str, Any]]:
        result = self.track_peak_memory(self.measure_long_answers)
        yield compare_results("One long answer", result, self.measure_baseline(self.measure_baseline_long_answer))

    @cached_property
    def baseline_training_result(self) -> Result:
        return self.measure_baseline(self.measure_baseline_training)

    def compare_training(self, name: str, *flags: object) -> Iterator[dict[str, Any]]:
        result = self.track_peak_memory(partial(self.measure_training, *flags))
        yield compare_results(f"Training, {name}", result, self.baseline_training_result)


WORKLOADS: dict[str, Callable[[GpuBenchmark], Iterator[dict[str, Any]]]] = {
    "pope": GpuBenchmark.compare_evaluation,
    "long_answer": GpuBenchmark.compare_long_answers,
    # `auto` would not compile so short a run.
    "compiled": lambda benchmark: benchmark.compare_training("compiled", "--model.compile", "true"),
    "eager": lambda benchmark: benchmark.compare_training("eager", "--model.compile", "false"),
    "checkpointing": lambda benchmark: benchmark.compare_training(
        "eager with checkpointing", "--model.compile", "false", "--training.gradient_checkpointing", "true"
    ),
    "vllm": GpuBenchmark.compare_with_vllm,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"{', '.join(WORKLOADS)}; default: all but vllm"
    )
    parser.add_argument("--tiny", action="store_true", help="use a tiny model on a CPU, by default without compiling")
    arguments = parser.parse_args()
    unknown_names = sorted(set(arguments.workloads) - set(WORKLOADS))
    if unknown_names:
        parser.error(f"unknown workload {unknown_names[0]!r}; choose from {', '.join(WORKLOADS)}")
    if not (arguments.tiny or torch.cuda.is_available()):
        parser.error("PyTorch finds no CUDA device. Pass --tiny to check the steps on a CPU")
    skipped_names = ("vllm", "compiled") if arguments.tiny else ("vllm",)
    names = arguments.workloads or [name for name in WORKLOADS if name not in skipped_names]
    with tempfile.TemporaryDirectory() as directory:
        os.environ["DETINFUSE_CACHE"] = f"{directory}/cache"
        benchmark = GpuBenchmark(GpuWorkload(Path(directory), arguments.tiny))
        for name in names:
            for comparison in WORKLOADS[name](benchmark):
                # Each result is printed immediately, in case a later one exceeds the time limit or the GPU's memory.
                print(json.dumps(comparison), flush=True)


if __name__ == "__main__":
    main()
