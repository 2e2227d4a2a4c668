"""Check that `fit` and `test` resume correctly after a kill, in bf16, on LLaVA-1.5-7B with random weights."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch
from gpu_workload import LAYER_COUNT, GpuWorkload
from measurement import (
    build_detinfuse_command,
    build_environment,
    measure_detinfuse,
    read_jsonl,
    read_manifest_entry,
)

STEP_COUNT = 12
# GPU reductions are nondeterministic, and AdamW's first steps amplify the resulting differences.
MAX_RELATIVE_DIFFERENCE = 0.2


def kill_and_resume(arguments: list[object], trigger_path: Path) -> None:
    """Start a detinfuse command, kill it as soon as `trigger_path` exists, and run it again to completion."""
    process = subprocess.Popen(build_detinfuse_command(*arguments), stdout=subprocess.DEVNULL, env=build_environment())
    while process.poll() is None and not trigger_path.exists():
        time.sleep(0.002)
    if process.poll() is not None:
        sys.exit(f"`{arguments[0]}` exited with status {process.returncode} before it could be killed")
    process.kill()
    process.wait()
    measure_detinfuse(*arguments)


def load_lora_b_weights(run_directory: Path) -> torch.Tensor:
    """Return all LoRA B matrices as one vector. They are initialized to zero, so they equal their total update."""
    weights = safetensors.torch.load_file(run_directory / "adapter/adapter_model.safetensors")
    return torch.cat([weights[name].flatten() for name in sorted(weights) if "lora_B" in name])


def check_fit(workload: GpuWorkload, run_directory: Path) -> float:
    """Train with a kill into `run_directory`, and return the weights' relative distance from an uninterrupted run."""
    arguments = ["fit", *workload.get_recipe_flags("ftbi_7b"), "--model.precision", "bf16"]
    arguments += ["--train", workload.records_path, "--training.batch_size", workload.batch_size // 4]
    arguments += ["--trainer.max_steps", STEP_COUNT, "--training.checkpoint_steps", STEP_COUNT // 2]
    kill_and_resume([*arguments, "--out", run_directory], run_directory / "checkpoints/training.ckpt")
    reference_directory = workload.directory / "uninterrupted"
    measurement = measure_detinfuse(*arguments, "--out", reference_directory)

    expected_weights = load_lora_b_weights(reference_directory)
    difference = float((load_lora_b_weights(run_directory) - expected_weights).norm() / expected_weights.norm())
    result = {
        "workload": "fit",
        "host_gb": round(measurement.peak_gb, 1),
        "process_seconds": round(measurement.seconds),
        "relative_difference_after_resume": difference,
    }
    print(json.dumps(result | read_manifest_entry(reference_directory, "fit")["training"]["epochs"][0]), flush=True)
    return difference


def check_test(workload: GpuWorkload, run_directory: Path) -> int:
    """Test the run with a kill, and return the number of distinct questions that were answered."""
    output_directory = workload.directory / "test"
    arguments = ["test", "--run", run_directory, "--benchmark", f"custom={workload.questions_path}"]
    arguments += ["--testing.max_new_tokens", 8, "--out", output_directory, *workload.get_device_flags()]
    if workload.device == "cpu":
        # The tiny workload would otherwise be one batch, and finish before the kill.
        arguments += ["--testing.batch_tokens", 1]
    predictions_path = output_directory / "predictions/custom.jsonl"
    kill_and_resume(arguments, predictions_path)
    question_ids = [prediction["question_id"] for prediction in read_jsonl(predictions_path)]
    result = {"workload": "test", "question_count": len(workload.questions), "answer_count": len(question_ids)}
    print(json.dumps(result), flush=True)
    return len(set(question_ids))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="use a tiny model on a CPU")
    parser.add_argument("--layers", type=int, default=LAYER_COUNT, help="the language model's depth; fewer load faster")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["DETINFUSE_CACHE"] = f"{directory}/cache"
        workload = GpuWorkload(Path(directory), arguments.tiny, arguments.layers)
        # The subprocesses load the weights from disk, so the empty weights file is replaced.
        (workload.model_directory / "model.safetensors").unlink()
        workload.create_random_model().save_pretrained(workload.model_directory)
        torch.cuda.empty_cache()
        difference = check_fit(workload, workload.directory / "resumed")
        answered_count = check_test(workload, workload.directory / "resumed")
    # This form also fails for NaN.
    if not difference < MAX_RELATIVE_DIFFERENCE:
        sys.exit(f"The resumed LoRA weights differ by {difference:.3g}; the limit is {MAX_RELATIVE_DIFFERENCE}")
    if answered_count != len(workload.questions):
        sys.exit(f"The resumed test answered {answered_count} of {len(workload.questions)} questions")


if __name__ == "__main__":
    main()
