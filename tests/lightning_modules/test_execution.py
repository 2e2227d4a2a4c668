"""Compiled training, the memory plan and the recovery from injected faults, each against a plain eager run.

On a CPU, the blocks are traced by Dynamo and AOTAutograd but not lowered by Inductor, and FlexAttention runs its
reference implementation. The tests marked `gpu` use the real compiler.
"""

import itertools
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from scenes import make_conversation, write_lines
from torch._dynamo.testing import CompileCounterWithBackend
from training_helpers import assert_same_weights, stop_at

from detinfuse.callbacks import checkpoints
from detinfuse.lightning_modules import execution
from detinfuse.models import attention, compilation, memory_budget
from detinfuse.models.vlm import Vlm
from detinfuse.runs.directory import RunDirectory
from detinfuse.utils import InputError

SHARED_PREFIX_FAMILIES = ["llava", "qwen", "smolvlm2", "qwen3_vl", "internvl", "gemma3"]
OUT_OF_MEMORY = torch.OutOfMemoryError("CUDA out of memory")


@pytest.fixture
def compiler(monkeypatch):
    """Return the backend that replaces Inductor. It counts and keeps the graphs."""
    backend = CompileCounterWithBackend("aot_eager")
    compile_function = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile_function(function, backend=backend, **options)
    )
    monkeypatch.setattr(attention, "FLEX_FORWARD_ONLY_DEVICES", ())
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *tensors: None)
    return backend


@pytest.fixture
def auto_compiles(monkeypatch):
    """Make `model.compile: auto` treat the CPU as a GPU, and every run as long."""
    monkeypatch.setattr(compilation, "AUTO_COMPILED_DEVICES", ("cpu",))
    monkeypatch.setattr(execution, "MIN_COMPILED_STAGE_SECONDS", 0)
    monkeypatch.setattr("detinfuse.models.builder.ModelBuilder._use_cpu_kernels", lambda builder, vlm: None)


@pytest.fixture
def fit(recipe, table):
    """Return the arguments of a `fit` of two unclipped steps, with several micro-batches of mixed trees in each."""
    records = [
        make_conversation(
            f"images/{index % 5}.png" if index % 4 else None, f"Is it {index}?", "Yes " * (1 + 7 * index % 30)
        )
        for index in range(28)
    ]
    train_path = write_lines(table.with_name("talk.json"), [records])
    flags = ["--training.batch_size", 14, "--training.micro_batch_tokens", 512, "--training.max_grad_norm", 1e6]
    return ["fit", "--config", recipe, "--train", train_path, "--training.lora_lr", 1e-4, *flags]


def load_checkpoint(run):
    return torch.load(Path(run) / "checkpoints/training.ckpt", map_location="cpu")


def get_summary(run):
    return RunDirectory(run).read_parts()["fit"]["training"]["execution"]


def assert_same_training(actual_run, expected_run, tolerance=1e-3):
    """Compare each step's loss, and AdamW's first moments, which are a weighted sum of the steps' gradients."""
    losses = []
    moments = []
    for checkpoint in map(load_checkpoint, (actual_run, expected_run)):
        losses.append(checkpoint["callbacks"]["Throughput"]["losses"])
        states = checkpoint["optimizer_states"][0]["state"].values()
        moments.append(torch.cat([state["exp_avg"].flatten() for state in states]))
    assert losses[0] == pytest.approx(losses[1], rel=tolerance / 10)
    assert (moments[0] - moments[1]).norm() < tolerance * moments[1].norm()


def inject_fault(monkeypatch, get_error):
    """In each backward pass, raise `get_error(token_count)` unless it is None, after the last block's gradients."""
    compute_hidden_states = Vlm.compute_hidden_states

    def compute_with_fault(vlm, embeddings, *arguments, **options):
        def raise_error(gradient):
            if error := get_error(len(embeddings)):
                raise error

        if torch.is_grad_enabled():
            embeddings = embeddings.clone().requires_grad_()
            embeddings.register_hook(raise_error)
        return compute_hidden_states(vlm, embeddings, *arguments, **options)

    monkeypatch.setattr(Vlm, "compute_hidden_states", compute_with_fault)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "graph_count"), [("qwen3_vl", 1), ("gemma3", 2)])
