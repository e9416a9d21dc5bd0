"""Writes lines to stderr without ever waiting for its reader."""

import _queue
import os
import select
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from gevent.monkey import get_original

MAX_BACKLOG_BYTES = 2**20

# gevent's stand-ins would switch greenlets in the middle of a log call, or block all of them.
_start_thread = get_original("_thread", "start_new_thread")
_poll = get_original("select", "select")
_STDERR = 2


class LineWriter:
    """Writes a line at once if there is room for it, so that a crash loses none.

    Other lines go to a thread. If too many wait there, new ones are dropped until it has caught up.
    One caller at a time may write.
    """

    def __init__(self, describe_loss: Callable[[int], str], descriptor: int = _STDERR) -> None:
        self.describe_loss = describe_loss
        self._descriptor = descriptor
        self._backlog: _queue.SimpleQueue[bytes] = _queue.SimpleQueue()
        self._has_thread = False
        # Each counter has one writer, so none needs a lock.
        self._queued_bytes = self._dropped = 0  # The caller's.
        self._written_bytes = self._reported = 0  # The thread's.

    def write(self, line: str) -> None:
        data = _encoded(line)
        waiting = self._queued_bytes - self._written_bytes
        if waiting > MAX_BACKLOG_BYTES or self._dropped > self._reported:
            self._dropped += 1
            if self._backlog.empty():  # The thread may have gone to sleep just before.
                self._backlog.put(b"")
            return
        if not waiting and len(data) <= select.PIPE_BUF:
            with suppress(OSError):
                if _poll([], [self._descriptor], [], 0)[1]:
                    data = data[os.write(self._descriptor, data) :]
        if data:
            self._queued_bytes += len(data)
            self._backlog.put(data)
            if not self._has_thread:
                self._has_thread = True
                _start_thread(self._drain, ())

    def flush(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self._queued_bytes > self._written_bytes or self._dropped > self._reported:
            if time.monotonic() > deadline:
                return
            time.sleep(0.01)

    def _drain(self) -> None:
        while True:
            data = self._backlog.get()
            self._write_waiting(data)
            self._written_bytes += len(data)
            if self._backlog.empty() and (lost := self._dropped - self._reported):
                self._write_waiting(_encoded(self.describe_loss(lost)))
                self._reported += lost

    def _write_waiting(self, data: bytes) -> None:
        with suppress(OSError):  # The reader is gone, so there is nobody to tell.
            while data:
                _poll([], [self._descriptor], [])  # A parent may have made it non-blocking.
                with suppress(BlockingIOError):
                    data = data[os.write(self._descriptor, data) :]


def _encoded(line: str) -> bytes:
    return f"{line}\n".encode(getattr(sys.stderr, "encoding", "utf-8"), "backslashreplace")
