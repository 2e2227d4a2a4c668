"""The rank that each launcher's environment gives a process, and the sharing of work, without starting a launcher."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
from lightning.pytorch.utilities import rank_zero_only

from detinfuse.config.schema import Config
from detinfuse.runs.directory import RunDirectory
from detinfuse.training.distributed import CoordinatedDDPStrategy
from detinfuse.training.trainer import build_trainer, suppress_lightning_warnings
from detinfuse.utils import InputError, distributed, is_first_rank
from detinfuse.utils.distributed import DistributedContext


def get_torchrun_variables(rank, world_size=2, ranks_per_node=2):
    node_rank, local_rank = divmod(rank, ranks_per_node)
    sizes = {"WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": ranks_per_node}
    return {"TORCHELASTIC_RUN_ID": "none", "RANK": rank, "LOCAL_RANK": local_rank, "GROUP_RANK": node_rank} | sizes


def get_sbatch_variables(rank, node_count=1, tasks_per_node=1):
    node_rank, local_rank = divmod(rank, tasks_per_node)
    return {
        "SLURM_JOB_NAME": "fit",
        "SLURM_NTASKS": node_count * tasks_per_node,
        "SLURM_NTASKS_PER_NODE": tasks_per_node,
        "SLURM_NNODES": node_count,
        "SLURM_PROCID": rank,
        "SLURM_NODEID": node_rank,
        "SLURM_LOCALID": local_rank,
    }


def get_srun_variables(rank, node_count=1, tasks_per_node=1):
    return get_sbatch_variables(rank, node_count, tasks_per_node) | {"SLURM_STEP_ID": 0}


@pytest.fixture
def build_launched_trainer():
    """Set a launcher's environment variables until the test ends, and build a Trainer under them."""

    def build_with_variables(variables, **options):
        os.environ.update({name: str(value) for name, value in variables.items()})
        return build_trainer(Config(trainer=options), "cpu", RunDirectory("run"), [])

    # Lightning keeps the last Trainer's rank in a global.
    with mock.patch.dict(os.environ), mock.patch.object(rank_zero_only, "rank", 0), suppress_lightning_warnings():
        yield build_with_variables


LAUNCHES = {
    "no launcher": ({}, {}, 0, 1),
    "torchrun": (get_torchrun_variables(1), {}, 1, 2),
    "torchrun on two nodes": (get_torchrun_variables(2, world_size=4), {"devices": 2}, 2, 4),
    "torchrun in sbatch": (get_sbatch_variables(0) | get_torchrun_variables(1), {"devices": 2}, 1, 2),
    "torchrun's first rank on SLURM's second node": (get_srun_variables(1, 2) | get_torchrun_variables(0, 4), {}, 0, 4),
    "srun": (get_srun_variables(3, 2, 2), {}, 3, 4),
    "srun with RANK exported once": (get_srun_variables(1, 1, 2) | {"RANK": 0}, {"devices": 2}, 1, 2),
    "sbatch without srun": (get_sbatch_variables(0, 1, 4), {}, 0, 1),
    "Lightning in a job of one task": (get_srun_variables(0), {"devices": 2}, 0, 2),
    "its child process": (get_srun_variables(0) | {"LOCAL_RANK": 1, "NODE_RANK": 0}, {"devices": 2}, 1, 2),
    "RANK per node, first node": ({"RANK": 0, "WORLD_SIZE": 2}, {"devices": 2, "num_nodes": 2}, 0, 4),
    "RANK per node, child": ({"RANK": 0, "LOCAL_RANK": 1, "NODE_RANK": 0}, {"devices": 2, "num_nodes": 2}, 1, 4),
    "RANK per node, second node": ({"RANK": 1, "WORLD_SIZE": 2}, {"devices": 2, "num_nodes": 2}, 2, 4),
    "RANK per process": ({"RANK": 3, "LOCAL_RANK": 1}, {"devices": 2, "num_nodes": 2}, 3, 4),
}


