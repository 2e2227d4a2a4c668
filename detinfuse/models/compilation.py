"""The safeguards of `model.compile`: comparing a compiled path with the eager one, and reporting its failure."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from detinfuse.utils import InputError

logger = logging.getLogger(__name__)

# The device types on which `auto` compiles.
AUTO_COMPILED_DEVICES = ("cuda",)
MAX_CAUSE_CHARACTERS = 500


class MismatchError(Exception):
    """A compiled path's result differs from the eager result by more than rounding."""


def check_agreement(name: str, compiled: Sequence[Tensor], eager: Sequence[Tensor], tolerance: float) -> float:
    """Return the L2 distance between two results, relative to the norm of `eager`.

    Args:
        name: What the tensors are, for the error message.

    Raises:
        MismatchError: The distance exceeds `tolerance`, or is not a number.
    """
    distances = [(actual.float() - expected.float()).norm() for actual, expected in zip(compiled, eager, strict=True)]
    eager_norm = torch.stack([expected.float().norm() for expected in eager]).norm()
    difference = float(torch.stack(distances).norm() / eager_norm.clamp(min=torch.finfo(torch.float32).tiny))
    if not difference <= tolerance:
        raise MismatchError(
            f"the relative difference in {name} from the eager path is {difference:.3g}, and the limit is {tolerance}"
        )
    return difference


def report_compile_failure(mode: bool | str, component: str, error: Exception) -> str:
    """Log that `component` runs eagerly because of `error`, and return the cause in one line.

    Args:
        mode: The value of `model.compile`.

    Raises:
        InputError: `mode` is true, which allows no fallback.
    """
    cause = " ".join(f"{type(error).__name__}: {error}".split())[:MAX_CAUSE_CHARACTERS]
    if mode is True:
        raise InputError(
            f"model.compile is true, but compiled {component} failed ({cause}). Set it to auto or false"
        ) from error
    logger.warning(f"Compiled {component} failed, and runs eagerly instead ({cause}).")
    return cause
