"""How fast a worker has been lately."""

import statistics
from collections import deque
from collections.abc import Collection

WINDOW_SECONDS = 5
LATEST_ANSWERS = 32


class Pace:
    def __init__(self) -> None:
        self.first_token_delays: deque[float] = deque(maxlen=LATEST_ANSWERS)
        self._tokens_by_second: dict[int, int] = {}

    def count(self, tokens: int, now: float) -> None:
        second = int(now)
        if second not in self._tokens_by_second:
            self._tokens_by_second = self._within_window(second) | {second: 0}
        self._tokens_by_second[second] += tokens

    def tokens_per_second(self, now: float) -> float:
        tokens = sum(self._within_window(int(now)).values())
        return round(tokens / (WINDOW_SECONDS + now % 1), 1)

    def _within_window(self, present: int) -> dict[int, int]:
        counts = self._tokens_by_second.items()
        return {second: count for second, count in counts if second >= present - WINDOW_SECONDS}


def median_ms(delays: Collection[float]) -> float | None:
    return round(1000 * statistics.median(delays), 1) if delays else None
