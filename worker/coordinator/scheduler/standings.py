"""Judges a model's workers by their real work, and sets aside those that keep failing it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from loguru import logger

from worker.coordinator.scheduler.roster import Roster
from worker.coordinator.workers.executor import Executor

MAX_STRIKES = 3
FIRST_SECONDS = 10  # Each further time is twice as long.
MAX_SECONDS = 600
_CREDIT = 0.25  # What an answer takes off the strikes. So failing one job in five is the limit.
_MAX_RECORDS = 4096


class Strike(NamedTuple):
    """A failure that another worker did not have, or that cost a client its answer."""

    worker: Executor
    cause: str
    began_at: float
    failed_at: float


@dataclass
class _Record:
    strikes: float = 0
    struck_at: float = -math.inf
    cause: str = ""
    seconds: float = 0  # For which it was last set aside.
    until: float = -math.inf


class Standings:
    """A worker that is set aside gets only the jobs that no other can do."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._records: dict[str, _Record] = {}  # By id. Most workers have none.

    def strike(self, strike: Strike, now: float, cost_an_answer: bool = False) -> None:
        worker = strike.worker
        record = self._records.setdefault(worker.id, _Record())
        if len(self._records) > _MAX_RECORDS:
            del self._records[next(iter(self._records))]
        if strike.began_at < record.struck_at and not cost_an_answer:
            return  # One crash fails many jobs.
        record.strikes = min(record.strikes + 1, MAX_STRIKES)
        record.struck_at, record.cause = strike.failed_at, strike.cause
        if record.strikes == MAX_STRIKES and now >= record.until and self._has_sound_worker():
            record.seconds = min(2 * record.seconds or FIRST_SECONDS, MAX_SECONDS)
            record.until = now + record.seconds
            logger.warning("Worker {} is paused. {}", worker.name, self.reason(worker, now))

    def credit(self, worker: Executor) -> None:
        if record := self._records.get(worker.id):
            record.strikes -= _CREDIT
            if record.strikes <= 0:
                del self._records[worker.id]

    def set_aside(self, now: float) -> set[str]:
        """Ids. Once its time is over, a worker gets one job at a time until it has done two."""
        return {
            id
            for id, record in self._records.items()
            if record.seconds and (worker := self._roster.workers.get(id))
            if now < record.until or (worker.running and record.strikes > MAX_STRIKES - 2 * _CREDIT)
        }

    def reason(self, worker: Executor, now: float) -> str | None:
        """Why it gets no work, if that is for its record."""
        record = self._records.get(worker.id)
        if record and now < record.until and self._has_sound_worker():
            time = f"Set aside for {record.seconds:g} s"
            return f"{time}, as its jobs fail while other workers' succeed: {record.cause}"
        return None

    def _has_sound_worker(self) -> bool:
        struck = {id for id, record in self._records.items() if record.strikes >= 1}
        return any(self._roster.has_serving(kind, struck) for kind in self._roster.kinds.values())
