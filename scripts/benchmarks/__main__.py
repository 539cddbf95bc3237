"""Run benchmarks on one thread: ``python -m scripts.benchmarks [name ...]``."""

import os
import sys
from importlib import import_module

NAMES = (
    "accuracy",
    "peers",
    "overhead",
    "learners",
    "batch",
    "safety",
    "ella",
    "growth",
    "simulation",
    "replay",
    "selection",
    "extraction",
    "wide",
    "bandits",
    "rates",
    "scale",
    "ranks",
    "gpu",
)

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"There is no benchmark {min(unknown)!r}; choose from {', '.join(NAMES)}.")
    # These are read when the libraries load.
    for library in ("OMP", "MKL", "OPENBLAS", "NUMBA"):
        os.environ[f"{library}_NUM_THREADS"] = "1"
    for name in sys.argv[1:] or NAMES:
        benchmark = import_module(f"scripts.benchmarks.{name}")
        print(f"{benchmark.__doc__}\n")
        benchmark.main()