@pytest.mark.parametrize(("variables", "options", "rank", "world_size"), LAUNCHES.values(), ids=LAUNCHES)
def test_a_process_has_its_launchers_rank(build_launched_trainer, variables, options, rank, world_size):
    trainer = build_launched_trainer(variables, **options)
    assert (trainer.global_rank, trainer.world_size) == (rank, world_size)
    assert is_first_rank() == (rank == 0)


def test_slurm_does_not_requeue_from_a_checkpoint_of_lightnings(build_launched_trainer):
    trainer = build_launched_trainer(get_srun_variables(0, 1, 2), devices=2)
    assert trainer.strategy.cluster_environment.auto_requeue is False


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        (get_torchrun_variables(1), {"devices": 1}, "RANK=1.*trainer.devices=1"),
        (get_torchrun_variables(0), {"devices": 3}, "does not match the world size"),
        ({"RANK": 1, "WORLD_SIZE": 2}, {"devices": 2}, "RANK=1.*trainer.num_nodes=1"),
        ({"SLURM_NTASKS": 2, "SLURM_PROCID": 0}, {"devices": 2}, "--ntasks-per-node=2"),
        ({}, {"timeout_seconds": "1h"}, "trainer.timeout_seconds must be an integer"),
    ],
)
def test_settings_that_contradict_the_launcher_are_rejected(build_launched_trainer, variables, options, message):
    with pytest.raises(InputError, match=message):
        build_launched_trainer(variables, **options)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_timeout_reaches_the_process_group(build_launched_trainer, strategy):
    trainer = build_launched_trainer(get_torchrun_variables(0, 1, 1), strategy=strategy, timeout_seconds=7200)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    with mock.patch("torch.distributed.init_process_group") as init_process_group:
        trainer.strategy.setup_environment()
    assert init_process_group.call_args.kwargs["timeout"] == timedelta(hours=2)


def test_the_arguments_of_a_ddp_strategy_are_kept(build_launched_trainer):
    strategy = {"class_path": "lightning.pytorch.strategies.DDPStrategy", "init_args": {"process_group_backend": "mpi"}}
    trainer = build_launched_trainer({}, strategy=strategy, devices=2)
    assert isinstance(trainer.strategy, CoordinatedDDPStrategy) and trainer.strategy.process_group_backend == "mpi"


def test_a_study_is_rejected_under_a_launcher(cli, monkeypatch):
    Path("study.yaml").write_text("recipe: smolvlm_tfi.yaml\narms: {only: null}\n")
    for name, value in get_torchrun_variables(0).items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(InputError, match="starts each arm's ranks itself"):
        cli("study", "--config", "study.yaml")


def run_on_threads(function, world_size):
    """Call `function(context)` on one thread per rank, and return the results in rank order."""
    barrier = threading.Barrier(world_size, timeout=30)
    sent_values = {}

    def run_rank(rank):
        def broadcast_value(value, source=0):
            sent_values[rank] = value
            barrier.wait()
            received = sent_values[source]
            barrier.wait()
            return received

        return function(DistributedContext("cpu", rank, world_size, barrier.wait, broadcast_value, local_rank=rank))

    with ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(run_rank, range(world_size)))


@pytest.mark.parametrize("item_count", [0, 1, 7, 13])
def test_every_item_goes_to_one_rank(monkeypatch, item_count):
    monkeypatch.setattr(distributed, "ITEMS_PER_SHARD", 2)
    shards = run_on_threads(
        lambda context: [item for shard in context.iter_shards(range(item_count)) for item in shard], 3
    )
    assert shards == [list(range(rank, item_count, 3)) for rank in range(3)]


def test_a_nodes_ranks_load_one_at_a_time():
    load_order = []
    run_on_threads(lambda context: context.run_serially(lambda: load_order.append(context.rank)), 3)
    assert load_order == [0, 1, 2]
