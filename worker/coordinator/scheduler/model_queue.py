"""One model's waiting jobs and workers. It keeps the books and the clock for the other modules."""

import asyncio
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from loguru import logger
from msgspec import Struct
from msgspec.structs import replace

from worker.coordinator.scheduler import policy
from worker.coordinator.scheduler.blame import Blame
from worker.coordinator.scheduler.deadlines import Deadlines
from worker.coordinator.scheduler.dispatcher import Dispatcher
from worker.coordinator.scheduler.low_work import LowWork
from worker.coordinator.scheduler.one_model import ResponseModel, Seniority
from worker.coordinator.scheduler.peers import Peers
from worker.coordinator.scheduler.pending_job import PendingJob
from worker.coordinator.scheduler.policy import KeyShare, Place
from worker.coordinator.scheduler.roster import Roster
from worker.coordinator.scheduler.router import Router
from worker.coordinator.scheduler.standings import Standings
from worker.coordinator.service import (
    JobListener,
    JobOptions,
    plain_error,
)
from worker.coordinator.settings import CoordinatorSettings
from worker.coordinator.workers.connected_worker import ConnectedWorker
from worker.coordinator.workers.executor import Executor
from worker.protocol.features import needs_of
from worker.protocol.job import EmbedJob, Job, takes_slot
from worker.protocol.to_coordinator import Error

MAX_ASIDE_SECONDS = 60  # Then a low answer gets the next free slot, however busy the others are.
_TICK_SECONDS = 0.05


class Backlog(Struct, frozen=True):
    """What peers know of one coordinator's jobs for a model."""

    places: list[Place] = []
    shares: dict[str, KeyShare] = {}  # By key name.
    has_had_workers: bool = False
    further_choices: list[Place] = []  # They count only for the queue's bound.


@dataclass
class _Request:
    """The jobs of one request. Some follow another, and get a place only after it.

    Embeddings follow each other, so that they take one place. Further choices follow the first
    until its prompt is answered, so that a prompt which kills servers is tried only once.
    """

    model: ResponseModel = field(default_factory=ResponseModel)
    ranks: dict[PendingJob, float] = field(default_factory=dict)  # Of every job: its arrival.
    followers: dict[PendingJob, list[PendingJob]] = field(default_factory=dict)  # By leader.
    leader: PendingJob | None = None
    running: set[PendingJob] = field(default_factory=set)
    finished_at: float = -math.inf


