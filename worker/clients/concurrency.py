"""Runs many blocking requests at once, and stops at once."""

import resource
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

from worker.runtime.exits import ConfigError

T = TypeVar("T")
R = TypeVar("R")


def run_concurrently(
    items: Iterable[T], work: Callable[[T], R], record: Callable[[R], None], concurrency: int
) -> None:
    """Call `record(work(item))` for each item, reading no further ahead than there are threads.

    Calls of `record` never overlap, are never interrupted, and end before this returns. Ctrl-C,
    or an exception from any argument, is raised here without waiting for the work in flight.
    """
    remaining = ((item,) for item in items)
    reading, recording = threading.Lock(), threading.Lock()
    stopped, exhausted = threading.Event(), threading.Event()
    endings: SimpleQueue[BaseException | None] = SimpleQueue()

    def take() -> tuple[T] | None:
        with reading:
            return None if stopped.is_set() else next(remaining, None)

    def serve() -> None:
        try:
            while taken := take():
                result = work(*taken)
                with recording:
                    if not stopped.is_set():
                        try:
                            record(result)
                        except BaseException:
                            stopped.set()  # Nothing may be written after half a line.
                            raise
            endings.put(None)
        except BaseException as error:
            stopped.set()
            endings.put(error)
        exhausted.set()

    _allow_many_sockets()
    started = 0
    try:
        while started < concurrency and not exhausted.is_set():
            _start(serve, started)
            started += 1
        for _ in range(started):
            if error := endings.get():
                raise error
    finally:
        stopped.set()
        with recording:
            pass


def _start(serve: Callable[[], None], started: int) -> None:
    try:
        # A daemon thread, so that the process can end while it waits for a server.
        threading.Thread(target=serve, daemon=True).start()
    except RuntimeError:
        raise ConfigError(f"This system allows only {started} threads. Ask for fewer.") from None


def _allow_many_sockets() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
