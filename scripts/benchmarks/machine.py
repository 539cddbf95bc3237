"""What the figures are measured on."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from scripts.benchmarks.protocol import print_table

PACKAGES = ("torch", "lightning", "numpy", "river", "scikit-learn", "lightgbm", "statsmodels")


def main() -> None:
    """Print the table."""
    about = Path("/proc/cpuinfo")
    model = about.exists() and re.search(r"model name\s*: (.*)", about.read_text())
    processor = f"{model[1] if model else platform.processor()}, {os.cpu_count()} cores"
    packages = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    print_table(
        ["processor", "Python", "packages"], [[processor, platform.python_version(), packages]]
    )
