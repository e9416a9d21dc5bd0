"""When a job would finish on each worker, in seconds. No I/O, and no clock of its own."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from worker.coordinator.workers.executor import Executor
from worker.coordinator.workers.pace import OVERHEAD_TOKENS, Speed
from worker.protocol.to_coordinator import Warmth

LOADING_SECONDS: dict[Warmth, float] = {"loaded": 0, "cold": 10, "evicts": 30}

_FIRST_GUESS = 0.02  # Seconds to write a token, while no worker is measured.
# How many tokens are read in the time that one is written. A prompt also holds up the answers
# beside it and takes room in the cache, so reading never counts as cheaper than the most.
_USUAL_READ_RATIO, _MOST_READ_RATIO = 50, 200
_NOISE_SHARE, _NOISE_SECONDS = 0.25, 0.05  # Estimates that differ by less count as the same.
_CROWDING = 1.0  # What a job costs the others on a full worker, as a share of its own answer.
_REMOTE_LOAD = 0.25  # Tokens that cross Redis count like so much more load.


class Work(NamedTuple):
    """A job's size in tokens, as far as that can be known."""

    unread: float  # Of its prompt, less what the worker has cached.
    unwritten: float


def tier_of(speed: Speed) -> int | None:
    """Workers of one tier are about as fast, and a lower tier is faster. None: not measured."""
    seconds = speed.writing or speed.reading
    return round(math.log(seconds, 1.5)) if seconds else None


def _is_clearly_less(seconds: float, than: float) -> bool:
    return than > seconds * (1 + _NOISE_SHARE) + _NOISE_SECONDS


class Costs:
    """One job's, on some workers. What is not measured counts as the best that is."""

    def __init__(
        self, workers: Iterable[Executor], work: Work, holders: Mapping[Executor, Work]
    ) -> None:
        """`holders` have less work with it, as they have cached some of its prompt."""
        self._work, self._holders = work, holders
        speeds = [worker.speed for worker in workers]
        writers = [(speed.writing, speed.slowdown) for speed in speeds if speed.writing]
        writing, slowdown = min(writers, default=(_FIRST_GUESS, 0))
        readings = [speed.reading for speed in speeds if speed.reading]
        self._best = Speed(min(readings, default=writing / _USUAL_READ_RATIO), writing, slowdown)

    def work_on(self, worker: Executor) -> Work:
        return self._holders.get(worker, self._work)

    def of_free_slot(self, worker: Executor) -> float:
        """With what it costs the jobs that run there, so that like workers fill evenly."""
        running = worker.running
        load = running / worker.slots + _REMOTE_LOAD * worker.is_remote
        crowding = _CROWDING * load * (self._work.unwritten + 1) * self._best.writing
        return self._seconds(worker, self.work_on(worker), running) + crowding

    def patience(
        self, free: Executor, busy: Mapping[Executor, int], usual: Work, ahead: int
    ) -> float:
        """For how long the busy workers' slots are worth waiting for, behind so many jobs.

        It is no longer than the gain, so a wrong estimate can at most double an answer's time.
        """
        if not busy:
            return 0
        at_once = self._seconds(free, self.work_on(free), free.running)
        most = freed = 0.0  # Slots that come free before their gain is used up.
        for worker, slots in busy.items():
            there = self._seconds(worker, self.work_on(worker), worker.slots - 1)
            if _is_clearly_less(there, than=at_once):
                freed += slots * (at_once - there) / self._seconds(worker, usual, worker.slots - 1)
                most = max(most, at_once - there)
        return most if freed >= ahead + 1 else 0

    def is_in_doubt(self, worker: Executor) -> bool:
        """Whether only its own past, or the lack of one, speaks against it."""
        own, best = (self._at(speed, self._work, 0) for speed in (worker.speed, self._best))
        return tier_of(worker.speed) is None or _is_clearly_less(best, than=own)

    def _seconds(self, worker: Executor, work: Work, others: int) -> float:
        """From its start there to its end, beside so many other jobs."""
        own, best = self._at(worker.speed, work, others), self._at(self._best, work, others)
        is_unlike = _is_clearly_less(best, than=own) or _is_clearly_less(own, than=best)
        return LOADING_SECONDS[worker.warmth] + (own if is_unlike else best)

    def _at(self, speed: Speed, work: Work, others: int) -> float:
        writer = speed if speed.writing else self._best
        reading = speed.reading or self._best.reading
        if work.unwritten:
            reading = max(reading, writer.writing / _MOST_READ_RATIO)
        alone = (work.unread + OVERHEAD_TOKENS) * reading + work.unwritten * writer.writing
        return alone * (1 + writer.slowdown * others)
