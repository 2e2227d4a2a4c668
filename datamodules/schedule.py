"""Assigns conversations to optimizer steps, as a function of only the seed and the epoch.

The result is therefore independent of the number of ranks, and resuming needs only the step number.
"""

import math
from collections.abc import Sequence

import numpy as np


def shuffle_groups(
    image_indices: np.ndarray, max_branches: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Group up to `max_branches` conversations that share an image, and shuffle the groups.

    Args:
        image_indices: Shape (n,): the image of each conversation. One with -1 has no image, and forms its own group.

    Returns:
        The conversation indices in training order, and their ascending group IDs. Both have shape (n,).
    """
    indices = rng.permutation(len(image_indices))
    indices = indices[np.argsort(image_indices[indices], kind="stable")]
    sorted_images = image_indices[indices]
    offset_in_image = np.arange(len(indices)) - np.searchsorted(sorted_images, sorted_images)
    is_group_start = (offset_in_image % max_branches == 0) | (sorted_images < 0)
    group_ids = np.cumsum(is_group_start) - 1
    group_ids = rng.permutation(group_ids[-1] + 1)[group_ids]
    order = np.argsort(group_ids, kind="stable")
    return indices[order], group_ids[order]


def partition_by_cost(costs: Sequence[float], world_size: int) -> list[list[int]]:
    """Return the indices of `costs` for each rank. In descending order of cost, each goes to the least loaded rank."""
    partitions: list[list[int]] = [[] for _ in range(world_size)]
    loads = [0.0] * world_size
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        rank = loads.index(min(loads))
        partitions[rank].append(index)
        loads[rank] += costs[index]
    return partitions


class StepSchedule:
    """Maps each optimizer step to its `batch_size` conversations. `shuffle_groups` describes the other arguments."""

    def __init__(self, image_indices: np.ndarray, batch_size: int, max_branches: int, seed: int) -> None:
        self.image_indices = image_indices
        self.batch_size = batch_size
        self.max_branches = max_branches
        self.seed = seed
        self.steps_per_epoch = math.ceil(len(image_indices) / batch_size)
        self._cached_epoch = -1

    def get_used_indices(self, step_count: int) -> Sequence[int]:
        """Return the conversation indices of the first `step_count` steps, so that a short run prepares only those."""
        if step_count >= self.steps_per_epoch:
            return range(len(self.image_indices))
        return np.concatenate([group for step in range(step_count) for group in self.get_groups(step)]).tolist()

    def get_groups(self, step: int) -> list[np.ndarray]:
        """Return the conversation indices of `step` for all ranks, in groups that share an image."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        if epoch != self._cached_epoch:
            rng = np.random.default_rng([self.seed, epoch])
            self._indices, self._group_ids = shuffle_groups(self.image_indices, self.max_branches, rng)
            self._cached_epoch = epoch
        batch = slice(step_in_epoch * self.batch_size, (step_in_epoch + 1) * self.batch_size)
        group_starts = np.flatnonzero(np.diff(self._group_ids[batch])) + 1
        return np.split(self._indices[batch], group_starts)
