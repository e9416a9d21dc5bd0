"""A deadline that is cheap enough to move for every token."""

import math
from time import monotonic
from types import TracebackType
from typing import Any, Self

import gevent


class Expired(BaseException):
    """Not an Exception, so that no library between the socket and us takes it for its own."""


class Deadline:
    """Raises Expired in the greenlet that entered it, once the clock passes `at`.

    `at` may be moved to any time at least `shortest` seconds ahead, or to NEVER.
    """

    NEVER = math.inf

    def __init__(self, seconds: float, shortest: float) -> None:
        self.at = monotonic() + seconds
        self._shortest = shortest
        self._owner = gevent.getcurrent()
        self._timer: Any = None

    def __enter__(self) -> Self:
        self._arm()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self._timer.close()

    def _arm(self) -> None:
        seconds = max(0.001, min(self.at - monotonic(), self._shortest))
        self._timer = gevent.get_hub().loop.timer(seconds)
        self._timer.start(self._check)

    def _check(self) -> None:
        self._timer.close()
        if monotonic() < self.at:
            self._arm()
        else:
            self._owner.throw(Expired())
