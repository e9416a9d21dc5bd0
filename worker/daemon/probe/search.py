"""The search itself: the longest length, then the largest batch. No I/O."""

import math
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

SMALLEST_LENGTH = 16
LENGTH_TOLERANCE = 32
LENGTH_MARGIN = 0.1
BATCH_MARGIN = 0.2

Failure = Literal["refusal", "overload", "out of memory", "crash", "error"]
Bound = Literal["reported limit", "setting", "search bound", "time bound", "queueing"]
_NEAR_AN_EDGE = ("out of memory", "crash", "error", "time bound")


class TrialError(Exception):
    def __init__(self, failure: Failure, words: str) -> None:
        super().__init__(words)
        self.failure: Failure = failure


class Result(Struct):
    """What worked, and what kept the search from going higher. The cache stores these fields."""

    max_length: int = 0
    length_ended_by: Failure | Bound = "time bound"
    batch_size: int = 1
    batch_length: int = 0
    batch_ended_by: Failure | Bound = "time bound"

    @property
    def is_usable(self) -> bool:
        """Not if time ran out before any request of a real size had succeeded."""
        has_no_length = self.length_ended_by == "time bound" and self.max_length <= SMALLEST_LENGTH
        return self.max_length > 1 and self.batch_size > 0 and not has_no_length

    @property
    def safe_length(self) -> int:
        margin = LENGTH_MARGIN if self.length_ended_by in _NEAR_AN_EDGE else 0
        return math.ceil(self.max_length * (1 - margin))

    @property
    def safe_batch_size(self) -> int:
        margin = BATCH_MARGIN if self.batch_ended_by in _NEAR_AN_EDGE else 0
        return math.ceil(self.batch_size * (1 - margin))


class Search:
    """`result` is usable at every moment, so the caller may interrupt.

    `trial(length, batch)` returns how many requests advanced together, or raises TrialError.
    """

    def __init__(self, trial: Callable[[int, int], int]) -> None:
        self._trial = trial
        self.result = Result()

    def confirm_length(self, length: int) -> None:
        """Raises TrialError."""
        self._trial(length, 1)
        self.result.max_length, self.result.length_ended_by = length, "setting"

    def find_length(self, ceiling: int, bound: Bound, typical: int) -> None:
        """Raises TrialError if even the smallest request fails."""
        result = self.result
        smallest = min(SMALLEST_LENGTH, ceiling)
        self._trial(smallest, 1)
        result.max_length = smallest
        ended_by: Failure | Bound = bound
        # The typical length comes first, as a result to keep if the ceiling takes all the time.
        length, too_long = min(typical, ceiling), ceiling + 1
        while result.max_length < ceiling:
            try:
                self._trial(length, 1)
                result.max_length = length
            except TrialError as error:
                too_long, ended_by = length, error.failure
            if ended_by == bound:
                length = ceiling
            elif too_long - result.max_length > LENGTH_TOLERANCE:
                length = (result.max_length + too_long) // 2
            else:
                break
        result.length_ended_by = ended_by

    def find_batch(self, length: int, reported: int | None, cap: int) -> None:
        """May be called again with a shorter length, and then goes on from what it found."""
        result = self.result
        result.batch_length, result.batch_ended_by = length, "time bound"
        reported = reported if reported and reported <= cap else None
        ended_by: Failure | Bound = "reported limit" if reported else "search bound"
        size, too_many = reported or min(2 * result.batch_size, cap), (reported or cap) + 1
        while too_many - result.batch_size > 1:
            try:
                together = self._trial(length, size)
            except TrialError as error:
                too_many, ended_by = size, error.failure
            else:
                result.batch_size = max(result.batch_size, together)
                if together < size:
                    ended_by = "queueing"
                    break
            if ended_by == "search bound":
                size = min(2 * size, cap)
            else:
                size = (result.batch_size + too_many) // 2
        result.batch_ended_by = ended_by
