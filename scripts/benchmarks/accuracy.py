"""Test scores on Landmine and Schools."""

from scripts.benchmarks.protocol import COLUMNS, configured, print_table, quality

ROWS = {
    "learner=auto": "",
    "learner=hierarchical": "",
    "learner=ella": "",
    "experiment=ella_landmine": "Landmine",
    "experiment=ella_schools": "Schools",
    "learner=ewa_ll": "scarce",
    "learner=isolated": "",
    "learner=pooled": "",
}


def cell(override: str, column: str) -> str:
    """Return the mean and the standard deviation over seeds."""
    if ROWS[override] not in column:
        return ""
    scores, digits = quality(configured(override), column), 3 if "Landmine" in column else 2
    return f"{scores.mean():.{digits}f} ± {scores.std(ddof=1):.{digits}f}"


def main() -> None:
    """Print the table."""
    rows = ([f"`{row}`", *(cell(row, column) for column in COLUMNS)] for row in ROWS)
    print_table(["", *COLUMNS], rows)
