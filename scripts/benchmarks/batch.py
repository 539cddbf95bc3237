"""ELLA against GO-MTL: how many times faster it learns a stream, and one more task."""

from scripts.benchmarks.protocol import print_table, seconds, split, spread
from torch_lifelong.learners import ELLA, GOMTL
from torch_lifelong.testing.fixtures import taught


def ratios(column: str, seed: int) -> list[float]:
    """Time GO-MTL over ELLA: fitted once, refitted after each task, and for the last task."""
    *tasks, last = split(ELLA(), column, seed).train
    ella, refitted = ELLA(), GOMTL(setting="batch_within_online")
    early, early_refitted = (seconds(taught, each, tasks) for each in (ella, refitted))
    one, one_refitted = (seconds(each.learn, last) for each in (ella, refitted))
    once = seconds(taught, GOMTL(), [*tasks, last])
    whole = early + one
    return [once / whole, (early_refitted + one_refitted) / whole, once / one, one_refitted / one]


def main() -> None:
    """Print the table."""
    ratios("Landmine AUC", 5)  # loads the kernels
    print_table(
        ["", "stream, one fit", "stream, refitting", "one task, afresh", "one task, warm"],
        (
            [
                column.split()[0],
                *map(spread, zip(*(ratios(column, s) for s in range(5)), strict=True)),
            ]
            for column in ("Landmine AUC", "Schools RMSE")
        ),
    )
