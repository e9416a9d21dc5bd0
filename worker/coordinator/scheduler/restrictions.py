"""Where a job may run, and where it would rather not, after what has happened to it."""

from typing import NamedTuple

from worker.coordinator.scheduler.blame import RULES
from worker.coordinator.scheduler.one_model import ResponseModel
from worker.coordinator.workers.executor import Executor, WorkerKind
from worker.protocol.features import needs_of
from worker.protocol.job import Job, JobError, decline
from worker.protocol.to_coordinator import Error

# Both double with each try.
PAUSE_SECONDS = 0.25  # Before a job goes back to a worker that failed it.
PATIENCE_SECONDS = 5  # For so long it would rather wait for another, busy one.


class _Backoff(NamedTuple):
    paused_until: float
    avoided_until: float


class Restrictions:
    def __init__(self, job: Job, model: ResponseModel) -> None:
        self.needs = needs_of(job)
        self.model = model
        self.unfit_workers: set[str] = set()  # Ids, like the keys of `backoffs`.
        self.backoffs: dict[str, _Backoff] = {}
        self.uncut_too_long_for = (-1, -1)  # The size of a kind that would have to cut the prompt.
        self._too_long_for = (-1, -1)
        self._job = job
        self._objections: dict[str, JobError | None] = {}  # By the id of a kind.

    def objection(self, kind: WorkerKind, is_continued: bool = False) -> JobError | None:
        if kind.id not in self._objections:
            self._objections[kind.id] = kind.objection(self._job, self.needs)
        lacks_resume = "resume" in kind.features.lacks and not kind.features.is_unproven
        if is_continued and (kind.is_plain or lacks_resume):
            return decline("model", "has no worker that can continue this answer")
        return self._objections[kind.id] or self.model.objection(kind)

    def allow(self, kind: WorkerKind, is_continued: bool) -> bool:
        return kind.size > self._too_long_for and not self.objection(kind, is_continued)

    def rule_out(self, error: Error, worker: Executor, may_decline: bool) -> None:
        next_try = RULES[error.code].next_try
        if next_try == "larger_kind" and may_decline:
            self.uncut_too_long_for = max(self.uncut_too_long_for, worker.kind.size)
        elif next_try == "other_worker":
            self.unfit_workers.add(worker.id)
        elif next_try == "larger_kind":
            self._too_long_for = max(self._too_long_for, worker.kind.size)
        elif next_try == "other_kind":
            self._objections[worker.kind.id] = JobError(error.code, error.error, error.param)

    def back_off(self, error: Error, worker: Executor, tries: int, now: float, most: float) -> None:
        """An answer that was advancing, and so has no tries, goes on at once."""
        if error.code == "returned":
            pause, patience = 2 * PAUSE_SECONDS, 0
        elif tries and RULES[error.code].tries and error.code != "link_lost":
            pause, patience = PAUSE_SECONDS * 2 ** (tries - 1), PATIENCE_SECONDS * 2 ** (tries - 1)
        else:
            pause = patience = 0
        pause = max(pause, error.retry_after)
        self.backoffs[worker.id] = _Backoff(now + pause, now + min(patience, most))

    def forget_workers(self) -> None:
        self.unfit_workers.clear()
        self.backoffs.clear()
