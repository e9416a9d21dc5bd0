"""One model's queue: which job goes next, and to which worker. The whole policy is here.

A job waits in the memory of its client's coordinator. Peers tell each other their workers and the
places of their waiting jobs, and each goes through the merged queue in the same order: it starts
its own jobs, and leaves a slot free for each of the others'.
"""

import asyncio
import itertools
import math
import time
from collections import OrderedDict
from collections.abc import Callable
from operator import attrgetter

from msgspec import Struct

from worker.coordinator.scheduler.pending_job import PendingJob
from worker.coordinator.service import ModelStatus, ServiceError
from worker.coordinator.workers.connected_worker import ConnectedWorker
from worker.coordinator.workers.executor import Executor, Features, Setback
from worker.coordinator.workers.pace import median_ms
from worker.protocol.job import Job

SECOND_OFFER_DELAY = 0.5  # Before a worker is offered a job that it gave up.
MAX_AFFINITY_KEYS = 65_536

# A worker's load is the share of its slots in use. These make it seem less or more loaded.
_CACHE_BONUS = 0.25  # It served the conversation last. A cache hit is not worth a crowded GPU.
_TIE_BREAK = 1e-9  # The same, where the key may be a coincidence.
_REMOTE_PENALTY = 0.25  # Its tokens would cross Redis.

_BY_RANK = attrgetter("rank")


class Place(Struct, frozen=True, array_like=True):
    """What peers know of a waiting job."""

    rank: float
    unfit: frozenset[Features]  # The kinds of worker that cannot do it.


