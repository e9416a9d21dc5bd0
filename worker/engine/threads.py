"""Real threads for CPU-bound work, which would otherwise stall every stream."""

import bisect
import functools
from collections.abc import Callable
from typing import TypeVar

from gevent.threadpool import ThreadPool

T = TypeVar("T")
Check = Callable[[], None]  # Raises once nobody waits for the work any more.

_INLINE_BYTES = 4000  # Below this, the work is quicker than handing it to a thread.
_SIZE_CLASSES = (2**15, 2**18, 2**20)


class _AbandonedError(Exception):
    pass


@functools.cache
def _pool(size_class: int) -> ThreadPool:
    # Not the hub's own pool: that one resolves host names, which must not wait behind this work.
    return ThreadPool(2 if size_class < len(_SIZE_CLASSES) else 1)


def in_thread(work: Callable[[], T], size: int = 0) -> T:
    """Run `work` while other greenlets go on. Raises what it raises.

    `size` is the bytes that it reads. Work only ever waits behind work of about its own size.
    """

    def outcome() -> T | Exception:
        try:
            return work()
        except Exception as error:  # gevent would print it, with whatever text it quotes.
            return error

    result = _pool(bisect.bisect(_SIZE_CLASSES, size)).apply(outcome)
    if isinstance(result, Exception):
        raise result
    return result


def without_stalling(work: Callable[[Check], T], size: int) -> T:
    """Run small work at once, and other work in a thread.

    A thread cannot be killed along with the greenlet that waits for it. So `work` gets a function
    to call between its steps, which ends it.
    """
    is_wanted = True

    def check() -> None:
        if not is_wanted:
            raise _AbandonedError

    def run() -> T:
        check()
        return work(check)

    try:
        return run() if size <= _INLINE_BYTES else in_thread(run, size)
    finally:
        is_wanted = False
