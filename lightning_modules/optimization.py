"""The optimizer and the learning rate scheduler of a training stage: the defaults, or classes named by `class_path`."""

import inspect
import io
import math
import pickle
import warnings
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from detinfuse.config.extensions import call_constructor, convert_init_args, get_class_identity, import_class
from detinfuse.config.training import TrainingConfig
from detinfuse.utils import InputError

# A scheduler's parameter of one of these names gets the stage's step count, unless its `init_args` set the length.
STEP_COUNT_PARAMETERS = ("T_max", "total_steps", "num_training_steps")


def compute_learning_rate_factor(step: int, warmup: float, total_steps: int) -> float:
    """Return the default schedule's fraction of the peak learning rate. It is never 0, so no step is wasted."""
    warmup_steps = math.ceil(warmup * total_steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    decay_steps = max(total_steps - warmup_steps, 1)
    return (1 + math.cos(math.pi * (step - warmup_steps) / decay_steps)) / 2


def build_optimizer(stage: TrainingConfig, stage_name: str, parameter_groups: list[dict[str, Any]]) -> Optimizer:
    """Return the stage's optimizer. Each of `parameter_groups` has its peak `lr`."""
    if not stage.optimizer:
        return torch.optim.AdamW(parameter_groups, weight_decay=stage.weight_decay, fused=True)
    key = f"{stage_name}.optimizer"
    subject = f"{key}.class_path {stage.optimizer.class_path}"
    optimizer_class = import_class(stage.optimizer.class_path, Optimizer, key)
    # Lightning always passes a closure. The gradients are complete by then, so it computes nothing.
    closure = inspect.signature(optimizer_class.step).parameters.get("closure")
    if not closure or closure.default is closure.empty or inspect.unwrap(optimizer_class.step) is Optimizer.step:
        raise InputError(f"{subject} must implement step(closure=None), and must not need the closure's loss")
    parameters = inspect.signature(optimizer_class).parameters
    if stage.weight_decay and "weight_decay" not in parameters:
        raise InputError(f"{stage_name}.weight_decay is {stage.weight_decay}, but {subject} has no such parameter")
    stage_arguments = {"lr": parameter_groups[0]["lr"], "weight_decay": stage.weight_decay}
    init_args = {name: value for name, value in stage_arguments.items() if name in parameters}
    init_args |= convert_init_args(optimizer_class, stage.optimizer.init_args, key)
    return call_constructor(partial(optimizer_class, parameter_groups), init_args, key)


def find_step_count_parameters(stage: TrainingConfig, stage_name: str) -> list[str]:
    """Return the parameters of the class in `lr_scheduler` that get the stage's step count."""
    scheduler = stage.lr_scheduler
    if not scheduler or scheduler.init_args.keys() & {*STEP_COUNT_PARAMETERS, "steps_per_epoch"}:
        return []
    scheduler_class = import_class(scheduler.class_path, LRScheduler, f"{stage_name}.lr_scheduler")
    return [name for name in inspect.signature(scheduler_class).parameters if name in STEP_COUNT_PARAMETERS]


def build_lr_scheduler(stage: TrainingConfig, stage_name: str, optimizer: Optimizer, total_steps: int) -> LRScheduler:
    """Return the stage's scheduler, which is stepped after each optimizer step."""
    if not stage.lr_scheduler:
        # `LambdaLR` would save the attributes of a `partial` in checkpoints.
        return LambdaLR(optimizer, lambda step: compute_learning_rate_factor(step, stage.warmup, total_steps))
    key = f"{stage_name}.lr_scheduler"
    scheduler_class = import_class(stage.lr_scheduler.class_path, LRScheduler, key)
    init_args = dict.fromkeys(find_step_count_parameters(stage, stage_name), total_steps)
    init_args |= convert_init_args(scheduler_class, stage.lr_scheduler.init_args, key)
    try:
        return call_constructor(partial(scheduler_class, optimizer), init_args, key)
    except NotImplementedError:
        raise InputError(f"{key}.class_path {stage.lr_scheduler.class_path} does not implement get_lr") from None


def check_optimization(stage: TrainingConfig, stage_name: str, total_steps: int) -> None:
    """Construct the stage's classes for a placeholder parameter, and run through the schedule. No model is needed.

    Raises:
        InputError: A class rejects its arguments, cannot be stepped, or has a state that a checkpoint cannot restore.
    """
    if not (stage.optimizer or stage.lr_scheduler):
        return
    parameter_group = {"name": "placeholder", "params": [torch.nn.Parameter(torch.ones(2, 2))], "lr": 1e-3}
    optimizer = build_optimizer(stage, stage_name, [parameter_group])
    scheduler = build_lr_scheduler(stage, stage_name, optimizer, total_steps)
    # PyTorch warns that the optimizer has not stepped. An optimizer that needs a GPU could not step here.
    with warnings.catch_warnings(action="ignore"):
        try:
            for _ in range(total_steps):
                scheduler.step()
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{stage_name}.lr_scheduler: {type(scheduler).__name__}.step() is called without arguments after each "
                f"of the {total_steps} optimizer steps, and fails ({error})"
            ) from error
    _check_state_loads(optimizer, f"{stage_name}.optimizer")
    _check_state_loads(scheduler, f"{stage_name}.lr_scheduler")


def _check_state_loads(component: Optimizer | LRScheduler, key: str) -> None:
    buffer = io.BytesIO()
    try:
        torch.save(component.state_dict(), buffer)
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise InputError(
            f"{key}: {type(component).__name__}.state_dict() must hold only tensors and built-in values, because a run "
            "resumes from a checkpoint that is loaded with weights_only=True"
        ) from None


def get_optimization_identity(stage: TrainingConfig, stage_name: str) -> dict[str, Any]:
    """Return the identity of the stage's `optimizer` and `lr_scheduler`, for those that are set."""
    class_configs = {"optimizer": stage.optimizer, "lr_scheduler": stage.lr_scheduler}
    return {
        name: get_class_identity(class_config, f"{stage_name}.{name}")
        for name, class_config in class_configs.items()
        if class_config
    }