def test_compiled_checkpointed_blocks_give_the_eager_gradients(cli, fit, model, compiler, family, graph_count):
    flags = [*fit, "--model.name", model(family)]
    cli(*flags, "--out", "eager")
    cli(*flags, "--out", "compiled", "--model.compile", "true", "--training.gradient_checkpointing", "true")
    assert get_summary("compiled")["compiled"] and not get_summary("eager")["compiled"]
    # Gemma has two kinds of block: with and without a sliding window.
    assert compiler.frame_count == graph_count
    assert_same_training("compiled", "eager")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize(
    ("family", "precision"), [*((name, "fp32") for name in SHARED_PREFIX_FAMILIES), ("llava", "bf16")]
)
def test_compiled_blocks_on_a_gpu_give_the_gradients_of_a_cpu(cli, fit, model, monkeypatch, family, precision):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    flags = [*fit, "--model.name", model(family), "--trainer.devices", 1]
    cli(*flags, "--out", "cpu")
    flags += ["--trainer.accelerator", "cuda", "--model.precision", precision, "--training.checkpoint_steps", 1]
    cli(*flags, "--out", "gpu", "--model.compile", "true")
    assert get_summary("gpu")["compiled"]
    assert_same_training("gpu", "cpu", 0.01 if precision == "fp32" else 0.25)


@pytest.mark.slow
def test_50_steps_of_mixed_trees_run_one_graph_with_flex_attention(cli, fit, compiler, monkeypatch):
    token_counts = []
    inject_fault(monkeypatch, token_counts.append)
    flags = ["--training.epochs", 8, "--training.batch_size", 4, "--trainer.max_steps", 50, "--model.lora.dropout", 0.3]
    cli(*fit, *flags, "--training.micro_batch_tokens", 384, "--model.compile", "true", "--out", "run")
    summary = get_summary("run")
    assert summary["compiled"]
    assert summary["gradient_difference"] < 1e-4
    assert load_checkpoint("run")["global_step"] == 50
    assert token_counts.count(384) >= 50
    [graph] = compiler.graphs
    assert "flex_attention" in graph.code
    assert graph.code.count("rand_like(") == 7


def test_compiled_dropout_has_the_distribution_of_eager_dropout(compiler):
    block = torch.nn.Sequential(torch.nn.Dropout(0.2))
    block_function = execution.compile_block_function([block], torch.device("cpu"))
    inputs = torch.ones(100_000)
    torch.manual_seed(0)
    with execution.disable_dropout(block):
        assert torch.equal(block_function(block, inputs), inputs)
    outputs = block_function(block, inputs)
    assert outputs.unique().tolist() == [0, 1.25]
    assert outputs.mean() == pytest.approx(1, abs=0.01)
    assert compiler.frame_count == 1


def replace_compiler(monkeypatch, transform):
    """Make the "compiled" block the eager one, with `transform` applied to its output."""
    monkeypatch.setattr(
        torch, "compile", lambda function, **_: lambda *inputs, **options: transform(function(*inputs, **options))
    )


def fail_after_calls(call_count):
    calls = itertools.count()

    def return_or_raise(output):
        if next(calls) >= call_count:
            raise RuntimeError("no C compiler")
        return output

    return return_or_raise


