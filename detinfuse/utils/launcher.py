"""This process's rank and its job's topology, read from the launcher's environment variables without PyTorch.

Launchers take precedence in Lightning's order: torchrun, then SLURM, then any other.
"""

import os

# Some schedulers set RANK once per node. Lightning's child processes inherit it, and differ only in LOCAL_RANK.
RANK_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "NODE_RANK",
    "GROUP_RANK",
    "SLURM_PROCID",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "JSM_NAMESPACE_RANK",
)


def is_torchrun_worker() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_slurm_worker() -> bool:
    """Return whether SLURM starts the ranks. It does not in a job of one task, or in an interactive one."""
    is_interactive = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    return int(os.environ.get("SLURM_NTASKS", "1")) > 1 and not is_interactive and not is_torchrun_worker()


def is_first_rank() -> bool:
    """Return whether this process is global rank 0, which locks the run directory and prints the messages."""
    if is_torchrun_worker():
        return os.environ["RANK"] == "0"
    variables = ("SLURM_PROCID", "LOCAL_RANK") if is_slurm_worker() else RANK_VARIABLES
    return all(os.environ.get(name, "0") == "0" for name in variables)


def get_launcher_topology() -> dict[str, int]:
    """Return the Trainer's `devices` and `num_nodes` if torchrun or srun started this process, or else {}."""
    if is_torchrun_worker():
        device_count = int(os.environ["LOCAL_WORLD_SIZE"])
        return {"devices": device_count, "num_nodes": int(os.environ["WORLD_SIZE"]) // device_count}
    # A batch script has SLURM_NTASKS too, but only srun sets SLURM_STEP_ID.
    if is_slurm_worker() and "SLURM_STEP_ID" in os.environ:
        node_count = int(os.environ["SLURM_NNODES"])
        return {"devices": int(os.environ["SLURM_NTASKS"]) // node_count, "num_nodes": node_count}
    return {}


def get_rank_and_world_size() -> tuple[int, int]:
    """Return the global rank and the number of ranks under torchrun or SLURM, or else (0, 1)."""
    for rank_variable, size_variable in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS")):
        if rank_variable in os.environ and size_variable in os.environ:
            return int(os.environ[rank_variable]), int(os.environ[size_variable])
    return 0, 1
