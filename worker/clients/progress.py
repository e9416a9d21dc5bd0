"""Progress on stderr: a bar in a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from worker.clients.terminal import remark

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each item."""
    if not sys.stderr.isatty():
        yield _Lines(label, total, done).advance
        return
    columns = bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn()
    with bars.Progress(label, *columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda: bar.advance(task)


class _Lines:
    def __init__(self, label: str, total: int, done: int) -> None:
        self._label = label
        self._total = total
        self._done = done
        self._show()

    def advance(self) -> None:
        self._done += 1
        if time.monotonic() - self._shown_at > _SECONDS_BETWEEN_LINES:
            self._show()

    def _show(self) -> None:
        self._shown_at = time.monotonic()
        remark(f"{self._label}: {self._done}/{self._total}")
