"""A child process that can be started again, with one log for all its lives."""

import asyncio
import contextlib
import re
import signal
import subprocess
import time

import psutil

from tests.support.coordinator import clean_environment

PATIENCE = 120  # A worker loads its tokenizer slowly on a busy machine.


async def until(condition, what, seconds=PATIENCE):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what}")
        await asyncio.sleep(0.02)
    return value


class Process:
    """It is ready when its log matches `ready`."""

    def __init__(self, name, folder, command, ready, settings):
        self.name = name
        self.url = None
        self._log_path = folder / f"{name}.log"
        self._log_path.touch()
        self._command = [*map(str, command)]
        self._environment = clean_environment(**settings)
        self._ready = ready
        self._child = None

    async def start(self):
        """Returns the match of `ready`."""
        since = self.log_size
        with self._log_path.open("ab") as log:
            self._child = subprocess.Popen(
                self._command,
                env=self._environment,
                cwd=self._log_path.parent,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.stats = psutil.Process(self._child.pid)
        return await self.logs(self._ready, since)

    @contextlib.contextmanager
    def flagged(self, flag):
        """Meanwhile, a file NAME.FLAG is in its working directory."""
        path = self._log_path.with_suffix(f".{flag}")
        path.touch()
        try:
            yield
        finally:
            path.unlink()

    def signal(self, number):
        self._child.send_signal(number)

    def kill(self):
        if self._child:
            self._child.kill()
            self._child.wait()

    async def terminate(self):
        self.signal(signal.SIGTERM)
        await until(lambda: self._child.poll() is not None, f"{self.name} to exit")
        if code := self._child.returncode:
            raise RuntimeError(f"{self.name} exited with {code} after SIGTERM")

    @property
    def cpu_seconds(self):
        times = self.stats.cpu_times()
        return times.user + times.system

    @property
    def megabytes(self):
        return self.stats.memory_info().rss / 1e6

    @property
    def log_size(self):
        return self._log_path.stat().st_size

    def log(self, since=0):
        with self._log_path.open("rb") as log:
            log.seek(since)
            return log.read().decode(errors="replace")

    async def logs(self, pattern, since):
        """Wait for a match in what is logged after the log had the size `since`."""

        def search():
            match = re.search(pattern, self.log(since))
            if not match and (code := self._child.poll()) is not None:
                raise RuntimeError(f"{self.name} exited with {code}:\n{self.log(since)[-2000:]}")
            return match

        return await until(search, f"{self.name} to log {pattern!r}")
