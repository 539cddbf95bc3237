"""Every learner on the three public sets: score, seconds to learn, and kilobytes of state."""

import numpy as np

from scripts.benchmarks.protocol import configured, final_score, print_table, seconds, split
from torch_lifelong.testing.fixtures import taught

SETS = ("Landmine AUC", "Schools RMSE", "survey RMSE")
# Each learner's overrides, and its published figures on Landmine and Schools.
ROWS = {
    "auto": "",
    "hierarchical": "",
    "portfolio": "",
    "ella": "0.778, 10.21",
    "go_mtl": "0.780, 10.10",
    "pac_bayes": "0.755, 10.07",
    "pac_bayes learner.prior=subspace": "",
    "sparse_coding": "",
    "incremental_ridge": "",
    "ewa_ll": "",
    "isolated": "0.764, 10.39",
    "pooled": "",
}


def cells(row: str, column: str) -> list[str]:
    """Return the mean score, the median time and the size, over seeds 0 to 4."""
    make, binary = configured(*f"learner={row}".split()), "AUC" in column
    if binary and "binary" not in make().kinds:
        return ["", "", ""]
    scores, times = [], []
    for seed in range(5):
        learner = make()
        data = split(learner, column, seed)
        times.append(seconds(taught, learner, data.train))
        scores.append(final_score(learner, data.test))
    size = sum(value.nbytes for value in learner.state_dict().values()) / 1000
    return [f"{np.mean(scores):.{2 + binary}f}", f"{np.median(times):.2f}", f"{size:,.0f}"]


def main() -> None:
    """Print the table."""
    print_table(
        ["`learner=`", *(title for name in SETS for title in (name, "s", "kB")), "published"],
        (
            [f"`{row}`", *(cell for name in SETS for cell in cells(row, name)), published]
            for row, published in ROWS.items()
        ),
    )
