"""Whether the worker has been asked to stop, and how long it has left."""

import os
import signal
from time import monotonic

import gevent
from gevent.event import Event
from loguru import logger


class Shutdown:
    def __init__(self, drain_timeout: float) -> None:
        self.requested = Event()
        self._drain_timeout = drain_timeout
        self._deadline = 0.0
        self._was_signalled = False

    def listen_for_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            gevent.signal_handler(number, self._on_signal, number.name)

    def request(self, reason: str | None) -> None:
        if not self.is_requested:
            if reason:
                logger.info("{}", reason)
            self._deadline = monotonic() + self._drain_timeout
            self.requested.set()

    @property
    def is_requested(self) -> bool:
        return self.requested.is_set()

    @property
    def seconds_left(self) -> float:
        return self._deadline - monotonic()

    @property
    def is_half_over(self) -> bool:
        return self.seconds_left < self._drain_timeout / 2

    def _on_signal(self, name: str) -> None:
        if self._was_signalled:
            logger.warning("A second signal: exiting at once")
            os._exit(1)
        self._was_signalled = True
        self.request(f"{name}: stopping")
