"""The uses of Lightning's and PyTorch's internals that the LightningModules need, because no public API does the job.

They are valid for lightning>=2.6.6,<2.7, the range in setup.cfg, and are tested with torch 2.14.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def align_loop_state(checkpoint: dict[str, Any], steps_per_epoch: int) -> None:
    """Set the loop counters in `checkpoint` to the start of its next step, in place.

    Lightning has no hook between a step's validation and the next step. A checkpoint from `on_train_batch_end` resumes
    without that validation. One from `on_train_batch_start`, where `StepCheckpoints` saves, has counted a batch that
    has not run, and would resume one batch late in the epoch. Checkpoints of earlier releases also hold their step
    count under automatic optimization, where a module with manual optimization does not look for it.
    """
    step = checkpoint["global_step"]
    epoch, step_in_epoch = divmod(step, steps_per_epoch)
    loop_state = checkpoint["loops"]["fit_loop"]
    batch_progress = loop_state["epoch_loop.batch_progress"]
    batch_progress["is_last_batch"] = False
    _set_counters(batch_progress["total"], step)
    _set_counters(batch_progress["current"], step_in_epoch)
    for epoch_counters in loop_state["epoch_progress"].values():
        _set_counters(epoch_counters, epoch)
        if step_in_epoch > 0:
            # Without `max_steps`, Lightning restores the batch counters only if the epoch is marked as unfinished.
            epoch_counters["ready"] = epoch + 1
    _set_counters(loop_state["epoch_loop.manual_optimization.optim_step_progress"]["total"], step)


def _set_counters(counters: dict[str, int], value: int) -> None:
    counters.update(dict.fromkeys(counters, value))


def configure_dynamo() -> AbstractContextManager[Any]:
    """Return a context in which `torch.compile` builds one graph for a language model block, and builds it once."""
    config = torch._dynamo.config
    # Inside DDP's forward, where Lightning runs `training_step`, Dynamo would split each graph at DDP's buckets. That
    # overlaps the all-reduce with the backward pass, but `VlmModule` reduces only once, after all its passes.
    settings = {"optimize_ddp": False}
    # The optional package `kernels` sets and resets a global around each attention layer. With FlexAttention between
    # the two, Dynamo replays only the first write, and recompiles. The oldest supported versions lack this setting.
    if hasattr(config, "replay_side_effects"):
        settings["replay_side_effects"] = False
    return config.patch(settings)


def exclude_from_ddp(module: nn.Module, parameter_names: Sequence[str]) -> None:
    """Keep DDP from broadcasting and reducing these parameters of `module`.

    DDP cannot handle FSDP's sharded tensors, and its constructor has no argument that excludes parameters.
    """
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, parameter_names)