def test_auto_falls_back_to_the_eager_result_and_true_stops(cli, fit, auto_compiles, monkeypatch, caplog):
    cli(*fit, "--out", "eager", "--model.compile", "false")
    replace_compiler(monkeypatch, lambda output: output)
    cli(*fit, "--out", "faultless")
    assert get_summary("faultless")["compiled"]
    faults = {
        "no C compiler": fail_after_calls(0),
        # The comparison and one micro-batch succeed, so gradients have accumulated.
        "RuntimeError": fail_after_calls(4),
        "difference in the loss": lambda output: output.roll(1, 1),
        "difference in the gradient": lambda output: 2 * output - output.detach(),
        "eager path is nan": lambda output: output * torch.nan,
    }
    for index, (cause, transform) in enumerate(faults.items()):
        replace_compiler(monkeypatch, transform)
        caplog.clear()
        cli(*fit, "--out", f"run{index}")
        summary = get_summary(f"run{index}")
        assert not summary["compiled"]
        assert cause in summary["eager_reason"]
        assert cause in caplog.text
        assert_same_training(f"run{index}", "eager")
    with pytest.raises(InputError, match="model.compile is true, but compiled training failed .*is nan"):
        cli(*fit, "--out", "required", "--model.compile", "true")


def test_auto_does_not_compile_a_short_run_or_small_steps(cli, fit, auto_compiles, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("compiled"))
    cli(*fit, "--out", "small", "--training.micro_batch_tokens", 8192)
    assert "no step filled" in get_summary("small")["eager_reason"]
    monkeypatch.setattr(execution, "MIN_COMPILED_STAGE_SECONDS", 10**6)
    cli(*fit, "--out", "short")
    assert "too little to repay compilation" in get_summary("short")["eager_reason"]


def test_compile_true_is_rejected_on_the_plain_path(cli, fit):
    with pytest.raises(InputError, match="model.compile is true, but the plain path is not compiled"):
        cli(*fit, "--model.shared_prefix", "false", "--model.compile", "true")


def test_out_of_memory_halves_the_micro_batch_and_repeats_the_step(cli, fit, monkeypatch):
    flags = [*fit, "--model.lora.dropout", 0.3]
    cli(*flags, "--out", "halved", "--training.micro_batch_tokens", 256)
    passes = itertools.count()
    inject_fault(monkeypatch, lambda token_count: OUT_OF_MEMORY if next(passes) == 1 else None)
    cli(*flags, "--out", "retried", "--workers", 1)
    assert get_summary("retried") == get_summary("halved") | {"out_of_memory_retries": 1}
    assert_same_weights("halved", "retried")


def test_out_of_memory_in_one_conversation_checkpoints_all_layers_and_then_stops(cli, fit, monkeypatch):
    flags = [*fit, "--training.micro_batch_tokens", 1]
    errors = [OUT_OF_MEMORY]
    inject_fault(monkeypatch, lambda token_count: errors.pop() if errors else None)
    cli(*flags, "--out", "checkpointed")
    assert get_summary("checkpointed")["checkpointed_layers"] == 2
    inject_fault(monkeypatch, lambda token_count: OUT_OF_MEMORY)
    with pytest.raises(InputError, match="Out of memory"):
        cli(*fit, "--out", "failed")


FIT_WITH_FAULT_ON_RANK_1 = """
import functools, os, sys, torch
from detinfuse.cli import run_command
from detinfuse.lightning_modules.execution import MicroBatchRunner

torch.compile = functools.partial(torch.compile, backend="aot_eager")
compute_loss = MicroBatchRunner.compute_loss

def raise_out_of_memory(gradient):
    raise torch.OutOfMemoryError("CUDA out of memory")

def compute_loss_with_fault(runner, micro_batch):
    loss = compute_loss(runner, micro_batch)
    if os.environ.get("LOCAL_RANK") == "1" and micro_batch.token_count > 256:
        first_weight = next(weight for weight in runner._vlm.parameters() if weight.requires_grad)
        hook = first_weight.register_hook(lambda gradient: hook.remove() or raise_out_of_memory(gradient))
    return loss

MicroBatchRunner.compute_loss = compute_loss_with_fault
run_command(sys.argv[1:])
"""


