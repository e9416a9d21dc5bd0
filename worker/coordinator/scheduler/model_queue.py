"""One model's waiting jobs and workers. It keeps the books and the timers for policy.py."""

import asyncio
import itertools
import time
import weakref
from collections import deque
from collections.abc import Collection, Iterator
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from worker.coordinator.scheduler import policy
from worker.coordinator.scheduler.pending_job import PendingJob
from worker.coordinator.scheduler.policy import Candidates, KeyShare, Place, Placement
from worker.coordinator.service import (
    FailureCode,
    JobOptions,
    ModelStatus,
    ServedModel,
    ServiceError,
    plain_error,
)
from worker.coordinator.workers.connected_worker import ConnectedWorker
from worker.coordinator.workers.executor import Executor, Setback, WorkerKind
from worker.coordinator.workers.pace import median_ms

MID_ANSWER_PATIENCE = 5  # An answer that was advancing waits so long for another worker.

_TIMER_SLACK = 0.01  # Timers may fire a little early.


class Backlog(Struct, frozen=True):
    """What peers know of one coordinator's jobs for a model."""

    places: list[Place] = []
    shares: dict[str, KeyShare] = {}  # By key name.
    has_had_workers: bool = False


class QueueListener(Protocol):
    """A queue's view of the other coordinators."""

    def now(self) -> float:
        """By a clock that all of them share."""

    def news_delay(self) -> float:
        """The time in which they usually hear of a change. 0 if there are none."""

    def notice(self, queue: "ModelQueue", worker: ConnectedWorker | None) -> None:
        """The queue's backlog, and the worker if one is given, may have changed."""

    def notice_placement(self, model: str, placement: Placement) -> None: ...


