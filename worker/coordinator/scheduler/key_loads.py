"""Each key's jobs over all models, kept as totals so that `max_running` costs one look-up."""

from collections import Counter, defaultdict
from collections.abc import Callable

Waker = Callable[[], None]  # One queue's `wake`.


class KeyLoads:
    """All queues of a scheduler share one."""

    def __init__(self) -> None:
        self.running: Counter[str] = Counter()  # By key name, here and at peers.
        self._waiting: defaultdict[str, Counter[Waker]] = defaultdict(Counter)

    def count_waiting(self, key_name: str, wake: Waker, change: int) -> None:
        jobs = self._waiting[key_name]
        jobs[wake] += change
        if not jobs[wake]:
            del jobs[wake]

    def waiting_in(self, key_name: str) -> list[Waker]:
        """The queues that hold a job of this key."""
        return list(self._waiting[key_name])
