"""The Trainer's strategy and cluster environment for a job of several ranks."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment, SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry

from detinfuse.utils import InputError
from detinfuse.utils.launcher import RANK_VARIABLES, get_launcher_topology, is_first_rank, is_torchrun_worker
from detinfuse.utils.timing import measure_stage

T = TypeVar("T")

# Two weeks, which fits in a 32-bit count of milliseconds.
MAX_TIMEOUT_SECONDS = 14 * 24 * 3600

# The `devices` and `num_nodes` of the ranks that an earlier `fit` or `test` of this process started.
_running_topology: dict[str, Any] = {}


class CoordinatedDDPStrategy(DDPStrategy):
    """DDP whose barriers and object broadcasts use a separate process group, which has no practical timeout.

    They wait for work of unbounded length on another rank, such as a download, a detection pass or fitting the
    arbiter. A rank that exits closes its sockets, which ends the wait. Gradients use the default group and its timeout.
    """

    _coordination_group: dist.ProcessGroup | None = None

    def setup_environment(self) -> None:
        with measure_stage("setup"):
            super().setup_environment()
        if self.world_size > 1:
            self._coordination_group = _get_coordination_group(dist.group.WORLD)
            devices = self.parallel_devices or []
            device_setting = len(devices) if self.root_device.type == "cpu" else [device.index for device in devices]
            _running_topology.update(devices=device_setting, num_nodes=self.num_nodes)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._coordination_group is None:
            super().barrier(*args, **kwargs)
            return
        with _report_lost_rank():
            dist.barrier(self._coordination_group)

    def broadcast(self, obj: T, src: int = 0) -> T:
        if self._coordination_group is None:
            return super().broadcast(obj, src)
        objects = [obj]
        with _report_lost_rank():
            dist.broadcast_object_list(objects, src, self._coordination_group, torch.device("cpu"))
        return objects[0]


@functools.cache
def _get_coordination_group(default_group: dist.ProcessGroup) -> dist.ProcessGroup:
    """Return a gloo group of the same ranks. Unlike NCCL, gloo waits without using the GPU and detects an exit."""
    member_ranks = dist.get_process_group_ranks(default_group)
    return cast(dist.ProcessGroup, dist.new_group(member_ranks, timedelta(seconds=MAX_TIMEOUT_SECONDS), "gloo"))


@contextmanager
def _report_lost_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise InputError(f"Lost the connection to another rank. That rank's output has the cause ({error})") from None


class _NodeRankEnvironment(LightningEnvironment):
    """Lightning's default environment with a given node rank, for a scheduler that sets RANK but not NODE_RANK."""

    def __init__(self, node_rank: int) -> None:
        super().__init__()
        self._fixed_node_rank = node_rank

    def node_rank(self) -> int:
        return self._fixed_node_rank


def get_default_topology() -> dict[str, Any]:
    """Return the Trainer's `devices` and `num_nodes` for the ranks that are running already, if there are any."""
    return get_launcher_topology() | (_running_topology if dist.is_initialized() else {})


def get_strategy_setting(user_setting: str | dict[str, Any], timeout: timedelta | None) -> dict[str, Any] | None:
    """Return a `trainer.strategy` setting for a `CoordinatedDDPStrategy` with the arguments of `user_setting`.

    Args:
        user_setting: A name or a class path that Lightning resolves to `DDPStrategy`.
        timeout: The timeout of the default process group. None keeps that of `user_setting`, or Lightning's.

    Returns:
        None if `user_setting` spawns or forks the ranks, which then would not run the whole command.
    """
    if isinstance(user_setting, dict):
        arguments = user_setting.get("init_args", {}) | user_setting.get("dict_kwargs", {})
    else:
        arguments = StrategyRegistry[user_setting]["init_params"] if user_setting in StrategyRegistry else {}
    if arguments.get("start_method", "popen") != "popen":
        return None
    # No buffer changes in training, and the ranks run unequal numbers of forward passes.
    arguments = {"broadcast_buffers": False} | arguments
    if timeout:
        arguments["timeout"] = str(timeout)
    return {"class_path": f"{__name__}.{CoordinatedDDPStrategy.__name__}", "dict_kwargs": arguments}


def select_cluster_environment(user_environment: ClusterEnvironment | None) -> ClusterEnvironment | None:
    """Return the cluster environment for the Trainer's plugins, or None if Lightning's own detection works."""
    environment = user_environment
    if environment is None and not is_torchrun_worker():
        if os.environ.get("SLURM_NTASKS") == "1":
            # In a job of one task, `SLURMEnvironment` would start no further rank, whatever `devices` is.
            environment = LightningEnvironment()
        elif SLURMEnvironment.detect():
            environment = SLURMEnvironment()
    if isinstance(environment, SLURMEnvironment):
        # A requeued job runs the same command, which resumes from the run's own checkpoint.
        environment.auto_requeue = False
    return environment


def find_node_rank_environment(trainer: Trainer) -> ClusterEnvironment | None:
    """Return an environment that derives the node rank from RANK, if `trainer` would otherwise ignore that variable."""
    has_only_rank = os.environ.keys() & {"RANK", "NODE_RANK", "GROUP_RANK"} == {"RANK"}
    if not (has_only_rank and isinstance(getattr(trainer.strategy, "cluster_environment", None), LightningEnvironment)):
        return None
    # Without LOCAL_RANK, RANK is set once per node.
    ranks_per_node = trainer.num_devices if "LOCAL_RANK" in os.environ else 1
    return _NodeRankEnvironment(int(os.environ["RANK"]) // ranks_per_node)


def check_topology(trainer: Trainer) -> None:
    """Raise `InputError` if the Trainer's `devices` and `num_nodes` contradict the launcher's variables."""
    if trainer.is_global_zero != is_first_rank() or trainer.global_rank >= trainer.world_size:
        variables = ", ".join(f"{name}={os.environ[name]}" for name in RANK_VARIABLES if name in os.environ)
        raise InputError(
            f"This process was started with {variables}, which does not match trainer.devices={trainer.num_devices} "
            f"and trainer.num_nodes={trainer.num_nodes}. Set them to the job's ranks per node and its node count"
        )
    if isinstance(trainer.strategy, DDPStrategy) and trainer.strategy.cluster_environment:
        try:
            trainer.strategy.cluster_environment.validate_settings(trainer.num_devices, trainer.num_nodes)
        except ValueError as error:
            raise InputError(f"trainer: {error}") from None
