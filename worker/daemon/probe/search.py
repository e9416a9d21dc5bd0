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
_NEAR_AN_EDGE = ("out of memory", "crash", "error")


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

    def find_length(self, ceiling: int, bound: Bound) -> None:
        """Raises TrialError if even the smallest request fails."""
        result = self.result
        smallest = min(SMALLEST_LENGTH, ceiling)
        self._trial(smallest, 1)
        result.max_length = smallest
        ended_by: Failure | Bound = bound
        length, too_long = ceiling, ceiling + 1
        while True:
            try:
                self._trial(length, 1)
                result.max_length = length
            except TrialError as error:
                too_long, ended_by = length, error.failure
            if too_long - result.max_length <= LENGTH_TOLERANCE:
                break
            length = (result.max_length + too_long) // 2
        result.length_ended_by = ended_by

    def find_batch(self, length: int, reported: int | None, cap: int) -> None:
        result = self.result
        result.batch_length = length
        ended_by: Failure | Bound = "reported limit" if reported else "search bound"
        size, too_many = reported or 2, (reported or cap) + 1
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
