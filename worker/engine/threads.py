"""A real thread for CPU-bound work, which would otherwise stall every stream."""

import functools
from collections.abc import Callable
from typing import TypeVar

from gevent.threadpool import ThreadPool

T = TypeVar("T")


@functools.cache
def _pool() -> ThreadPool:
    # Not the hub's own pool: that one resolves host names, which must not wait behind this work.
    return ThreadPool(2)


def in_thread(work: Callable[[], T]) -> T:
    """Run `work` while other greenlets go on. Raises what it raises."""

    def outcome() -> T | Exception:
        try:
            return work()
        except Exception as error:  # gevent would print it, with whatever text it quotes.
            return error

    result = _pool().apply(outcome)
    if isinstance(result, Exception):
        raise result
    return result
