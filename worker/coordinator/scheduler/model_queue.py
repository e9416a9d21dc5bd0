"""One model's waiting jobs and workers. It keeps the books and the timers for policy.py."""

import asyncio
import itertools
import time
import weakref
from collections import Counter, deque
from collections.abc import Iterator
from typing import Protocol

from loguru import logger
from msgspec import Struct
from msgspec.structs import replace

from worker.coordinator.scheduler import policy
from worker.coordinator.scheduler.key_loads import KeyLoads
from worker.coordinator.scheduler.one_model import ResponseModel, Seniority
from worker.coordinator.scheduler.pending_job import Choices, PendingJob
from worker.coordinator.scheduler.policy import Candidates, KeyShare, Place, Placement
from worker.coordinator.scheduler.roster import Roster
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
RETURN_SECONDS = 10  # A worker that left so lately may be back, so what only it can do waits.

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

    def __init__(self, model: str, timeout: float, peers: QueueListener, loads: KeyLoads) -> None:
        self.model = model
        self.created = int(time.time())
        self.has_had_workers = False  # Of this coordinator's own.
        self.is_offered = False  # Some coordinator has had a worker for it.
        self._roster = Roster()
        self.workers = self._roster.workers  # By id.
        self.local_workers: dict[str, ConnectedWorker] = {}
        self.remote_backlogs: dict[str, Backlog] = {}  # By peer.
        self.waiting: dict[PendingJob, Place] = {}
        self.router = policy.Router(self._roster)
        self._timeout = timeout
        self._peers = peers
        self._loads = loads
        self._loop = asyncio.get_running_loop()
        self._timers: dict[PendingJob, asyncio.TimerHandle] = {}
        self._departed: dict[str, tuple[WorkerKind, float]] = {}  # By id, with when one last left.
        self._shares: dict[str, KeyShare] = {}  # Of this coordinator's jobs, by key name.
        # The jobs of one request for embeddings share one place, and wait here for it.
        self._followers: dict[JobOptions, deque[PendingJob]] = {}
        self._admitted: weakref.WeakSet[JobOptions] = weakref.WeakSet()
        self._response_models = weakref.WeakKeyDictionary[JobOptions, ResponseModel]()
        self._seniority = Seniority()

    @property
    def is_served(self) -> bool:
        """Whether it has a worker that is not kept out."""
        return bool(self._roster.kinds)

    def join(self, worker: Executor) -> None:
        self.is_offered = True
        if isinstance(worker, ConnectedWorker):
            self.has_had_workers = True
            self.local_workers[worker.id] = worker
            worker.joined_at = self._seniority.of(worker)
        self._roster.file(worker)
        self._keep_out_strangers()
        self.refresh(worker)

    def refresh(self, worker: Executor) -> None:
        """Its room or its kind may have changed. The caller owes a `dispatch`."""
        if worker.id in self.workers:
            kinds = self._roster.kinds
            self._roster.file(worker)
            self._peers.notice(self, self.local_workers.get(worker.id))
            if self._roster.kinds is not kinds:
                self._keep_out_strangers()

    def leave(self, worker: Executor) -> None:
        if worker.kind.id in self._roster.kinds:
            self._seniority.note_leaving(worker)
            self._departed = {each[0].id: each for each in self._lately_departed()}
            self._departed[worker.kind.id] = worker.kind, self._loop.time()
        self._roster.remove(worker)
        self._peers.notice(self, self.local_workers.pop(worker.id, None))
        self._keep_out_strangers()

    def follow_backlog(self, peer_id: str, backlog: Backlog | None) -> None:
        """A peer's latest, or None to forget it. The caller owes every queue a `dispatch`."""
        for key_name, share in self.remote_backlogs.pop(peer_id, Backlog()).shares.items():
            self._loads.running[key_name] -= share.running
        if backlog:
            self.remote_backlogs[peer_id] = backlog
            for key_name, share in backlog.shares.items():
                self._loads.running[key_name] += share.running

    def submit(self, pending: PendingJob) -> None:
        """Raises ServiceError. The caller owes a `withdraw`, however this or the job ends."""
        pending.deadline = self._loop.time() + self._timeout
        pending.model = self._response_models.setdefault(pending.options, pending.model)
        kinds = self._roster.kinds.values()
        if kinds and not policy.able_kinds(pending, kinds):
            objection = pending.objection(min(kinds, key=lambda kind: kind.distance(pending.needs)))
            assert objection
            message = str(objection)
            refusal = ServiceError("invalid_request", message, objection.param, cause=message)
            if not self._defer(pending, refusal):
                raise refusal
        if pending.job.embedding:
            if pending.options in self._followers:
                self._followers[pending.options].append(pending)
                return
            self._followers[pending.options] = deque()
        if pending.follows_first_choice:
            pending.choices.on_answer = self._free_choices
        if pending.options.max_running is not None and (delay := self._peers.news_delay()):
            pending.not_before = self._wake_in(delay)  # Or two coordinators could pass the cap.
        self._enqueue(pending)

    def has_room_for(self, pending: PendingJob, in_transit: int, size: int) -> bool:
        """Whether a job that was just submitted may stay."""
        if (place := self.waiting.get(pending)) and not pending.follows_first_choice:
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
        self._loads.running[pending.options.key_name] -= 1
        self._peers.notice(self, None)
        if setback:
            self._requeue(pending, worker, setback)
        if pending.options.max_running is not None:
            for dispatch in self._loads.waiting_in(pending.options.key_name):
                self._loop.call_soon(dispatch)

    def dispatch(self) -> None:
        """Give free slots to waiting jobs."""
        while self.waiting and self._roster.has_room() and self._dispatch_once():
            pass

    def backlog(self) -> Backlog:
        kinds, serving = self._roster.kinds, self._roster.serving_kinds()
        paused = [kind for kind in kinds.values() if kind not in serving]
        places = []
        for pending, place in self.waiting.items():
            if pending.follows_first_choice and place.max_running is None:
                # Peers need leave no slot free for it yet. Against a cap, they must count it.
                places.append(replace(place, unfit=frozenset(kinds)))
            elif pending.last_setback or any(map(pending.objection, kinds.values())):
                candidates = self._candidates(pending, serving)
                fit = candidates.kinds + policy.able_kinds(pending, paused)  # They may resume.
                unfit = kinds.keys() - {kind.id for kind in fit} | candidates.avoided
                places.append(replace(place, unfit=frozenset(unfit)))
            else:
                places.append(place)
        return Backlog(places, dict(self._shares), self.has_had_workers)

    def describe(self) -> ServedModel:
        """Only while it is served."""
        each = [kind.features for kind in self._roster.kinds.values()]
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

    def _keep_out_strangers(self) -> None:
        """A peer does the same for its own workers."""
        admitted = (each for each in self.workers.values() if each.kind.id in self._roster.kinds)
        earliest = min((each.joined_at for each in admitted), default=0)
        for worker in self.local_workers.values():
            if worker.kind.id in self._roster.kinds and worker.joined_at > earliest:
                # Or a stranger that has waited longer would oust it once the earliest leaves.
                worker.joined_at = earliest
                self._peers.notice(self, worker)
            reason = self._roster.strangers.get(worker.kind.id)
            if reason != worker.kept_out:
                if reason:
                    logger.warning(
                        "Worker {} is kept out of {}. {}", worker.name, self.model, reason
                    )
                worker.keep_out(reason)
                self._roster.file(worker)
                self._peers.notice(self, worker)

    def _dispatch_once(self) -> bool:
        """Return whether a follower has taken a place, and so needs another round."""
        reserved: Counter[Executor] = Counter()  # For jobs that go first, but not from here or now.

        def has_room(worker: Executor) -> bool:
            return worker.running + reserved.get(worker, 0) < worker.slots

        own = {id(place): pending for pending, place in self.waiting.items()}
        turns = policy.Turns(self._places(), self._share_of, self._loads.running.__getitem__)
        serving = self._roster.serving_kinds()
        for place in turns:
            if pending := own.get(id(place)):
                candidates = self._candidates(pending, serving)
                worker = self.router.choose(pending, candidates, has_room)
            else:
                worker = policy.spare_for(place, self._roster, has_room)
            if not worker:
                continue
            turns.take(place)
            if pending and pending.not_before <= self._loop.time():
                has_follower = self._dequeue(pending)
                self._start(pending, worker, policy.may_decline(pending, worker, candidates))
                if has_follower:
                    return True
            else:
                reserved[worker] += 1
            if not (self.waiting and any(map(has_room, self._roster.all_with_room()))):
                break
        return False

    def _candidates(self, pending: PendingJob, serving: list[WorkerKind]) -> Candidates:
        return policy.candidates_of(pending, serving, self._roster, self._loop.time())

    def _start(self, pending: PendingJob, worker: Executor, may_decline: bool) -> None:
        options = pending.options
        share = self._shares.get(options.key_name, KeyShare())
        self._shares[options.key_name] = KeyShare(share.running + 1, self._peers.now())
        self._loads.running[options.key_name] += 1
        pending.deferred_refusal = None
        pending.start_on(worker, may_decline)
        self.refresh(worker)
        placement = Placement.of(pending, worker)
        self.router.remember(placement)
        self._peers.notice_placement(self.model, placement)
        if options.on_placed:
            options.on_placed(worker.name)

    def _requeue(self, pending: PendingJob, worker: Executor, setback: Setback) -> None:
        now = self._loop.time()
        if setback.kind not in ("returned", "unplaced"):
            pending.deadline = now + self._timeout
        if setback.kind in ("declined", "too_long", "other_prompt"):
            refusal = self._note_refusal(pending, worker, setback)
            if refusal and not self._defer(pending, refusal):
                pending.end(refusal)
                return
        elif setback.kind != "unplaced":
            pending.given_up_at[worker.id] = now
            self._wake_in(policy.SECOND_OFFER_DELAY)
        if setback.kind in ("cut_off", "failed", "lost"):
            patience = self._timeout / 2
            if not (pending.failures or pending.deaths):
                patience = min(patience, MID_ANSWER_PATIENCE)
            pending.picky_until = self._wake_in(patience)
        if pending.job.resume and not self._candidates(pending, self._roster.serving_kinds()).kinds:
            pending.start_again()
        if now >= pending.deadline and not pending.follows_first_choice:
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
        if policy.able_kinds(pending, self._roster.kinds.values()):
            return None
        return ServiceError(code, setback.reason, setback.param)

    def _defer(self, pending: PendingJob, refusal: ServiceError) -> bool:
        """Whether a job that no worker can do should wait, as one that could has only just left."""
        if not policy.able_kinds(pending, (kind for kind, _ in self._lately_departed())):
            return False
        pending.deferred_refusal = refusal
        pending.deadline = min(pending.deadline, self._loop.time() + RETURN_SECONDS)
        return True

    def _lately_departed(self) -> list[tuple[WorkerKind, float]]:
        since = self._loop.time() - RETURN_SECONDS
        return [(kind, left_at) for kind, left_at in self._departed.values() if left_at > since]

    def _enqueue(self, pending: PendingJob) -> None:
        self._give_place(pending)
        self._peers.notice(self, None)
        self.dispatch()
        if pending in self.waiting:
            self._note_waiting(pending)

    def _give_place(self, pending: PendingJob) -> None:
        self.waiting[pending] = policy.place_of(pending)
        self._loads.count_waiting(pending.options.key_name, self.dispatch, +1)

    def _note_waiting(self, pending: PendingJob) -> None:
        if not pending.follows_first_choice:  # Then the first one's deadline holds for all.
            self._timers[pending] = self._loop.call_at(pending.deadline, self._expire, pending)
        if pending.options.on_placed:
            pending.options.on_placed(None)

    def _free_choices(self, choices: Choices) -> None:
        """Their prompt is answered, so their wait for any worker begins."""
        for pending in self.waiting:
            if pending.choices is choices and pending not in self._timers:
                pending.deadline = self._loop.time() + self._timeout
                self._note_waiting(pending)
        self._loop.call_soon(self._wake)

    def _dequeue(self, pending: PendingJob) -> bool:
        """Return whether another job of its request has taken its place."""
        del self.waiting[pending]
        self._loads.count_waiting(pending.options.key_name, self.dispatch, -1)
        if timer := self._timers.pop(pending, None):
            timer.cancel()
        self._peers.notice(self, None)
        if pending.last_setback or (followers := self._followers.get(pending.options)) is None:
            return False
        while followers:
            if not (follower := followers.popleft()).is_over:
                follower.rank = self._peers.now()
                follower.deadline = self._loop.time() + self._timeout
                self._give_place(follower)
                self._note_waiting(follower)
                return True
        del self._followers[pending.options]
        return False

    def _expire(self, pending: PendingJob) -> None:
        if refusal := pending.deferred_refusal:
            pending.deferred_refusal = None
            if pending in self.waiting and policy.able_kinds(pending, self._roster.kinds.values()):
                # That worker is back, but busy. So the rest of the usual wait applies.
                pending.deadline += max(0, self._timeout - RETURN_SECONDS)
                self._note_waiting(pending)
            else:
                self.withdraw(pending, refusal)
            return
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
