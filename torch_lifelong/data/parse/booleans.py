"""Yes and no, in their usual spellings."""

from collections.abc import Iterable
from typing import TypeVar

from torch_lifelong.data.parse.cells import plain_name

Spelling = TypeVar("Spelling")
_YES = "yes y true t 1 1.0 on ja oui si sí sim wahr vrai verdadero checked ✓ ✔"
_NO = "no n false f 0 0.0 off nein non não falsch faux falso unchecked ✗ ✘"
TRUTHS = dict.fromkeys(_YES.split(), True) | dict.fromkeys(_NO.split(), False)


def truth(cell: object) -> bool | None:
    """Return whether a cell means yes or no, or ``None`` if it means neither."""
    return TRUTHS.get(plain_name(cell).strip("."))


def by_truth(spellings: Iterable[Spelling]) -> dict[bool | None, Spelling]:
    """Return the first spelling of yes and of no, if all spellings mean one of them.

    Letters that lack their opposites, as in ``N, F`` or ``T, F, N``, are not read as yes or no.
    """
    given = list(spellings)
    first, plain = {truth(text): text for text in reversed(given)}, set(map(plain_name, given))
    is_paired = all((yes in plain) == (no in plain) for yes, no in ("yn", "tf", "10"))
    is_plausible = len(given) < 3 or is_paired or any(len(text) > 1 for text in plain)
    return first if is_plausible and None not in first and len(first) == min(len(given), 2) else {}
