"""Which failed requests are worth another try, and the waits between tries."""

import time
from collections.abc import Callable
from itertools import islice
from typing import TypeVar

from worker.clients.client import ApiError, ConnectionFailed, GenerationFailed, TimedOut
from worker.runtime.backoff import backoff

T = TypeVar("T")

DEFAULT_RETRIES = 4
_FIRST_WAIT = 0.5
_LONGEST_WAIT = 60


def is_transient(error: ApiError) -> bool:
    if error.status is None:
        return isinstance(error, ConnectionFailed | GenerationFailed | TimedOut)
    return error.status in (408, 409, 429) or error.status >= 500


def with_retries(request: Callable[[], T], retries: int) -> T:
    """Raises the first ApiError that is not transient, or the last."""
    for wait in islice(backoff(_FIRST_WAIT, _LONGEST_WAIT), retries):
        try:
            return request()
        except ApiError as error:
            if not is_transient(error):
                raise
            time.sleep(wait + min(error.retry_after, _LONGEST_WAIT))
    return request()
