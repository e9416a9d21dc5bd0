"""While many tokens pass through the process, fast streams are read a few tokens at a time.

Most of a token's cost, here and at the coordinator, is that of its read, its frame and its write.
"""

import math

_BEAT_SECONDS = 0.02
_BUSY_TOKENS_PER_SECOND = 4000  # One by one, they would take about a quarter of a core.
_WINDOW_SECONDS = 0.1
_FIRST_TOKENS = 8  # They show a stream's speed, and never wait.


class Rush:
    """Goes by tokens, since the CPU time falls as soon as they are read together."""

    def __init__(self) -> None:
        self.is_on = False
        self._tokens, self._counted_from = 0, -math.inf

    def count(self, tokens: int, now: float) -> None:
        self._tokens += tokens
        if (seconds := now - self._counted_from) >= _WINDOW_SECONDS:
            self.is_on = self._tokens >= _BUSY_TOKENS_PER_SECOND * seconds
            self._tokens, self._counted_from = 0, now

    def pause(self, tokens: int, began_at: float, now: float) -> float:
        """Seconds until a stream should read again, which has had `tokens` since `began_at`."""
        is_fast = tokens > _FIRST_TOKENS and tokens * _BEAT_SECONDS >= 2 * (now - began_at)
        if is_fast and self.is_on:
            return -now % _BEAT_SECONDS  # All wake together, so their frames share writes.
        return 0


RUSH = Rush()
