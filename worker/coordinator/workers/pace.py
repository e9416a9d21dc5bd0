"""How fast a worker has been lately. No clock of its own."""

import statistics
from collections import deque
from collections.abc import Collection

from msgspec import Struct

WINDOW_SECONDS = 5
LATEST_ANSWERS = 32
OVERHEAD_TOKENS = 64  # A request takes as long as so many tokens of a prompt, however short it is.
_MIN_TOKENS = 8  # Fewer say nothing about a speed.
# Evidence loses half of its weight in so many seconds. Long prompts are rare, so theirs lasts.
_WRITING_HALF_LIFE = 5
_READING_HALF_LIFE = 60


class Speed(Struct, frozen=True, array_like=True):
    """Seconds per token, for a job that has the worker to itself. 0 is not measured yet."""

    reading: float = 0  # Of a prompt that is not cached.
    writing: float = 0
    slowdown: float = 0  # Each other job adds this share to both.


class Pace:
    """Tokens are only counted. The sums are made once a second, and when the last answer ends.

    The time per token is fitted to a line over the number of answers that are being written.
    """

    def __init__(self) -> None:
        self.first_token_delays: deque[float] = deque(maxlen=LATEST_ANSWERS)
        self.speed = Speed()
        self._tokens_by_second: dict[int, int] = {}
        self._writers = 0
        self._new_tokens = self._first_tokens = 0
        self._new_seconds = self._new_loaded_seconds = 0.0  # Of all answers, and times their load.
        self._summed_at = self._timed_at = self._read_at = 0.0
        self._next_second = 0
        self._writing_sums = [0.0] * 5
        self._reading_seconds = self._read_tokens = 0.0

    def count(self, tokens: int, now: float) -> None:
        if now >= self._next_second:
            self._sum_up(now)
        self._new_tokens += tokens

    def begin_writing(self, now: float) -> None:
        self.count(0, now)
        self._add_time(now)
        self._writers += 1
        self._first_tokens += 1  # Its time was the prompt's.

    def end_writing(self, now: float) -> None:
        self._add_time(now)
        self._writers -= 1
        if not self._writers:
            self._sum_up(now)

    def note_prompt(self, tokens: int, seconds: float, now: float) -> None:
        """So many tokens were probably not cached."""
        kept = 0.5 ** ((now - self._read_at) / _READING_HALF_LIFE)
        alone = seconds / (1 + self.speed.slowdown * self._writers)
        self._reading_seconds = kept * self._reading_seconds + alone
        self._read_tokens = kept * self._read_tokens + tokens + OVERHEAD_TOKENS
        self._read_at, reading = now, self._reading_seconds / self._read_tokens
        self.speed = Speed(reading, self.speed.writing, self.speed.slowdown)

    def tokens_per_second(self, now: float) -> float:
        return round(sum(self._within_window(int(now)).values()) / (WINDOW_SECONDS + now % 1), 1)

    def _within_window(self, present: int) -> dict[int, int]:
        counts, latest = dict(self._tokens_by_second), int(self._summed_at)
        counts[latest] = counts.get(latest, 0) + self._new_tokens
        oldest = present - WINDOW_SECONDS
        return {second: count for second, count in counts.items() if second >= oldest}

    def _add_time(self, now: float) -> None:
        seconds, self._timed_at = self._writers * (now - self._timed_at), now
        self._new_seconds += seconds
        self._new_loaded_seconds += seconds * (self._writers - 1)

    def _sum_up(self, now: float) -> None:
        self._add_time(now)
        tokens, seconds = self._new_tokens - self._first_tokens, self._new_seconds
        load = self._new_loaded_seconds / seconds if seconds else max(0, self._writers - 1)
        news = tokens, tokens * load, tokens * load**2, seconds, seconds * load
        kept = 0.5 ** ((now - self._summed_at) / _WRITING_HALF_LIFE)
        sums = zip(self._writing_sums, news, strict=True)
        self._writing_sums = [kept * old + new for old, new in sums]
        if seconds and (fit := _fit(*self._writing_sums)):
            self.speed = Speed(self.speed.reading, *fit)
        self._tokens_by_second = self._within_window(int(now))
        self._summed_at, self._next_second = now, int(now) + 1
        self._new_tokens = self._first_tokens = 0
        self._new_seconds = self._new_loaded_seconds = 0


def _fit(
    tokens: float, loads: float, squared_loads: float, seconds: float, loaded_seconds: float
) -> tuple[float, float] | None:
    """`writing` and `slowdown`, by least squares. The slope is 0 until the load has varied."""
    is_slow = tokens >= 1 and seconds >= 2  # It may never reach _MIN_TOKENS in a half-life.
    if not (is_slow or (tokens >= _MIN_TOKENS and seconds > 0)):
        return None
    load, step = max(0, loads / tokens), seconds / tokens
    variance = max(0, squared_loads / tokens - load**2)
    doubt = 0.25 + load**2 / 32  # Small changes of a high load say little about a job alone.
    slope = (loaded_seconds / tokens - load * step) / (variance + doubt)
    slope = min(max(slope, 0), step / (load + 1))  # At worst, the answers take turns.
    alone = step - slope * load
    return alone, slope / alone


def median_ms(delays: Collection[float]) -> float | None:
    return round(1000 * statistics.median(delays), 1) if delays else None
