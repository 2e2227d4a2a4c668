"""Run the GPU benchmark stages with a tiny model on a CPU, and import the other scripts. No timing is asserted."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from environment import ROOT


def run_tiny_stage(stage):
    """Run one stage of gpu_check.py, assert that it passes, and return its measurements."""
    completed = subprocess.run([sys.executable, ROOT / "speed/gpu_check.py", stage, "--tiny", "--out", "results.json"])
    result = json.loads(Path("results.json").read_text())[stage]
    assert result["passed"] and completed.returncode == 0, result["output"]
    return result["figures"]


@pytest.mark.slow
def test_gpu_benchmark_gives_both_sides_the_same_workload():
    rows = run_tiny_stage("race")
    assert [row["identical_answers"] for row in rows[:2]] == ["36 of 36"] * 2
    assert [row["workload"] for row in rows[2:]] == [
        "One long answer",
        "Training, eager",
        "Training, eager with checkpointing",
    ]
    assert [row["checkpointed_layers"] for row in rows[3:]] == [0, 2]
    for row in rows:
        expected_speedup = row["items_per_second"] / row["baseline_items_per_second"]
        assert row["speedup"] == pytest.approx(expected_speedup, abs=0.01, rel=0.01)


@pytest.mark.slow
def test_killed_commands_resume_in_bf16():
    fit_result, test_result = run_tiny_stage("commands")
    assert fit_result["relative_difference_after_resume"] == 0
    assert test_result["answer_count"] == test_result["question_count"] == 36


@pytest.mark.slow
def test_image_passes_are_compared_with_their_models():
    rows = run_tiny_stage("images")
    assert [row.pop("workload") for row in rows] == ["Detection", "Image encoding"]
    assert all(row.keys() == {"images_per_second", "without_workers", "model_alone"} for row in rows)


@pytest.mark.slow
def test_padding_is_under_three_percent_of_the_synthetic_mix():
    command = [sys.executable, ROOT / "speed/gpu_padding.py", "--steps", "2"]
    one_rank = json.loads(subprocess.check_output(command, text=True).splitlines()[0])
    assert one_rank["tokens_per_step"] > 50_000
    assert 0 < one_rank["padding_percent"] < 3
    assert one_rank["eager_percent"] < 5


@pytest.mark.parametrize("script", ["cpu_benchmark.py", "dvdet_cost.py", "interfaces.py", "scaling.py", "serving.py"])
def test_cpu_benchmark_script_imports_resolve(script):
    completed = subprocess.run([sys.executable, ROOT / "speed" / script, "--help"], capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    assert completed.stdout.startswith(f"usage: {script}")
