"""Each key's jobs over all models, kept as totals so that `max_running` costs one look-up."""

from collections import Counter, defaultdict
from collections.abc import Callable

Dispatcher = Callable[[], None]  # One queue's `dispatch`.


class KeyLoads:
    """All queues of a scheduler share one."""

    def __init__(self) -> None:
        self.running: Counter[str] = Counter()  # By key name, here and at peers.
        self._waiting: defaultdict[str, Counter[Dispatcher]] = defaultdict(Counter)

    def count_waiting(self, key_name: str, dispatch: Dispatcher, change: int) -> None:
        jobs = self._waiting[key_name]
        jobs[dispatch] += change
        if not jobs[dispatch]:
            del jobs[dispatch]

    def waiting_in(self, key_name: str) -> list[Dispatcher]:
        """The queues that hold a job of this key."""
        return list(self._waiting[key_name])
