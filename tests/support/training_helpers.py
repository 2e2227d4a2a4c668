"""Helpers for tests that train a vision-language model."""

from pathlib import Path

import safetensors.torch
import torch
import transformers

from detinfuse.utils import InputError


def load_adapter_weights(run):
    return safetensors.torch.load_file(Path(run) / "adapter/adapter_model.safetensors")


def assert_same_weights(expected_run, actual_run, tolerance=0.0):
    """Assert that the adapters differ by at most `tolerance`, relative to the norm of the expected LoRA B weights."""
    expected = load_adapter_weights(expected_run)
    actual = load_adapter_weights(actual_run)
    assert expected.keys() == actual.keys()
    difference_norm = torch.cat([(expected[name] - actual[name]).flatten() for name in expected]).norm()
    lora_b_norm = torch.cat([expected[name].flatten() for name in expected if "lora_B" in name]).norm()
    assert difference_norm <= tolerance * lora_b_norm


def stop_at(step, stage_name=None):
    """Return a hook for `before_step` that raises at `step` of the stage `stage_name`, or of any stage."""

    def raise_at_step(module):
        if module.global_step == step and stage_name in (None, module.stage_name):
            raise InputError("stopped by the test")

    return raise_at_step


def compute_learning_rates(peak_rate, warmup_steps, step_count):
    """Return each step's expected learning rate: transformers' cosine schedule, with a warmup that starts above 0."""
    optimizer = torch.optim.SGD([torch.zeros(1)], peak_rate)
    [get_factor] = transformers.get_cosine_schedule_with_warmup(optimizer, warmup_steps, step_count).lr_lambdas
    return [peak_rate * get_factor(step + 1 if step < warmup_steps else step) for step in range(step_count)]