@pytest.mark.slow
def test_one_compiled_rank_of_two_repeats_its_step_after_out_of_memory(cli, fit):
    Path("fit.py").write_text(FIT_WITH_FAULT_ON_RANK_1)
    flags = ["--trainer.devices", 2, "--model.compile", "true", "--out", "ranks"]
    command = [sys.executable, "fit.py", *map(str, fit + flags)]
    completed = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert completed.returncode == 0, completed.stderr
    assert "Rank 1 repeats its step after an error, with micro-batches of up to 256 tokens" in completed.stderr
    cli(*fit, "--out", "one_process")
    assert_same_training("ranks", "one_process")


def test_free_memory_decides_the_micro_batch_size_and_the_checkpointed_layers(cli, fit, monkeypatch):
    monkeypatch.setattr(memory_budget, "has_memory_budget", lambda device: True)
    cli_flags = [*fit, "--training.micro_batch_tokens", "auto", "--model.lora.dropout", 0.1]
    plans = []
    for free_megabytes in (200, 45, 8):
        monkeypatch.setattr(memory_budget, "get_free_memory_bytes", lambda device, size=free_megabytes: size * 10**6)
        cli(*cli_flags, "--out", f"run{free_megabytes}")
        summary = get_summary(f"run{free_megabytes}")
        plans.append((summary["micro_batch_tokens"], summary["checkpointed_layers"]))
    assert plans == [(4096, 0), (2048, 0), (2048, 2)]
    assert_same_weights("run45", "run8")


def test_a_budget_checkpoints_the_fewest_blocks_that_fit():
    budget = memory_budget.ActivationBudget(total_bytes=12_000, block_count=10, block_bytes=10, checkpoint_bytes=1)
    counts = [budget.count_checkpointed_blocks(token_count) for token_count in (100, 101, 200, 10_000)]
    # 200 tokens leave 60 bytes each: 3 kept blocks and 2 transient ones take 50, and 7 checkpoints take 7.
    assert counts == [0, 1, 7, 10]


def test_the_measured_activations_are_the_saved_tensors_without_the_weights():
    block = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 8))

    def run_three_blocks(block_function):
        states = torch.ones(5, 8, requires_grad=True)
        for _ in range(3):
            states = block_function(block, states)

    # Each block keeps its input, and the ReLU's output, which two operations save.
    assert memory_budget.measure_saved_bytes(run_three_blocks) == 3 * 5 * (8 + 16) * 4


def test_a_background_checkpoint_holds_its_own_step_while_training_continues(cli, fit, before_step, monkeypatch):
    flags = [*fit, "--training.epochs", 2, "--training.checkpoint_steps", 2]
    cli(*flags, "--out", "uninterrupted")
    monkeypatch.setattr(checkpoints, "BACKGROUND_WRITE_DEVICES", ("cpu",))
    has_reached_step_3 = threading.Event()
    write_checkpoint = checkpoints._write_checkpoint

    def write_after_step_3(checkpoint, path):
        assert has_reached_step_3.wait(60)
        write_checkpoint(checkpoint, path)

    def release_writer_and_stop(module):
        if module.global_step == 3:
            has_reached_step_3.set()
        stop_at(3)(module)

    monkeypatch.setattr(checkpoints, "_write_checkpoint", write_after_step_3)
    before_step(release_writer_and_stop)
    with pytest.raises(InputError, match="stopped by the test"):
        cli(*flags, "--out", "resumed")
    assert len(load_checkpoint("resumed")["callbacks"]["Throughput"]["losses"]) == 2
    before_step(lambda module: None)
    cli(*flags, "--out", "resumed")
    assert_same_weights("uninterrupted", "resumed")


def test_a_failed_background_write_stops_the_run(cli, fit, monkeypatch):
    def fail_in_background(checkpoint, path):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(checkpoints, "BACKGROUND_WRITE_DEVICES", ("cpu",))
    monkeypatch.setattr(checkpoints, "_write_checkpoint", fail_in_background)
    with pytest.raises(InputError, match="No space left on device"):
        cli(*fit, "--training.checkpoint_steps", 1, "--out", "run")
