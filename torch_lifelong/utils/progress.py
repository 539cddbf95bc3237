"""Progress bars that redraw often on a terminal, and every ten seconds in a log file."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(what: str, unit: str, total: int | None = None, **options: Any) -> Any:
    """Open a bar on standard error. ``TQDM_DISABLE=1`` hides it."""
    pause = 0.1 if sys.stderr.isatty() else 10
    return tqdm(desc=what, unit=unit, total=total, mininterval=pause, **options)
