"""Has answers of low priority give up their slots to more urgent jobs."""

import asyncio
from typing import TYPE_CHECKING

from cachetools import TTLCache

from worker.coordinator.scheduler.costs import tier_of
from worker.coordinator.scheduler.pending_job import PendingJob
from worker.coordinator.scheduler.policy import Place
from worker.protocol.job import GenerateJob

if TYPE_CHECKING:
    from worker.coordinator.scheduler.model_queue import ModelQueue

LONG_WAIT_SECONDS = 2
_LOOK_SECONDS = 0.25


class LowWork:
    """This coordinator's running `low` jobs of one model. Peers see to their own."""

    def __init__(self, queue: "ModelQueue") -> None:
        self._queue = queue
        self._running: dict[PendingJob, None] = {}  # The latest to start is last.
        # A slot takes a moment to come free, and no second answer should step aside meanwhile.
        self._helped = TTLCache[float, None](4096, LONG_WAIT_SECONDS, queue.now)  # By rank.
        self._is_watching = False

    def follow(self, pending: PendingJob) -> None:
        if not pending.assignment:
            self._running.pop(pending, None)
        elif pending.options.priority == "low" and isinstance(pending.job, GenerateJob):
            self._running[pending] = None
            self._watch()

    def _watch(self) -> None:
        if self._running and not self._is_watching:
            self._is_watching = True
            asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._make_way)

    def _make_way(self) -> None:
        self._is_watching = False
        self._watch()
        ready: list[PendingJob] | None = None
        for place in self._queue.overdue(LONG_WAIT_SECONDS):
            if place.rank in self._helped:
                continue
            if ready is None:
                ready = [each for each in reversed(self._running) if each.may_step_aside]
                ready.sort(key=_tier)  # The fastest slots go first.
            if pending := next((each for each in ready if _is_in_the_way(each, place)), None):
                self._helped[place.rank] = None
                ready.remove(pending)
                pending.step_aside()


def _tier(pending: PendingJob) -> int:
    assert pending.assignment
    return tier_of(pending.assignment.worker.speed) or 0


def _is_in_the_way(pending: PendingJob, place: Place) -> bool:
    assert pending.assignment
    worker = pending.assignment.worker
    frees_a_slot = worker.running == worker.slots
    return frees_a_slot and not {worker.id, worker.kind.id} & place.unfit
