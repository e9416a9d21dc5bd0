"""When a waiting job gives up, and what its client is told then."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cachetools import TTLCache

from worker.coordinator.scheduler import policy
from worker.coordinator.scheduler.blame import RULES, explain
from worker.coordinator.scheduler.pending_job import PendingJob
from worker.coordinator.scheduler.reports import status_of
from worker.coordinator.service import ServiceError, plain_error
from worker.coordinator.workers.executor import WorkerKind
from worker.protocol.replay import GRACE_SECONDS
from worker.protocol.to_coordinator import Error

if TYPE_CHECKING:
    from worker.coordinator.scheduler.model_queue import ModelQueue

STANDSTILL_SECONDS = 60  # Without a timeout, jobs give up when no worker gets further for so long.


class Deadlines:
    def __init__(self, queue: "ModelQueue", timeout: float | None) -> None:
        self.timeout = timeout or STANDSTILL_SECONDS
        # Kinds whose workers may be back, so what only they can do waits. By id.
        self.departed = TTLCache[str, WorkerKind](4096, GRACE_SECONDS, queue.now)
        self._is_timeout_fixed = timeout is not None
        self._queue = queue

    def verdict(self, pending: PendingJob) -> ServiceError | None:
        """The error that ends a waiting job now, if any does."""
        error = None
        if (last := pending.last_error) and not pending.assignment:
            error = pending.blame.verdict(last, self._queue.now(), self._queue.blames())
            error = error or self.refusal(pending, last)
        return error or (None if pending.awaits_verdict else self._time_out(pending))

    def refusal(self, pending: PendingJob, last: Error) -> ServiceError | None:
        """The client's error, if no worker is left that could do better than the last."""
        serving, output = self._queue.roster.serving_kinds(), pending.output
        has_worker = bool(policy.fit_kinds(pending, serving, self._queue.roster))
        if serving and not has_worker and output.is_continued and not output.is_seen:
            pending.start_again()
            return None
        rule, unfit = RULES[last.code], pending.restrictions.unfit_workers
        awaits_opinion = rule.is_second_opinion or (rule.next_try == "larger_kind" and unfit)
        if awaits_opinion and not has_worker:
            # A refusal is probably right, but an outage is worth the wait for a paused worker.
            paused = [
                worker.kind for worker in self._queue.workers.values() if worker.id not in unfit
            ]
            may_return = any(map(pending.fits, [*paused, *self.departed.values()]))
            return None if may_return and rule.told != "invalid_request" else explain(last)
        needs_other_kind = rule.next_try in ("other_kind", "larger_kind")
        if needs_other_kind and not any(map(pending.fits, self.awaited_kinds())):
            return explain(last)
        return None

    def awaited_kinds(self) -> Iterator[WorkerKind]:
        yield from self._queue.roster.kinds.values()
        yield from self.departed.values()

    def _time_out(self, pending: PendingJob) -> ServiceError | None:
        now, trouble = self._queue.now(), pending.assignment and pending.assignment.trouble
        timeout, is_fixed = self.timeout, self._is_timeout_fixed
        if pending.times_aside:  # It did not choose to wait, and must lose nothing by it.
            timeout, is_fixed = max(timeout, STANDSTILL_SECONDS), False
        if now < pending.waiting_since + timeout or (trouble and trouble.code == "slow"):
            return None
        request = self._queue.requests[options := pending.options]
        moments = [now if request.running - {pending} else request.finished_at]
        if not is_fixed:
            if self._queue.running[options.key_name] >= (options.max_running or math.inf):
                moments.append(now)  # It waits for its key's own jobs, perhaps of another model.
            able = (worker for worker in self._queue.workers.values() if pending.fits(worker.kind))
            unfit = pending.restrictions.unfit_workers
            moments += [worker.progressed_at for worker in able if worker.id not in unfit]
        pending.waiting_since = max(pending.waiting_since, *moments)
        if now < pending.waiting_since + timeout:
            return None
        summary = f"No worker took the request within {timeout:g} s, as {self._obstacle()}"
        if trouble:
            summary = f"The link to the request's worker was lost for {timeout:g} s"
        elif last := pending.last_error:
            return explain(last, "" if RULES[last.code].is_second_opinion else summary)
        return plain_error("unavailable", f"{summary}.")

    def _obstacle(self) -> str:
        workers = [status_of(self._queue, worker) for worker in self._queue.workers.values()]
        if not workers:
            return "the model has no worker"
        if any(worker.state == "serving" for worker in workers):
            return "those that could were busy"
        reason = next((f" ({each.name}: {each.reason})" for each in workers if each.reason), "")
        return f"all are paused or draining{reason}"
