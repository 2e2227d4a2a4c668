"""The number of optimizer steps in a stage, from its epochs and the limits in the `trainer` section."""

import math

from detinfuse.config.schema import Config
from detinfuse.utils import InputError


def compute_step_count(config: Config, stage_name: str, steps_per_epoch: int, ignores_epochs: bool = False) -> int:
    """Return the steps in the stage's epochs, or `trainer.max_steps` if that is less.

    `trainer.min_steps` adds whole epochs, and `trainer.fast_dev_run` acts as `max_steps`.

    Args:
        ignores_epochs: Return `max_steps` even if it is more, to resume a run of an older release that did so.
    """
    min_epochs = math.ceil(_get_step_limit(config, "min_steps") / steps_per_epoch)
    epochs = max(config.get_stages()[stage_name].epochs, min_epochs)
    max_steps = _get_step_limit(config, "fast_dev_run") or _get_step_limit(config, "max_steps")
    if ignores_epochs and max_steps > 0:
        return max_steps
    return apply_step_limits(steps_per_epoch, epochs, max_steps)


def apply_step_limits(steps_per_epoch: int, max_epochs: int | None, max_steps: int) -> int:
    """Return the step at which the first of the Trainer's two limits ends training. None, 0 and -1 are no limit."""
    epoch_steps = steps_per_epoch * max_epochs if max_epochs else 0
    limits = [limit for limit in (epoch_steps, max_steps) if limit > 0]
    if not limits:
        raise InputError("The learning rate schedule needs a step count. Set the Trainer's max_epochs or max_steps")
    return min(limits)


def _get_step_limit(config: Config, name: str) -> int:
    """Return the Trainer's argument `name`, or 0 if it is not set."""
    limit = config.trainer.get(name)
    if limit is None:
        return 0
    if not isinstance(limit, int):
        raise InputError(f"trainer.{name} must be an integer, not {limit!r}")
    if name == "max_steps" and limit == 0:
        raise InputError("trainer.max_steps is 0, so nothing would train. Set -1 for no limit")
    return int(limit)
