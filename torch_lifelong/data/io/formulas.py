"""The apostrophe that keeps a spreadsheet from running a CSV file's text as a formula."""

import pandas as pd

# A text that already has apostrophes there gets one more, so that reading can always take one off.
_FORMULA = r"'*\s*[=+\-@]"
_SIGNED_NUMBER = r"'*\s*[+-][\d.,]*(?:[eE][+-]?\d+)?%?\s*"


def guarded(column: pd.Series) -> pd.Series:
    """Put ``'`` before each text that a spreadsheet would run."""
    if column.dtype.kind != "O":
        return column
    text = column.astype("string").fillna("")
    return text.mask(_needs_guard(text), "'" + text)


def unguarded(text: pd.Series) -> pd.Series:
    """Undo ``guarded``. If any such text has no guard, the apostrophes are the user's own."""
    if not (has_apostrophe := text.str.startswith("'")).any():
        return text
    needs_guard = _needs_guard(text)
    if (needs_guard & ~has_apostrophe).any():
        return text
    return text.mask(needs_guard, text.str.slice(1))


def _needs_guard(text: pd.Series) -> pd.Series:
    return text.str.match(_FORMULA) & ~text.str.fullmatch(_SIGNED_NUMBER)