class ModelQueue:
    """One model's waiting jobs and workers, here and at peers."""

    def __init__(
        self,
        model: str,
        timeout: float,
        on_change: Callable[["ModelQueue", ConnectedWorker | None], None],
    ) -> None:
        """`on_change` hears when the backlog, and the worker if one is given, may have changed."""
        self.model = model
        self.created = int(time.time())
        self.has_had_workers = False
        self.local_workers: dict[str, ConnectedWorker] = {}  # By id.
        self.remote_workers: dict[str, Executor] = {}
        self.remote_backlogs: dict[str, list[Place]] = {}  # By peer.
        self.waiting: dict[PendingJob, asyncio.TimerHandle] = {}
        self._timeout = timeout
        self.on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._last_workers: OrderedDict[str, str] = OrderedDict()  # Ids, by affinity key.
        self._last_started_at: dict[Executor, float] = {}

    def join(self, worker: ConnectedWorker) -> None:
        self.has_had_workers = True
        self.local_workers[worker.id] = worker
        self.update(worker)

    def add_remote(self, worker: Executor) -> None:
        self.remote_workers[worker.id] = worker
        self.on_change(self, None)  # It may be of a new kind, and unfit for some jobs.

    def update(self, worker: ConnectedWorker) -> None:
        self.on_change(self, worker)
        self.dispatch()

    def leave(self, worker: Executor) -> None:
        self.remote_workers.pop(worker.id, None)
        self._last_started_at.pop(worker, None)
        self.on_change(self, self.local_workers.pop(worker.id, None))

    def submit(self, pending: PendingJob) -> None:
        """Raises ServiceError. The caller owes a `withdraw`, however this or the job ends."""
        self._require_features(pending.job)
        pending.deadline = self._loop.time() + self._timeout
        self._enqueue(pending)

    def requeue(self, pending: PendingJob, setback: Setback) -> None:
        """Its rank puts it before all that came later, even in a full queue."""
        if setback.kind != "returned":
            pending.deadline = self._loop.time() + self._timeout
        if setback.worker_id:
            self._loop.call_later(SECOND_OFFER_DELAY * 1.1, self.dispatch)
        if self._loop.time() >= pending.deadline:
            self._expire(pending)
        else:
            self._enqueue(pending)

    def withdraw(self, pending: PendingJob, reason: str) -> None:
        """Stop all work on the job. `reason` is its error, unless it has ended already."""
        pending.end(ServiceError("unavailable", reason))
        if pending.worker:
            pending.worker.cancel(pending)
        if timer := self.waiting.pop(pending, None):
            timer.cancel()
            self.on_change(self, None)

    def dispatch(self) -> None:
        """Give free slots to waiting jobs, in the order of their ranks."""
        if not self.waiting:
            return
        room = {w: free for w in self._workers() if (free := w.slots - w.running) > 0}
        for entry in self._in_order() if room else ():
            worker: Executor | None
            if isinstance(entry, Place):
                worker = next((w for w in room if w.features not in entry.unfit), None)
            elif worker := self._choose(entry, room):
                self._start(entry, worker)
            if worker:
                room[worker] -= 1
                if not room[worker]:
                    del room[worker]
                if not room:
                    return

    def count_ahead(self, pending: PendingJob) -> int:
        return sum(entry.rank <= pending.rank for entry in self._in_order()) - 1

    def backlog(self) -> list[Place]:
        kinds = {worker.features for worker in self._workers()} if self.waiting else ()
        return [
            Place(pending.rank, frozenset(kind for kind in kinds if kind.refusal(pending.job)))
            for pending in self.waiting
        ]

    def local_status(self) -> ModelStatus:
        workers = self.local_workers.values()
        delay = median_ms([delay for worker in workers for delay in worker.pace.first_token_delays])
        return ModelStatus(self.model, len(self.waiting), delay, [w.status() for w in workers])

    def status(self) -> ModelStatus:
        local = self.local_status()
        remote = [worker.status() for worker in self.remote_workers.values()]
        delays = [local.first_token_ms, *(worker.first_token_ms for worker in remote)]
        delay = median_ms([ms / 1000 for ms in delays if ms is not None])
        return ModelStatus(self.model, len(self._in_order()), delay, local.workers + remote)

    def _workers(self) -> list[Executor]:
        # Remote ones come first, so that it is their slots that are left to peers' jobs.
        return [*self.remote_workers.values(), *self.local_workers.values()]

    def _in_order(self) -> list[PendingJob | Place]:
        return sorted(itertools.chain(self.waiting, *self.remote_backlogs.values()), key=_BY_RANK)

    def _require_features(self, job: Job) -> None:
        refusal = None
        for worker in self._workers():
            if not (refusal := worker.features.refusal(job)):
                return
        if refusal:
            raise refusal

    def _enqueue(self, pending: PendingJob) -> None:
        self.waiting[pending] = self._loop.call_at(pending.deadline, self._expire, pending)
        self.on_change(self, None)
        self.dispatch()

    def _expire(self, pending: PendingJob) -> None:
        self.withdraw(pending, f"No worker took the request within {self._timeout:g} s.")

    def _choose(self, pending: PendingJob, room: dict[Executor, int]) -> Executor | None:
        long_ago = time.monotonic() - SECOND_OFFER_DELAY
        familiar = self._last_workers.get(pending.affinity.key)
        bonus = _CACHE_BONUS if pending.affinity.is_under_way else _TIE_BREAK

        def reluctance(worker: Executor) -> tuple[bool, float, bool, float]:
            is_remote = worker.id in self.remote_workers
            load = worker.running / worker.slots
            load += _REMOTE_PENALTY * is_remote - bonus * (worker.id == familiar)
            has_failed_it = worker.id in pending.given_up_at
            return has_failed_it, load, is_remote, self._last_started_at.get(worker, 0)

        able = (
            worker
            for worker in room
            if pending.given_up_at.get(worker.id, -math.inf) < long_ago
            and not worker.features.refusal(pending.job)
        )
        return min(able, key=reluctance, default=None)

    def _start(self, pending: PendingJob, worker: Executor) -> None:
        self.waiting.pop(pending).cancel()
        self._last_started_at[worker] = time.monotonic()
        self._last_workers[pending.affinity.key] = worker.id
        self._last_workers.move_to_end(pending.affinity.key)
        if len(self._last_workers) > MAX_AFFINITY_KEYS:
            self._last_workers.popitem(last=False)
        pending.worker = worker
        worker.start(pending)
        self.on_change(self, self.local_workers.get(worker.id))
