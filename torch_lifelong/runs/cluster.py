"""What a launcher tells a process about the job that it is one rank of.

Lightning's cluster environments take seconds to import, and describe a whole Slurm job, where
the ranks are those of one step.
"""

import os
from typing import NamedTuple


class Job(NamedTuple):
    """This process's place among ranks that something else has started."""

    rank: int
    n_ranks: int
    local_rank: int
    n_nodes: int
    remedy: str  # how to start another number of ranks
    number: int | None  # tells the job from others nearby; none if the launcher set an address


def launched_job() -> Job | None:
    """Read the variables of torchrun, submitit or srun, if one of them started this process."""

    def read(*names: str, prefix: str = "") -> list[int]:
        return [int(os.environ[prefix + name]) for name in names]

    by_submitit = "hydra.launcher.tasks_per_node and hydra.launcher.nodes"
    if {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"} <= os.environ.keys():
        rank, size, local, per_node = read("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        remedy = "torchrun's --nproc-per-node and --nnodes"
        return Job(rank, size, local, size // per_node, remedy, None)
    if executor() == "local":
        rank, size, number = read("GLOBALID", "NTASKS", "JOB_ID", prefix="SUBMITIT_LOCAL_")
        return Job(rank, size, rank, 1, by_submitit, number)
    # A batch script or a shell in an allocation is no rank: it may start its own.
    if "SLURM_STEP_NUM_TASKS" in os.environ and "SLURM_PTY_PORT" not in os.environ:
        names = ("PROCID", "STEP_NUM_TASKS", "LOCALID", "STEP_NUM_NODES", "JOB_ID", "STEP_ID")
        rank, size, local, nodes, job, step = read(*names, prefix="SLURM_")
        remedy = by_submitit if executor() else "srun's --ntasks-per-node and --nodes"
        return Job(rank, size, local, nodes, remedy, 16 * job + step)
    return None


def executor() -> str | None:
    """Name submitit's executor, if that runs this process and so reports its result elsewhere."""
    return os.environ.get("SUBMITIT_EXECUTOR")


def is_restarted() -> bool:
    """Tell whether Slurm or torchrun has started this job before."""
    counts = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
    return any(os.environ.get(name, "0") != "0" for name in counts)
