"""The whole of ``lifelong-train`` on a CSV file, with its baselines, checkpoints and report."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from scripts.benchmarks.protocol import print_table

FIRST, LARGER = (1_000, 100), [(10_000, 100), (1_000, 1_000)]
# A process of its own makes the table, as a child's peak memory starts from its parent's.
MAKE = (
    "from torch_lifelong.data.synthetic import dictionary;"
    "dictionary(n_tasks={}, n_rows={}, n_features=10).table().round(5).to_csv('t.csv', index=False)"
)


def measured(n_tasks: int, n_rows: int) -> tuple[float, float]:
    """Return the command's seconds, and its peak resident memory in GB."""
    with TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", MAKE.format(n_tasks, n_rows)], cwd=folder, check=True)
        job = (
            "-m torch_lifelong train data.path=t.csv data.task=task data.target=y trainer=cpu out=a"
            " learner=hierarchical"
        )
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, *job.split()], cwd=folder, **quiet) as run:
            usage = os.wait4(run.pid, 0)[2]
        if not Path(folder, "a", "report.html").exists():
            sys.exit(f"This failed: {job}")
        return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    """Print the table."""
    results = {size: measured(*size) for size in (FIRST, *LARGER)}
    base = results[FIRST]
    rows = (
        [
            f"{t:,}",
            f"{t * n:,}",
            f"{s:.0f}",
            f"{s / base[0]:.1f}",
            f"{gb:.2f}",
            f"{gb / base[1]:.1f}",
        ]
        for (t, n), (s, gb) in results.items()
    )
    print_table(["tasks", "rows", "seconds", "growth", "peak, GB", "growth"], rows)
