"""Running a function on every rank: those that a launcher started, or else our own."""

import atexit
import io
import multiprocessing
import os
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from datetime import timedelta
from multiprocessing.synchronize import Semaphore
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from torch_lifelong.cli.hardware import Hardware
from torch_lifelong.cli.job import Job
from torch_lifelong.errors import InputWarning
from torch_lifelong.utils import distributed

Result = TypeVar("Result")
MEETING_TIME = timedelta(minutes=10)
# Below the ports that Linux hands out by itself.
PORTS = range(20_000, 32_000)
# How long our own ranks get to end once the first has.
GRACE_SECONDS = 10


class RankContext(NamedTuple):
    """Where one rank runs."""

    hardware: Hardware
    local_rank: int

    @property
    def device(self) -> torch.device:
        """This rank's device."""
        return self.hardware.devices[self.local_rank]


def run_ranks(work: Callable[[RankContext], Result], hardware: Hardware, job: Job | None) -> Result:
    """Run ``work``, which must allow pickling. With no launcher, this process is the first rank."""
    context = RankContext(hardware, job.local_rank if job else 0)
    if hardware.n_ranks == 1:
        return work(context)
    if job:
        # The group lasts, as under torchrun the same ranks run all the jobs of a sweep.
        if not dist.is_initialized():
            _join(context, job.rank, _address(job))
            atexit.register(dist.destroy_process_group)
        return _as_rank(work, context)
    with TemporaryDirectory() as folder:
        address = Path(folder, "meeting").as_uri()
        with _others(work, hardware, address), _own_group(context, address):
            return _as_rank(work, context)


def _as_rank(work: Callable[[RankContext], Result], context: RankContext) -> Result:
    """Only the first rank speaks, unless it is gone."""
    with distributed.together(), ExitStack() as silence:
        if distributed.rank():
            silence.enter_context(redirect_stdout(io.StringIO()))
            silence.enter_context(warnings.catch_warnings(action="ignore", category=InputWarning))
        try:
            with distributed.sharing_errors():
                return distributed.all_gather_object(work(context))[0]
        except distributed.SharedError as error:
            if distributed.rank() and not isinstance(error, distributed.RankLostError):
                sys.exit(1)
            raise


def _address(job: Job) -> str:
    if job.number is None:
        return "env://"
    host = "127.0.0.1"
    if job.n_nodes > 1:
        from lightning.fabric.plugins.environments.slurm import SLURMEnvironment  # slow import

        host = SLURMEnvironment.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
    port = os.environ.get("MASTER_PORT", PORTS[job.number % len(PORTS)])
    return f"tcp://{os.environ.get('MASTER_ADDR', host)}:{port}"


def _join(context: RankContext, rank: int, address: str) -> None:
    on_gpu = context.device.type == "cuda"
    if context.hardware.n_nodes == 1:  # ranks trust each other, so stay off the network if they can
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", socket.if_indextoname(1))
    if on_gpu:
        torch.cuda.set_device(context.device)
    size = context.hardware.n_ranks
    dist.init_process_group("nccl" if on_gpu else "gloo", address, MEETING_TIME, size, rank)


@contextmanager
def _own_group(context: RankContext, address: str) -> Iterator[None]:
    threads = torch.get_num_threads()
    _join(context, context.local_rank, address)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(threads // context.hardware.n_ranks, 1))
    try:
        yield
    finally:
        dist.destroy_process_group()
        torch.set_num_threads(threads)


@contextmanager
def _others(
    work: Callable[[RankContext], object], hardware: Hardware, address: str
) -> Iterator[None]:
    spawn = multiprocessing.get_context("spawn")
    ready = spawn.Semaphore(0)
    others = [
        spawn.Process(target=_follow, args=(work, RankContext(hardware, rank), address, ready))
        for rank in range(1, hardware.n_ranks)
    ]
    for each in others:
        each.start()
    try:
        for _ in others:  # or else a rank that dies while starting would be awaited for minutes
            while not ready.acquire(timeout=0.1):
                if not all(each.is_alive() for each in others):
                    raise distributed.RankLostError("A rank ended while it was starting.")
        yield
    finally:
        for each in others:
            each.join(GRACE_SECONDS)
            each.kill()


def _follow(
    work: Callable[[RankContext], object], context: RankContext, address: str, ready: Semaphore
) -> None:
    ready.release()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(distributed.RankLostError, KeyboardInterrupt), _own_group(context, address):
        _as_rank(work, context)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
