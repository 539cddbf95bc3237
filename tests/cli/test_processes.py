import os
import signal
import subprocess
import sys
import time

import pytest

TRAIN = [sys.executable, "-m", "torch_lifelong", "train"]
JOB = ["data=sparse", "data.n_tasks=120", "checkpoint.every=7"]
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}


def finish(arguments, folder):
    done = subprocess.run(arguments, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def interrupt(arguments, folder, how):
    """Stop a run once it has written a new checkpoint, and return its exit status."""
    checkpoint = folder / "b" / "checkpoint.ckpt"

    def stamp():
        return checkpoint.exists() and checkpoint.stat().st_mtime_ns

    before = stamp()
    with subprocess.Popen(arguments, cwd=folder, env=ENVIRONMENT) as run:
        while stamp() == before and run.poll() is None:
            time.sleep(0.002)
        run.send_signal(how)
    return run.returncode


@pytest.mark.parametrize("learner", ["hierarchical", "ella", "ewa_ll"])
def test_a_killed_run_ends_bit_identical(learner, command, tmp_path):
    job = [*TRAIN, *JOB, f"learner={learner}", "out=b"]
    command("train", *JOB, f"learner={learner} out=a")
    assert interrupt(job, tmp_path, signal.SIGKILL) == -signal.SIGKILL
    assert interrupt(job, tmp_path, signal.SIGTERM) == 128 + signal.SIGTERM
    assert "Resuming" in finish(job, tmp_path)
    for name in ("model.pt", "tasks.csv", "summary.json"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


def test_imports_run_one_way(tmp_path):
    probe = "import sys, {}; print(sorted({{'torch', 'lightning', 'hydra'}} & set(sys.modules)))"
    for module, loaded in [("cli.main", ["hydra"]), ("model", ["torch"])]:
        said = finish([sys.executable, "-c", probe.format(f"torch_lifelong.{module}")], tmp_path)
        assert said.strip() == str(loaded)