class ModelQueue:
    """One model's waiting jobs and workers, here and at peers."""

    def __init__(
        self, model: str, timeout: float, peers: QueueListener, queues: Collection["ModelQueue"]
    ) -> None:
        """`queues` are those of all models, as a key's `max_running` spans them."""
        self.model = model
        self.created = int(time.time())
        self.has_had_workers = False  # Of this coordinator's own.
        self.is_offered = False  # Some coordinator has had a worker for it.
        self.workers: dict[str, Executor] = {}  # By id.
        self.local_workers: dict[str, ConnectedWorker] = {}
        self.remote_backlogs: dict[str, Backlog] = {}  # By peer.
        self.waiting: dict[PendingJob, Place] = {}
        self.router = policy.Router(self.workers)
        self._timeout = timeout
        self._peers = peers
        self._queues = queues
        self._loop = asyncio.get_running_loop()
        self._timers: dict[PendingJob, asyncio.TimerHandle] = {}
        self._shares: dict[str, KeyShare] = {}  # Of this coordinator's jobs, by key name.
        # So that dispatching never goes through workers that are full, or of the wrong kind.
        self._kinds: dict[str, WorkerKind] = {}
        self._kind_ids: dict[Executor, str] = {}
        self._workers_by_kind: dict[str, dict[Executor, None]] = {}
        self._with_room: dict[Executor, None] = {}
        # The jobs of one request for embeddings share one place, and wait here for it.
        self._followers: dict[JobOptions, deque[PendingJob]] = {}
        self._admitted: weakref.WeakSet[JobOptions] = weakref.WeakSet()

    def join(self, worker: Executor) -> None:
        self.is_offered = True
        self.workers[worker.id] = worker
        if isinstance(worker, ConnectedWorker):
            self.has_had_workers = True
            self.local_workers[worker.id] = worker
        self.refresh(worker)

    def refresh(self, worker: Executor) -> None:
        """Its room or its kind may have changed. The caller owes a `dispatch`."""
        if worker.id not in self.workers:
            return
        if self._kind_ids.get(worker) != worker.kind.id:
            self._unfile(worker)
            self._kind_ids[worker], self._kinds[worker.kind.id] = worker.kind.id, worker.kind
            self._workers_by_kind.setdefault(worker.kind.id, {})[worker] = None
        if worker.running < worker.slots:
            self._with_room[worker] = None
        else:
            self._with_room.pop(worker, None)
        self._peers.notice(self, self.local_workers.get(worker.id))

    def leave(self, worker: Executor) -> None:
        del self.workers[worker.id]
        self._unfile(worker)
        self._with_room.pop(worker, None)
        self.router.forget(worker)
        self._peers.notice(self, self.local_workers.pop(worker.id, None))

    def submit(self, pending: PendingJob) -> None:
        """Raises ServiceError. The caller owes a `withdraw`, however this or the job ends."""
        kinds = self._kinds.values()
        if kinds and not policy.able_kinds(pending, kinds):
            objection = pending.objection(min(kinds, key=lambda kind: kind.distance(pending.needs)))
            assert objection
            message = str(objection)
            raise ServiceError("invalid_request", message, objection.param, cause=message)
        if pending.job.embedding:
            if pending.options in self._followers:
                self._followers[pending.options].append(pending)
                return
            self._followers[pending.options] = deque()
        if pending.options.max_running is not None and (delay := self._peers.news_delay()):
            pending.not_before = self._wake_in(delay)  # Or two coordinators could pass the cap.
        pending.deadline = self._loop.time() + self._timeout
        self._enqueue(pending)

    def has_room_for(self, pending: PendingJob, in_transit: int, size: int) -> bool:
        """Whether a job that was just submitted may stay."""
        if place := self.waiting.get(pending):
            is_follower = pending.job.embedding and pending.options in self._admitted
            if not (is_follower or policy.may_wait(place, self._places(), in_transit, size)):
                return False
        if pending.job.embedding:
            self._admitted.add(pending.options)
        return True

    def withdraw(self, pending: PendingJob, error: ServiceError) -> None:
        """Stop all work on the job. It ends with the error, unless it has ended already."""
        pending.abort(error)
        if pending in self.waiting and self._dequeue(pending):
            self._loop.call_soon(self.dispatch)

    def release(self, pending: PendingJob, worker: Executor, setback: Setback | None) -> None:
        """The job is off its worker. After a setback it waits again, even in a full queue."""
        share = self._shares[pending.options.key_name]
        self._shares[pending.options.key_name] = replace(share, running=share.running - 1)
        self._peers.notice(self, None)
        if setback:
            self._requeue(pending, worker, setback)
        if pending.options.max_running is not None:
            for queue in self._queues:
                self._loop.call_soon(queue.dispatch)

    def dispatch(self) -> None:
        """Give free slots to waiting jobs."""
        while self.waiting and self._with_room and self._dispatch_once():
            pass

    def running_for(self, key_name: str) -> int:
        return self._share_of(key_name).running

    def backlog(self) -> Backlog:
        places, serving = [], self._serving_kinds()
        paused = [kind for kind in self._kinds.values() if kind not in serving]
        for pending, place in self.waiting.items():
            candidates = self._candidates(pending, serving)
            fit = candidates.kinds + policy.able_kinds(pending, paused)  # They may resume.
            unfit = self._kinds.keys() - {kind.id for kind in fit} | candidates.avoided
            places.append(replace(place, unfit=frozenset(unfit)))
        return Backlog(places, dict(self._shares), self.has_had_workers)

    def describe(self) -> ServedModel:
        """Only while it has a worker."""
        each = [kind.features for kind in self._kinds.values()]
        features = frozenset().union(*(one.knows - one.lacks.keys() for one in each))
        longest = max(each, key=lambda one: one.max_total_length)
        return ServedModel(
            self.model, self.created, longest.max_total_length, features, longest.task
        )

    def local_status(self) -> ModelStatus:
        workers = self.local_workers.values()
        delay = median_ms([delay for worker in workers for delay in worker.pace.first_token_delays])
        return ModelStatus(self.model, len(self.waiting), delay, [w.status() for w in workers])

    def status(self) -> ModelStatus:
        local = self.local_status()
        remote = [worker.status() for worker in self.workers.values() if worker.is_remote]
        delays = [local.first_token_ms, *(worker.first_token_ms for worker in remote)]
        delay = median_ms([ms / 1000 for ms in delays if ms is not None])
        # A slot that was withdrawn still counts while a job is in it.
        workers = [replace(w, slots=max(w.slots, w.running)) for w in local.workers + remote]
        return ModelStatus(self.model, len(list(self._places())), delay, workers)

    def _dispatch_once(self) -> bool:
        """Return whether a follower has taken a place, and so needs another round."""
        room: dict[str, dict[Executor, int]] = {}  # Free slots, by kind and worker.
        for each in self._with_room:
            if (free := each.slots - each.running) > 0:
                room.setdefault(each.kind.id, {})[each] = free
        own = {id(place): pending for pending, place in self.waiting.items()}
        turns = policy.Turns(self._places(), self._share_of, self._running_anywhere)
        serving = self._serving_kinds()
        has_follower = False
        for place in turns:
            if not (room and self.waiting):
                break
            if pending := own.get(id(place)):
                candidates = self._candidates(pending, serving)
                worker = self.router.choose(pending, _suitable(room, candidates))
                if worker and pending.not_before <= self._loop.time():
                    has_follower |= self._dequeue(pending)
                    self._start(pending, worker, policy.may_decline(pending, worker, candidates))
            else:
                worker = _spare_for(place, room)
            if worker:
                turns.take(place)
                _use_slot(room, worker)
            if has_follower:
                break
        return has_follower

    def _workers_of(self, kind: WorkerKind) -> Collection[Executor]:
        return self._workers_by_kind[kind.id]

    def _serving_kinds(self) -> list[WorkerKind]:
        kinds = self._kinds.values()
        return [kind for kind in kinds if any(worker.slots for worker in self._workers_of(kind))]

    def _candidates(self, pending: PendingJob, serving: list[WorkerKind]) -> Candidates:
        return policy.candidates_of(pending, serving, self._workers_of, self._loop.time())

    def _start(self, pending: PendingJob, worker: Executor, may_decline: bool) -> None:
        options = pending.options
        share = self._shares.get(options.key_name, KeyShare())
        self._shares[options.key_name] = KeyShare(share.running + 1, self._peers.now())
        pending.start_on(worker, may_decline)
        self.refresh(worker)
        placement = Placement(worker.id, options.affinity.key, pending.prefixes)
        self.router.remember(placement)
        self._peers.notice_placement(self.model, placement)
        if options.on_placed:
            options.on_placed(worker.name)

    def _requeue(self, pending: PendingJob, worker: Executor, setback: Setback) -> None:
        now = self._loop.time()
        if setback.kind in ("declined", "too_long", "other_prompt"):
            if refusal := self._note_refusal(pending, worker, setback):
                pending.end(refusal)
                return
        elif setback.kind != "unplaced":
            pending.given_up_at[worker.id] = now
            self._wake_in(policy.SECOND_OFFER_DELAY)
        if setback.kind not in ("returned", "unplaced"):
            pending.deadline = now + self._timeout
        if setback.kind in ("failed", "lost"):
            patience = self._timeout / 2
            if not (pending.failures or pending.deaths):
                patience = min(patience, MID_ANSWER_PATIENCE)
            pending.picky_until = self._wake_in(patience)
        if pending.job.resume and not self._candidates(pending, self._serving_kinds()).kinds:
            pending.start_again()
        if now >= pending.deadline:
            self._expire(pending)
        else:
            self._enqueue(pending)

    def _note_refusal(
        self, pending: PendingJob, worker: Executor, setback: Setback
    ) -> ServiceError | None:
        """Return the client's error if no other worker could do better."""
        if setback.kind == "too_long" and pending.dispatch.may_decline:
            pending.uncut_too_long_for = max(pending.uncut_too_long_for, worker.kind.size)
            return None
        if pending.job.resume or setback.kind == "other_prompt":
            # Even a worker of the same kind may build the right prompt, and the first may return.
            pending.declined_by.add(worker.id)
            return None
        code: FailureCode = "invalid_request"
        if setback.kind == "too_long":
            code, pending.too_long_for = "context_length_exceeded", worker.kind.size
        else:
            pending.declined_by.add(worker.kind.id)
        if policy.able_kinds(pending, self._kinds.values()):
            return None
        return ServiceError(code, setback.reason, setback.param)

    def _enqueue(self, pending: PendingJob) -> None:
        self.waiting[pending] = policy.place_of(pending)
        self._peers.notice(self, None)
        self.dispatch()
        if pending in self.waiting:
            self._note_waiting(pending)

    def _note_waiting(self, pending: PendingJob) -> None:
        self._timers[pending] = self._loop.call_at(pending.deadline, self._expire, pending)
        if pending.options.on_placed:
            pending.options.on_placed(None)

    def _dequeue(self, pending: PendingJob) -> bool:
        """Return whether another job of its request has taken its place."""
        del self.waiting[pending]
        if timer := self._timers.pop(pending, None):
            timer.cancel()
        self._peers.notice(self, None)
        if pending.last_setback or (followers := self._followers.get(pending.options)) is None:
            return False
        while followers:
            if not (follower := followers.popleft()).is_over:
                follower.rank = self._peers.now()
                follower.deadline = self._loop.time() + self._timeout
                self.waiting[follower] = policy.place_of(follower)
                self._note_waiting(follower)
                return True
        del self._followers[pending.options]
        return False

    def _expire(self, pending: PendingJob) -> None:
        cause = f"No worker took the request within {self._timeout:g} s."
        error = plain_error("unavailable", cause)
        if (setback := pending.last_setback) and setback.reason:
            error = ServiceError(
                "unavailable", f"{cause} Before that: {setback.reason}", cause=cause
            )
        self.withdraw(pending, error)

    def _wake_in(self, delay: float) -> float:
        """Dispatch again after the delay. Returns the time at which it ends."""
        self._loop.call_later(delay + _TIMER_SLACK, self._wake)
        return self._loop.time() + delay

    def _wake(self) -> None:
        self._peers.notice(self, None)  # A job may avoid fewer workers now.
        self.dispatch()

    def _places(self) -> Iterator[Place]:
        remote = (backlog.places for backlog in self.remote_backlogs.values())
        return itertools.chain(self.waiting.values(), *remote)

    def _share_of(self, key_name: str) -> KeyShare:
        books = [self._shares, *(backlog.shares for backlog in self.remote_backlogs.values())]
        shares = [book[key_name] for book in books if key_name in book]
        served_at = max((share.served_at for share in shares), default=0)
        return KeyShare(sum(share.running for share in shares), served_at)

    def _running_anywhere(self, key_name: str) -> int:
        return sum(queue.running_for(key_name) for queue in self._queues)

    def _unfile(self, worker: Executor) -> None:
        if kind_id := self._kind_ids.pop(worker, None):
            del self._workers_by_kind[kind_id][worker]
            if not self._workers_by_kind[kind_id]:
                del self._workers_by_kind[kind_id], self._kinds[kind_id]


def _suitable(room: dict[str, dict[Executor, int]], candidates: Candidates) -> Iterator[Executor]:
    for kind in candidates.kinds:
        for worker in room.get(kind.id, ()):
            if worker.id not in candidates.avoided and not (
                candidates.avoids_suspects and worker.has_suspect
            ):
                yield worker


def _spare_for(place: Place, room: dict[str, dict[Executor, int]]) -> Executor | None:
    """The slot to leave free for a peer's job: on one of the peers' workers, if possible."""
    fit = (workers for kind_id, workers in room.items() if kind_id not in place.unfit)
    spare = None
    for worker in itertools.chain.from_iterable(fit):
        if worker.id not in place.unfit:
            if worker.is_remote:
                return worker
            spare = spare or worker
    return spare


def _use_slot(room: dict[str, dict[Executor, int]], worker: Executor) -> None:
    free = room[worker.kind.id]
    free[worker] -= 1
    if not free[worker]:
        del free[worker]
    if not free:
        del room[worker.kind.id]
