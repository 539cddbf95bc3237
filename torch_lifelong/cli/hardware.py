"""From the ``trainer`` config to the devices of a run, checked before any work."""

from typing import Any, NamedTuple

import torch

from torch_lifelong.cli.job import Job
from torch_lifelong.errors import InputError, require, require_count
from torch_lifelong.extractors.base import check_precision

# The rest of the config goes to Lightning as it is.
OWN_KEYS = ("accelerator", "devices", "num_nodes", "precision")


class Hardware(NamedTuple):
    """The device of each of a node's ranks, and the number of nodes."""

    devices: list[torch.device]
    n_nodes: int

    @property
    def n_ranks(self) -> int:
        """The number of ranks on all nodes."""
        return len(self.devices) * self.n_nodes


def requested_hardware(trainer: dict[str, Any], job: Job | None) -> Hardware:
    """Return what the config asks for, unless the machine or the job lacks it."""
    accelerator, wanted, n_nodes, precision = (trainer[key] for key in OWN_KEYS)
    # Apple's GPUs are left out, as they have no float64.
    known = accelerator in ("auto", "cpu", "gpu", "cuda")
    require(known, "trainer.accelerator", accelerator, "auto, cpu or gpu")
    require_count("trainer.num_nodes", n_nodes)
    check_precision(precision, "trainer.precision")
    n_gpus = 0 if accelerator == "cpu" else torch.cuda.device_count()
    if accelerator in ("gpu", "cuda") and not n_gpus:
        cause = "sees none" if torch.version.cuda else "was built without CUDA"
        raise InputError(
            f"The trainer asks for a GPU, but torch {torch.__version__} {cause}. "
            "trainer.accelerator=cpu does without."
        )
    if wanted in ("auto", -1):
        wanted = job.n_ranks // job.n_nodes if job else n_gpus or 1
    if not (n_gpus and isinstance(wanted, list)):
        require_count("trainer.devices", wanted)
        wanted = list(range(wanted))
    distinct = all(isinstance(each, int) for each in wanted) and len(set(wanted)) == len(wanted)
    require(distinct and bool(wanted), "trainer.devices", wanted, "a list of different GPUs")
    if n_gpus and (absent := [index for index in wanted if index not in range(n_gpus)]):
        raise InputError(
            f"trainer.devices needs GPU {absent[-1]}, but torch sees {n_gpus}, numbered from 0."
        )
    devices = [torch.device("cuda", index) if n_gpus else torch.device("cpu") for index in wanted]
    _check_job(hardware := Hardware(devices, n_nodes), job)
    return hardware


def _check_job(hardware: Hardware, job: Job | None) -> None:
    if job is None and hardware.n_nodes > 1:
        raise InputError(
            f"trainer.num_nodes is {hardware.n_nodes}, but this job has one node. Start the ranks "
            "with torchrun, srun or --multirun hydra/launcher=slurm."
        )
    if job and (job.n_ranks, job.n_nodes) != (hardware.n_ranks, hardware.n_nodes):
        raise InputError(
            f"The trainer asks for {hardware.n_ranks} rank(s) on {hardware.n_nodes} node(s), but "
            f"the job has {job.n_ranks} on {job.n_nodes}. Set trainer.devices="
            f"{job.n_ranks // job.n_nodes} trainer.num_nodes={job.n_nodes}, or change {job.remedy}."
        )
