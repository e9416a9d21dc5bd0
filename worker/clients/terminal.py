"""What the commands show. Text from a model or a server cannot command the terminal."""

import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LINES = 10


def printable(text: str) -> str:
    """Spell out control characters. Each stands alone, so any split of a text gives the same."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))


def show(text: str) -> None:
    """Part of an answer: the only thing that goes to stdout."""
    encoding = sys.stdout.encoding
    print(printable(text).encode(encoding, "replace").decode(encoding), end="", flush=True)


def remark(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, file=sys.stderr, flush=True)


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """A bar in a terminal, a line now and then in a log. Call what it yields after each item."""
    if sys.stderr.isatty():
        columns = bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn()
        with bars.Progress(label, *columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(label, total=total, completed=done)
            yield lambda: bar.advance(task)
        return
    shown_at = -math.inf

    def advance(step: int = 1) -> None:
        nonlocal done, shown_at
        done += step
        if time.monotonic() - shown_at > _SECONDS_BETWEEN_LINES:
            shown_at = time.monotonic()
            remark(f"{label}: {done}/{total}")

    advance(0)
    yield advance
