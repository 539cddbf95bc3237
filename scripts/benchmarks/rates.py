"""The slopes of ``experiment=rates``."""

from scripts.benchmarks.protocol import composed, print_table
from torch_lifelong.cli.config import create


def main() -> None:
    """Print the table."""
    header, *rows = create("study", composed("experiment=rates")["study"]).table
    print_table(header, rows)
