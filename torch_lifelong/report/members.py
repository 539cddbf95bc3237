"""The report's sections on a bank of members: their weights, and who borrows from whom."""

from collections.abc import Sequence

from torch_lifelong.core.capabilities import Loan, ShowsSharing
from torch_lifelong.report.sections import Section

MOST_TASKS, MOST_LINES = 20, 15  # whose loans are shown
N_LENDERS = 2
MEANINGS = {
    "ridge": "a ridge regression on the task's own rows",
    "network ridge": "the same, on the network's features only",
    "table ridge": "the same, on the table's columns only",
    "metric": "the task's class means, in a metric learned across tasks",
    "like classes": "those means, with the nearest classes of other tasks",
    "same label": "those means, with other tasks' classes of the same name",
    "shared model": "one model for all tasks, under the task's own ridge",
    "pooled model": "one model for all tasks, with nothing of the task's own",
    "factors": "that model, with factors along which tasks differ",
    "clusters": "those factors, with the tasks in clusters",
}


def sections_of(learner: ShowsSharing, names: Sequence[str]) -> list[Section]:
    """Show each member's weight, and what the first of these tasks borrow."""
    weights = learner.member_weights()
    table = [["member", "weight"]]
    table += [[f"{name}: {MEANINGS[name]}", f"{weight:.0%}"] for name, weight in weights.items()]
    sections = [Section("members", "The members of the bank", weights, [], table)]
    lenders: dict[tuple[str, object], list[Loan]] = {}
    for name in names[:MOST_TASKS]:
        for loan in learner.borrowed(name, N_LENDERS):
            lenders.setdefault((loan.task, loan.label), []).append(loan)
    if shown := list(lenders.values())[:MOST_LINES]:
        table = [
            ["task" if shown[0][0].label is None else "task: class", "borrows from", "and from"]
        ]
        for loans in shown:
            cells = [_named(*loans[0][:2]), *map(_lender, loans)]
            table.append(cells + [""] * (1 + N_LENDERS - len(cells)))
        line = (
            "What the first tasks borrow, nearest first, with the cosine in brackets. In Python, "
            "model.learner.borrowed(task) gives this for any task."
        )
        figures = {"loans": [loan._asdict() for loans in shown for loan in loans]}
        sections.append(Section("borrowed", "Borrowing", figures, [line], table, is_printed=False))
    return sections


def _named(task: str, label: object) -> str:
    return task if label is None else f"{task}: {label}"


def _lender(loan: Loan) -> str:
    return f"{_named(loan.from_task, loan.from_label)} ({loan.likeness:.2f})"
