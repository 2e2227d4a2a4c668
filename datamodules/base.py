"""The base class of the DataModules, and data loaders in which each item is a complete batch."""

import gc
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from torch.utils.data import DataLoader, DistributedSampler

from detinfuse.config.schema import Config
from detinfuse.config.steps import apply_step_limits, compute_step_count
from detinfuse.datamodules.schedule import StepSchedule
from detinfuse.runs.directory import RunDirectory
from detinfuse.utils.device import select_device
from detinfuse.utils.distributed import DistributedContext
from detinfuse.utils.timing import measure_stage

DEFAULT_GPU_WORKERS = 4


class BaseDataModule(LightningDataModule, ABC):
    """A DataModule whose training loader yields one rank's part of each optimizer step.

    Its loaders partition the work among the ranks themselves, whatever the Trainer's `use_distributed_sampler` is.

    Attributes:
        distributed: This process's rank and device. `setup` takes them from the Trainer.
    """

    def __init__(self, config: Config, stage_name: str, output_directory: str | Path | None) -> None:
        super().__init__()
        self.config = config
        self.stage_name = stage_name
        self.output_directory = output_directory
        self.distributed = DistributedContext(
            select_device(config.trainer.get("accelerator")), worker_count=config.workers
        )

    @property
    def device(self) -> str:
        assert self.distributed.device
        return self.distributed.device

    @property
    @abstractmethod
    def schedule(self) -> StepSchedule:
        """The training examples of each step. The first access reads the training data."""

    @abstractmethod
    def populate_training_caches(self) -> None:
        """Read the training data, and cache what the steps need that does not depend on the module."""

    @abstractmethod
    def prepare_evaluation(self, stage: str) -> None:
        """Read the evaluation data of Lightning's `stage`, and cache what does not depend on the module."""

    def setup(self, stage: str) -> None:
        """Read the data and populate the caches. All ranks must call this, because they share the work."""
        if self.trainer:
            self.distributed = _get_distributed_context(self.trainer)._replace(worker_count=self.config.workers)
        with measure_stage("setup"):
            if stage == "fit":
                self.populate_training_caches()
            self.prepare_evaluation(stage)

    def get_total_steps(self) -> int:
        """Return the number of optimizer steps that the Trainer takes, or without a Trainer, that the config sets."""
        steps_per_epoch = self.schedule.steps_per_epoch
        if not self.trainer:
            return compute_step_count(self.config, self.stage_name, steps_per_epoch)
        return apply_step_limits(steps_per_epoch, self.trainer.max_epochs, self.trainer.max_steps)

    def get_run_directory(self) -> RunDirectory:
        """Return `output_directory`, or else the Trainer's log directory. All ranks must call this together."""
        if self.output_directory:
            return RunDirectory(self.output_directory)
        if not self.trainer:
            return RunDirectory(Path.cwd())
        return RunDirectory(self.trainer.log_dir or self.trainer.default_root_dir)

    def resolve_worker_count(self, worker_count: int | None) -> int:
        """Return `worker_count`, or for None the device's default."""
        if worker_count is not None:
            return worker_count
        # On a CPU, workers would only compete with the model for the cores.
        return 0 if self.device == "cpu" else DEFAULT_GPU_WORKERS

    def create_step_loader(
        self, collate: Callable[[int], Any], worker_count: int | None, pin_memory: bool = False
    ) -> DataLoader:
        """Return a loader that yields `collate(step)` for each remaining step of the current epoch."""
        sampler = _StepSampler(self.schedule.steps_per_epoch, self.trainer)
        return self._create_loader(range(sys.maxsize), sampler, collate, worker_count, pin_memory)

    def create_batch_loader(
        self, batches: Sequence[Any], empty_batch: Any, collate: Callable[[Any], Any], worker_count: int | None
    ) -> DataLoader:
        """Return a loader that yields `collate(batch)` for this rank's part of `batches`.

        No batch is repeated to even out the ranks. A rank without any gets `empty_batch`, since Lightning needs one.
        """
        rank_batches = batches[self.distributed.rank :: self.distributed.world_size] or [empty_batch]
        return self._create_loader(rank_batches, _LocalSampler(len(rank_batches)), collate, worker_count)

    def _create_loader(
        self,
        items: Any,
        sampler: DistributedSampler,
        collate: Callable[[Any], Any],
        worker_count: int | None,
        pin_memory: bool = False,
    ) -> DataLoader:
        """`collate` must be picklable, because workers are spawned on macOS and from Python 3.14."""
        worker_count = self.resolve_worker_count(worker_count)
        if worker_count:
            collate = partial(_collate_in_worker, collate)
        return DataLoader(
            items,
            batch_size=None,
            sampler=sampler,
            collate_fn=collate,
            num_workers=worker_count,
            pin_memory=pin_memory,
            persistent_workers=worker_count > 0,
        )


def _get_distributed_context(trainer: Trainer) -> DistributedContext:
    return DistributedContext(
        device=str(trainer.strategy.root_device),
        rank=trainer.global_rank,
        world_size=trainer.world_size,
        barrier=trainer.strategy.barrier,
        broadcast=trainer.strategy.broadcast,
        local_rank=trainer.local_rank,
    )


class _LocalSampler(DistributedSampler[int]):
    """Yields 0 to `length - 1`. Lightning would shard any sampler that is not a `DistributedSampler` a second time."""

    def __init__(self, length: int) -> None:
        super().__init__(range(length), num_replicas=1, rank=0, shuffle=False)  # type: ignore[arg-type]


class _StepSampler(_LocalSampler):
    """Yields the steps from the Trainer's `global_step` to the end of its epoch, so a run can resume mid-epoch."""

    def __init__(self, steps_per_epoch: int, trainer: Trainer | None) -> None:
        super().__init__(steps_per_epoch)
        self.trainer = trainer

    def __iter__(self) -> Iterator[int]:
        first_step = self.trainer.global_step if self.trainer else 0
        epoch_start = first_step - first_step % len(self)
        return iter(range(first_step, epoch_start + len(self)))


class _PickledBatch:
    """Unpickles as `batch`, whose tensors are copied. A worker would otherwise open a shared file for each tensor."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickle.dumps(self.batch, protocol=5),)


def _collate_in_worker(collate: Callable[[Any], Any], item: Any) -> _PickledBatch:
    # Otherwise the worker's garbage collector would write to every object, which copies the pages shared by `fork`.
    gc.freeze()
    return _PickledBatch(collate(item))
