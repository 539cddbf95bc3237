"""Real processes on loopback, forked from a server that has already imported torch."""

import multiprocessing
import os
import socket
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from torch_lifelong.cli.main import launch
from torch_lifelong.utils import distributed

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["torch_lifelong.runs.fit", "torch_lifelong.runs.results"])
QUIET = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
PATIENCE = 240


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Run:
    """`lifelong-train` on some ranks, started as torchrun would. Each first calls `prepare`."""

    def __init__(self, folder, arguments, n_ranks=1, n_nodes=1, prepare=None, environment=None):
        self.logs = [Path(tempfile.mkdtemp(dir=folder), "said") for _ in range(n_ranks)]
        per_node, port = n_ranks // n_nodes, free_port()
        trainer = f"trainer=cpu trainer.devices={per_node} trainer.num_nodes={n_nodes}"
        self.ranks = []
        for rank, log in enumerate(self.logs):
            own = {"RANK": rank, "WORLD_SIZE": n_ranks, "LOCAL_RANK": rank % per_node}
            own |= {"LOCAL_WORLD_SIZE": per_node, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            variables = os.environ | QUIET | own | (environment or {})
            settings = (folder, f"{arguments} {trainer}".split(), variables, log, prepare)
            self.ranks.append(SERVER.Process(target=_train, args=settings))
            self.ranks[-1].start()

    def is_alive(self):
        return all(each.is_alive() for each in self.ranks)

    def send(self, number, rank=0):
        os.kill(self.ranks[rank].pid, number)

    def wait(self):
        for each in self.ranks:
            each.join(PATIENCE)
            each.kill()
        return [each.exitcode for each in self.ranks]

    def said(self, rank=0):
        return self.logs[rank].read_text()

    def finish(self):
        assert set(self.wait()) == {0}, [log.read_text() for log in self.logs]
        return self.said()


def _train(folder, arguments, variables, log, prepare):
    os.chdir(folder)
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)
    sys.stdout = sys.stderr = log.open("w", buffering=1)
    sys.argv = ["lifelong-train", *arguments]
    if prepare:
        prepare()
    launch("train")


def on_ranks(work, n_ranks):
    """Return what `work` gives on each of some ranks."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _work, (work, n_ranks, Path(folder)), n_ranks, start_method="forkserver"
        )
        return [torch.load(Path(folder, str(rank)), weights_only=False) for rank in range(n_ranks)]


def _work(rank, work, n_ranks, folder):
    os.environ.update(QUIET)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "meeting").as_uri(), world_size=n_ranks, rank=rank)
    with distributed.together():
        torch.save(work(), folder / str(rank))
        distributed.all_gather_object(None)
    dist.destroy_process_group()
