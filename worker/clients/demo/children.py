"""The demo's child processes, none of which outlives it."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from worker.clients.terminal import printable
from worker.runtime.exits import ExitError
from worker.runtime.tether import tethered

LOG_LINES = 20
POLL_INTERVAL = 0.1
STOP_TIMEOUT = 10


class Child:
    """Runs Python with `args`. What it prints is kept for `report`, unless it is `aloud`."""

    def __init__(
        self,
        name: str,
        args: list[str],
        variables: dict[str, str],
        folder: Path | None = None,
        aloud: bool = False,
    ) -> None:
        self.name = name
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (see `close`)
        self.process = subprocess.Popen(
            tethered([sys.executable, "-P", *args]),
            env=variables,
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=None if aloud else self._log,
            start_new_session=True,  # Ctrl-C is for the chat, where it stops one answer.
        )

    def report(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()[-LOG_LINES:]
        return printable("\n  ".join([f"\nLast lines from the {self.name}:", *lines]))

    def close(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_TIMEOUT)
        self._log.close()


class Children(list[Child]):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in reversed(self):
            child.close()

    def check(self) -> None:
        """Raise ExitError, with its log, if a child has ended."""
        for child in self:
            if (code := child.process.poll()) is not None:
                error = ExitError(f"The {child.name} ended with code {code}.{child.report()}")
                error.code = 2 if code == 2 else 1
                raise error

    def wait_until(self, is_ready: Callable[[], bool], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not is_ready():
            self.check()
            if time.monotonic() > deadline:
                raise ExitError(f"The worker was not ready after {timeout:g} s.{self.report()}")
            time.sleep(POLL_INTERVAL)

    def report(self) -> str:
        return "".join(child.report() for child in self)
