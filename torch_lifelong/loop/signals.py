"""Signals that ask a run to stop, held back until it has saved."""

import signal
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NoReturn

from torch_lifelong.utils import distributed

# Lightning has Slurm warn with the first, and submitit with the second. Windows has neither.
WARNINGS = tuple(each for each in signal.Signals if each.name in ("SIGUSR1", "SIGUSR2"))


class Stopped(SystemExit):
    """The run has saved and ended early. The exit status is 128 plus the signal's number."""


class HeldSignals:
    """Notes signals in place of their handlers, which Lightning puts back when a fit ends.

    Lightning's own would stop one rank without the others, save nothing, and exit with 0.

    Attributes:
        received: The numbers of the signals so far.
    """

    def __init__(self) -> None:
        self.received: set[int] = set()
        self._earlier: dict[int, Any] = {}

    def hold(self) -> None:
        """Take over. Python lets only the main thread do so."""
        self.received = set()
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, *WARNINGS):
                self._earlier[number] = signal.signal(number, self._note)

    def stop(self, numbers: Iterable[int]) -> NoReturn:
        """Pass any warning on to a launcher that requeues the job, and end the run."""
        numbers = sorted(numbers)
        for number in numbers:
            if number in WARNINGS and callable(requeue := self._earlier.get(number)):
                requeue(number, None)
        # Slurm may kill a job once any rank has exited, and it is the first that requeues.
        with suppress(distributed.RankLostError):
            distributed.all_gather_object(None)
        raise Stopped(128 + numbers[-1])

    def _note(self, number: int, _: object) -> None:
        self.received.add(number)