class ModelQueue:
    """One model's waiting jobs and workers, here and at peers.

    Whatever changes only books itself, and wakes the queue. Jobs are placed on a later turn of the
    event loop, so nothing is ever called back into while it runs.
    """

    def __init__(
        self,
        model: str,
        settings: CoordinatorSettings,
        peers: Peers,
        running: Counter[str],
        fall_back: Callable[["ModelQueue", PendingJob], None],
    ) -> None:
        """All queues share `running`, as a key's `max_running` spans them.

        `fall_back` hears of each waiting job that another model may answer.
        """
        self.model = model
        self.created = int(time.time())
        self.has_had_workers = False  # Of this coordinator's own.
        self.is_offered = False  # Some coordinator has had a worker for it.
        self.roster = Roster()
        self.workers = self.roster.workers  # By id.
        self.local_workers: dict[str, ConnectedWorker] = {}
        self.remote_backlogs: dict[str, Backlog] = {}  # By peer.
        self.requests: dict[JobOptions, _Request] = {}
        self.waiting: dict[PendingJob, Place] = {}
        self._slotless: dict[PendingJob, None] = {}  # Those of them that need no slot.
        self._further_choices: dict[PendingJob, Place] = {}  # While they follow their first.
        self.router = Router(self.roster)
        self.standings = Standings(self.roster)
        self._size = settings.coordinator_queue_size
        self._fall_back = fall_back
        self._peers = peers
        self.running = running
        self._loop = asyncio.get_running_loop()
        self._is_awake = self._is_ticking = False
        self.deadlines = Deadlines(self, settings.coordinator_queue_timeout)
        self._dispatcher = Dispatcher(self, peers, self._size)
        self._low_work = LowWork(self)
        self._shares: dict[str, KeyShare] = {}  # Of this coordinator's jobs, by key name.
        self._seniority = Seniority()
        self._kept_out: set[ConnectedWorker] = set()  # As last logged.

    @property
    def is_served(self) -> bool:
        """Whether it has a worker that is not kept out."""
        return bool(self.roster.kinds)

    def now(self) -> float:
        return self._loop.time()

    # Workers

    def join(self, worker: Executor) -> None:
        self.is_offered = True
        if isinstance(worker, ConnectedWorker):
            self.has_had_workers = True
            self.local_workers[worker.id] = worker
            worker.joined_at = self._seniority.of(worker)
        self.roster.file(worker)
        self._keep_out_strangers()
        self.refresh(worker)
        for blame in self.blames():
            blame.forgive(worker.identity)

    def refresh(self, worker: Executor) -> None:
        """Its room or its kind may have changed."""
        if self.workers.get(worker.id) is worker:
            kinds = self.roster.kinds
            self.roster.file(worker)
            self._peers.notice(self, self.local_workers.get(worker.id))
            if self.roster.kinds is not kinds:
                self._keep_out_strangers()
            self.wake()

    def leave(self, worker: Executor) -> None:
        if worker.kind.id in self.roster.kinds:
            self._seniority.note_leaving(worker)
            self.deadlines.departed[worker.kind.id] = worker.kind
        self.roster.remove(worker)
        self._peers.notice(self, self.local_workers.pop(worker.id, None))
        self._keep_out_strangers()

    def _keep_out_strangers(self) -> None:
        """A peer does the same for its own workers."""
        admitted = (each for each in self.workers.values() if each.kind.id in self.roster.kinds)
        earliest = min((each.joined_at for each in admitted), default=0)
        for worker in self.local_workers.values():
            if worker.kind.id in self.roster.kinds and worker.joined_at > earliest:
                # Or a stranger that has waited longer would oust it once the earliest leaves.
                worker.joined_at = earliest
                self._peers.notice(self, worker)
        strangers = self.roster.strangers
        kept_out = {each for each in self.local_workers.values() if each.kind.id in strangers}
        for worker in kept_out - self._kept_out:
            reason = strangers[worker.kind.id]
            logger.warning("Worker {} is kept out of {}. {}", worker.name, self.model, reason)
        self._kept_out = kept_out

    # Jobs

    def submit(
        self, job: Job, options: JobOptions, listener: JobListener, is_repeat: bool
    ) -> PendingJob:
        """Raises ServiceError. Otherwise the caller owes a `withdraw`, however the job ends."""
        request = self.requests.get(options) or _Request()
        pending = PendingJob(job, options, listener, self, request.model)
        kinds = self.roster.kinds.values()
        if kinds and not any(map(pending.fits, self.deadlines.awaited_kinds())):
            pending.drop_tool_images()
        if kinds and not any(map(pending.fits, kinds)):
            nearest = min(kinds, key=lambda kind: kind.distance(pending.restrictions.needs))
            objection = pending.restrictions.objection(nearest, pending.output.is_continued)
            assert objection
            message = str(objection)
            pending.last_error = Error("", message, "declined", objection.param, message)
            if refusal := self.deadlines.refusal(pending, pending.last_error):
                raise refusal
        self.requests[options], request.ranks[pending] = request, self._peers.now()
        leader = request.leader if is_repeat or isinstance(job, EmbedJob) else None
        if not is_repeat:
            request.leader = pending
        if leader and not self._has_led(leader):
            request.followers.setdefault(leader, []).append(pending)
            if is_repeat:
                self._further_choices[pending] = policy.place_of(pending, request.ranks[pending])
                self._peers.notice(self, None)
        else:
            self._enqueue(pending)
            self._dispatch()
            if not pending.assignment:
                options.on_placed(None)
        return pending

    def blames(self) -> Iterator[Blame]:
        """Those of its open jobs."""
        jobs = (pending for request in self.requests.values() for pending in request.ranks)
        return (pending.blame for pending in jobs if not pending.is_over)

    def has_room_for(self, pending: PendingJob, in_transit: int) -> bool:
        """Whether a job that was just submitted may stay."""
        place, size = self.waiting.get(pending) or self._further_choices.get(pending), self._size
        if isinstance(pending.job, EmbedJob) and len(self.requests[pending.options].ranks) > 1:
            return True
        if not place:
            return True
        if pending in self._further_choices:  # It waits only for a moment, if slots are free.
            rooms = (worker.room for worker in self.roster.all_with_room())
            size += sum(itertools.islice(rooms, size + len(self._further_choices)))
        remote = (backlog.further_choices for backlog in self.remote_backlogs.values())
        places = itertools.chain(self.places(), self._further_choices.values(), *remote)
        return policy.may_wait(place, places, in_transit, size)

    def can_serve(self, job: Job | None = None) -> bool:
        """Whether a worker takes jobs now, or takes that job."""
        kinds = self.roster.serving_kinds()
        return any(job is None or not kind.objection(job, needs_of(job)) for kind in kinds)

    def pass_on(self, options: JobOptions, other: "ModelQueue") -> list[PendingJob]:
        """Give a request to another model, unless it has begun. Returns the jobs that went."""
        request = self.requests[options]
        if not all(each.may_change_model for each in request.ranks):
            return []
        if request.running and not any(other.roster.all_with_room()):
            return []  # Its lost link may be back first.
        for pending in list(request.running):
            pending.leave_troubled_worker()
            self.follow(pending)
        other.requests[options], request.model = self.requests.pop(options), ResponseModel()
        for pending in request.ranks:
            pending.move_to(other, request.model)
            if place := self._further_choices.pop(pending, None):
                other._further_choices[pending] = place
            if self.waiting.pop(pending, None):
                other._enqueue(pending)
        self._peers.notice(self, None)
        other.wake()
        return list(request.ranks)

    def withdraw(self, pending: PendingJob) -> None:
        pending.end(plain_error("unavailable", "The client left."))
        request = self.requests[pending.options]
        del request.ranks[pending]
        if not request.ranks:
            del self.requests[pending.options]

    def follow(self, pending: PendingJob) -> None:
        """Bring the books in line with the job."""
        request = self.requests[pending.options]
        if (pending.assignment is not None) != (pending in request.running):
            request.running ^= {pending}
            self._count_running(pending.options, +1 if pending.assignment else -1)
            self._low_work.follow(pending)
        if pending.is_over:
            request.finished_at = self.now()
            if self._further_choices.pop(pending, None):
                self._peers.notice(self, None)
        if pending.wants_worker:  # After a failure it waits again, even in a full queue.
            self._enqueue(pending)
            if not pending.assignment:
                pending.options.on_placed(None)
        elif self.waiting.pop(pending, None):
            self._slotless.pop(pending, None)
            self._peers.notice(self, None)
        if pending in request.followers and self._has_led(pending):
            for follower in request.followers.pop(pending):
                if isinstance(follower.job, EmbedJob):
                    request.ranks[follower] = self._peers.now()
                follower.waiting_since = self.now()
                if not follower.is_over:
                    self._enqueue(follower)
        self.wake()

    def follow_backlog(self, peer_id: str, backlog: Backlog | None) -> None:
        """A peer's latest, or None to forget it."""
        for key_name, share in self.remote_backlogs.pop(peer_id, Backlog()).shares.items():
            self.running[key_name] -= share.running
        if backlog:
            self.remote_backlogs[peer_id] = backlog
            for key_name, share in backlog.shares.items():
                self.running[key_name] += share.running
        self.wake()

    def wake(self) -> None:
        if self.waiting and not self._is_awake:
            self._is_awake = True
            self._loop.call_soon(self._dispatch)

    def _has_led(self, leader: PendingJob) -> bool:
        has_started = isinstance(leader.job, EmbedJob) and bool(leader.assignment)
        return has_started or leader.is_answered

    def _enqueue(self, pending: PendingJob) -> None:
        rank = self.requests[pending.options].ranks[pending]
        self.waiting[pending] = policy.place_of(pending, rank)
        self._further_choices.pop(pending, None)
        pending.queued_at = self.now()
        if not takes_slot(pending.job):
            self._slotless[pending] = None
        self._peers.notice(self, None)

    def _count_running(self, options: JobOptions, change: int) -> None:
        share = self._shares.get(options.key_name, KeyShare())
        served_at = self._peers.now() if change > 0 else share.served_at
        self._shares[options.key_name] = KeyShare(share.running + change, served_at)
        self.running[options.key_name] += change
        self._peers.notice(self, None)

    # Placing them

    def _dispatch(self) -> None:
        self._is_awake = False
        for pending in list(self._slotless):
            self._dispatcher.place_without_slot(pending)
        if self.waiting and any(self.roster.all_with_room()):
            self._dispatcher.place_jobs()
        if self.waiting and not self._is_ticking:
            self._is_ticking = True
            self._loop.call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        """Time alone ends pauses and waits, and another model's job may have freed a key."""
        self._is_ticking = False
        for pending in list(self.waiting):
            if pending.options.models and pending in self.waiting:
                self._fall_back(self, pending)
            if pending not in self.waiting:
                continue
            if pending.last_error:
                self._peers.notice(self, None)  # It may avoid fewer workers now.
            if pending.aside_since and self.now() > pending.aside_since + MAX_ASIDE_SECONDS:
                pending.aside_since = None
                self._enqueue(pending)
            if error := self.deadlines.verdict(pending):
                pending.end(error)
        self._dispatch()

    # The queue of all coordinators

    def backlog(self) -> Backlog:
        places = list(map(self._with_unfit, self.waiting))
        further_choices = list(self._further_choices.values())
        return Backlog(places, dict(self._shares), self.has_had_workers, further_choices)

    def overdue(self, seconds: float) -> Iterator[Place]:
        """Those that outrank low work and have waited so long for a slot, in their order."""
        latest = self._peers.now() - seconds
        places = [each for each in self.places() if each.outranks_low_work and each.rank < latest]
        own = {id(place): pending for pending, place in self.waiting.items()} if places else {}
        for place in (turns := self.turns(places)):
            turns.take(place)
            yield self._with_unfit(own[id(place)]) if id(place) in own else place

    def _with_unfit(self, pending: PendingJob) -> Place:
        kinds, serving, now = self.roster.kinds, self.roster.serving_kinds(), self.now()
        paused = [kind for kind in kinds.values() if kind not in serving]  # They may resume.
        set_aside, place = self.standings.set_aside(now), self.waiting[pending]
        candidates = policy.candidates_of(pending, serving, self.roster, set_aside, now)
        fit = [*candidates.kinds, *filter(pending.fits, paused)]
        unfit = kinds.keys() - {kind.id for kind in fit} | candidates.avoided
        return replace(place, unfit=frozenset(unfit)) if unfit else place

    def turns(self, places: Iterable[Place]) -> policy.Turns:
        return policy.Turns(places, self._share_of, self.running.__getitem__)

    def places(self) -> Iterator[Place]:
        remote = (backlog.places for backlog in self.remote_backlogs.values())
        return itertools.chain(self.waiting.values(), *remote)

    def _share_of(self, key_name: str) -> KeyShare:
        books = [self._shares, *(backlog.shares for backlog in self.remote_backlogs.values())]
        shares = [book[key_name] for book in books if key_name in book]
        served_at = max((share.served_at for share in shares), default=0)
        return KeyShare(sum(share.running for share in shares), served_at)
