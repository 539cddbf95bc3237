"""The slopes of ``experiment=rates``."""

from hydra import compose, initialize_config_dir

from scripts.benchmarks.protocol import print_table
from torch_lifelong.cli.config import create, plain
from torch_lifelong.cli.main import CONF


def main() -> None:
    """Print the table."""
    with initialize_config_dir(str(CONF), version_base="1.3"):
        header, *rows = create(
            "study", plain(compose("train", ["experiment=rates"]))["study"]
        ).table
    print_table(header, rows)
