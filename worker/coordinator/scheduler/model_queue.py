"""One model's waiting jobs and workers. It keeps the books and the clock for policy.py."""

import asyncio
import itertools
import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from cachetools import TTLCache
from loguru import logger
from msgspec import Struct
from msgspec.structs import replace

from worker.coordinator.scheduler import policy
from worker.coordinator.scheduler.blame import RULES, explain
from worker.coordinator.scheduler.one_model import ResponseModel, Seniority
from worker.coordinator.scheduler.peers import Peers
from worker.coordinator.scheduler.pending_job import PendingJob
from worker.coordinator.scheduler.policy import KeyShare, Place, Placement
from worker.coordinator.scheduler.roster import Roster
from worker.coordinator.scheduler.standings import Standings
from worker.coordinator.service import (
    JobListener,
    JobOptions,
    ModelStatus,
    ServedModel,
    ServiceError,
    WorkerStatus,
    plain_error,
)
from worker.coordinator.workers.connected_worker import ConnectedWorker
from worker.coordinator.workers.executor import Executor, WorkerKind
from worker.coordinator.workers.pace import median_ms
from worker.protocol.features import FEATURES
from worker.protocol.job import EmbedJob, Job, takes_slot
from worker.protocol.to_coordinator import Error

STANDSTILL_SECONDS = 60  # Without a timeout, jobs give up when no worker gets further for so long.
RETURN_SECONDS = 10  # A worker that left so lately may be back, so what only it can do waits.
MAX_OVER_SLOTS = 16  # So many more jobs than it has slots, a worker counts or tokenizes at once.
_TICK_SECONDS = 0.05


class Backlog(Struct, frozen=True):
    """What peers know of one coordinator's jobs for a model."""

    places: list[Place] = []
    shares: dict[str, KeyShare] = {}  # By key name.
    has_had_workers: bool = False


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
        self, model: str, timeout: float | None, peers: Peers, running: Counter[str]
    ) -> None:
        """All queues share `running`, as a key's `max_running` spans them."""
        self.model = model
        self.created = int(time.time())
        self.has_had_workers = False  # Of this coordinator's own.
        self.is_offered = False  # Some coordinator has had a worker for it.
        self._roster = Roster()
        self.workers = self._roster.workers  # By id.
        self.local_workers: dict[str, ConnectedWorker] = {}
        self.remote_backlogs: dict[str, Backlog] = {}  # By peer.
        self.requests: dict[JobOptions, _Request] = {}
        self.waiting: dict[PendingJob, Place] = {}
        self._slotless: dict[PendingJob, None] = {}  # Those of them that need no slot.
        self.router = policy.Router(self._roster)
        self.standings = Standings(self._roster)
        self.timeout = timeout or STANDSTILL_SECONDS
        self._is_timeout_fixed = timeout is not None
        self._peers = peers
        self._running = running
        self._loop = asyncio.get_running_loop()
        self._is_awake = self._is_ticking = False
        self._departed = TTLCache[str, WorkerKind](4096, RETURN_SECONDS, self.now)  # By id.
        self._shares: dict[str, KeyShare] = {}  # Of this coordinator's jobs, by key name.
        self._seniority = Seniority()
        self._kept_out: set[ConnectedWorker] = set()  # As last logged.

    @property
    def is_served(self) -> bool:
        """Whether it has a worker that is not kept out."""
        return bool(self._roster.kinds)

    def now(self) -> float:
        return self._loop.time()

    # Workers

    def join(self, worker: Executor) -> None:
        self.is_offered = True
        if isinstance(worker, ConnectedWorker):
            self.has_had_workers = True
            self.local_workers[worker.id] = worker
            worker.joined_at = self._seniority.of(worker)
        self._roster.file(worker)
        self._keep_out_strangers()
        self.refresh(worker)
        for request in self.requests.values():
            for pending in request.ranks:
                pending.blame.forgive(worker.identity)

    def refresh(self, worker: Executor) -> None:
        """Its room or its kind may have changed."""
        if self.workers.get(worker.id) is worker:
            kinds = self._roster.kinds
            self._roster.file(worker)
            self._peers.notice(self, self.local_workers.get(worker.id))
            if self._roster.kinds is not kinds:
                self._keep_out_strangers()
            self.wake()

    def leave(self, worker: Executor) -> None:
        if worker.kind.id in self._roster.kinds:
            self._seniority.note_leaving(worker)
            self._departed[worker.kind.id] = worker.kind
        self._roster.remove(worker)
        self._peers.notice(self, self.local_workers.pop(worker.id, None))
        self._keep_out_strangers()

    def _keep_out_strangers(self) -> None:
        """A peer does the same for its own workers."""
        admitted = (each for each in self.workers.values() if each.kind.id in self._roster.kinds)
        earliest = min((each.joined_at for each in admitted), default=0)
        for worker in self.local_workers.values():
            if worker.kind.id in self._roster.kinds and worker.joined_at > earliest:
                # Or a stranger that has waited longer would oust it once the earliest leaves.
                worker.joined_at = earliest
                self._peers.notice(self, worker)
        strangers = self._roster.strangers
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
        kinds = self._roster.kinds.values()
        if kinds and not any(map(pending.fits, kinds)):
            nearest = min(kinds, key=lambda kind: kind.distance(pending.restrictions.needs))
            objection = pending.restrictions.objection(nearest)
            assert objection
            message = str(objection)
            pending.last_error = Error("", message, "declined", objection.param, message)
            if refusal := self._refusal(pending, pending.last_error):
                raise refusal
        self.requests[options], request.ranks[pending] = request, self._peers.now()
        leader = request.leader if is_repeat or isinstance(job, EmbedJob) else None
        if not is_repeat:
            request.leader = pending
        if leader and not self._has_led(leader):
            request.followers.setdefault(leader, []).append(pending)
        else:
            self._enqueue(pending)
            self._dispatch()
            if not pending.assignment:
                options.on_placed(None)
        return pending

    def has_room_for(self, pending: PendingJob, in_transit: int, size: int) -> bool:
        """Whether a job that was just submitted may stay."""
        place = self.waiting.get(pending)
        if isinstance(pending.job, EmbedJob) and len(self.requests[pending.options].ranks) > 1:
            return True
        return not place or policy.may_wait(place, self._places(), in_transit, size)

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
        if pending.is_over:
            request.finished_at = self.now()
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
            self._running[key_name] -= share.running
        if backlog:
            self.remote_backlogs[peer_id] = backlog
            for key_name, share in backlog.shares.items():
                self._running[key_name] += share.running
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
        if not takes_slot(pending.job):
            self._slotless[pending] = None
        self._peers.notice(self, None)

    def _count_running(self, options: JobOptions, change: int) -> None:
        share = self._shares.get(options.key_name, KeyShare())
        served_at = self._peers.now() if change > 0 else share.served_at
        self._shares[options.key_name] = KeyShare(share.running + change, served_at)
        self._running[options.key_name] += change
        self._peers.notice(self, None)

    # Placing them

    def _dispatch(self) -> None:
        self._is_awake = False
        for pending in list(self._slotless):
            self._place_without_slot(pending)
        if self.waiting and self._roster.has_room():
            self._place_jobs()
        if self.waiting and not self._is_ticking:
            self._is_ticking = True
            self._loop.call_later(_TICK_SECONDS, self._tick)

    def _place_without_slot(self, pending: PendingJob) -> None:
        now, roster = self.now(), self._roster
        serving, set_aside = roster.serving_kinds(), self.standings.set_aside(now)
        candidates = policy.candidates_of(pending, serving, roster, set_aside, now)
        able = [w for w in self.workers.values() if w.slots and candidates.admit(w)]
        worker = min(able, key=lambda w: (w.warmth != "loaded", w.running - w.slots), default=None)
        if worker and worker.running < worker.slots + MAX_OVER_SLOTS:
            pending.start_on(worker, policy.may_decline(pending, worker, candidates))
            pending.options.on_placed(worker.name)

    def _place_jobs(self) -> None:
        reserved: Counter[Executor] = Counter()  # For jobs that go first, but not from here or now.

        def has_room(worker: Executor) -> bool:
            return reserved.get(worker, 0) < worker.room

        own, now = {id(place): pending for pending, place in self.waiting.items()}, self.now()
        turns = policy.Turns(self._places(), self._share_of, self._running.__getitem__)
        serving, set_aside = self._roster.serving_kinds(), self.standings.set_aside(now)
        for place in turns:
            if pending := own.get(id(place)):
                candidates = policy.candidates_of(pending, serving, self._roster, set_aside, now)
                worker = self.router.choose(pending, candidates, has_room)
            else:
                worker = policy.spare_for(place, self._roster, has_room)
            if not worker:
                continue
            turns.take(place)
            # Peers have to hear of a job with a cap first, or two coordinators could pass that.
            delay = 0 if place.max_running is None else self._peers.news_delay()
            if pending and (not delay or place.rank + delay <= self._peers.now()):
                self._start(pending, worker, policy.may_decline(pending, worker, candidates))
                if isinstance(pending.job, EmbedJob):  # A follower may have taken a place.
                    return
                set_aside = self.standings.set_aside(now)
            else:
                reserved[worker] += 1
            if not (self.waiting and any(map(has_room, self._roster.all_with_room()))):
                return

    def _start(self, pending: PendingJob, worker: Executor, may_decline: bool) -> None:
        pending.start_on(worker, may_decline)
        self.refresh(worker)
        placement = Placement.of(pending, worker)
        self.router.remember(placement)
        self._peers.notice_placement(self.model, placement)
        pending.options.on_placed(worker.name)

    # Giving up

    def _tick(self) -> None:
        """Time alone ends pauses and waits, and another model's job may have freed a key."""
        self._is_ticking = False
        for pending in list(self.waiting):
            error = None
            if (last := pending.last_error) and not pending.assignment:
                error = pending.blame.verdict(last, self.now()) or self._refusal(pending, last)
                self._peers.notice(self, None)  # It may avoid fewer workers now.
            if error := error or self._time_out(pending):
                pending.end(error)
        self._dispatch()

    def _refusal(self, pending: PendingJob, last: Error) -> ServiceError | None:
        """The client's error, if no worker is left that could do better than the last."""
        serving, output = self._roster.serving_kinds(), pending.output
        has_worker = bool(policy.fit_kinds(pending, serving, self._roster))
        if serving and not has_worker and output.is_continued and not output.is_seen:
            pending.start_again()
            return None
        rule, unfit = RULES[last.code], pending.restrictions.unfit_workers
        if rule.is_second_opinion and not has_worker:
            # A refusal is probably right, but an outage is worth the wait for a paused worker.
            paused = [worker.kind for worker in self.workers.values() if worker.id not in unfit]
            may_return = any(map(pending.fits, [*paused, *self._departed.values()]))
            return None if may_return and rule.told == "unavailable" else explain(last)
        kinds = [*self._roster.kinds.values(), *self._departed.values()]
        if rule.next_try in ("other_kind", "larger_kind") and not any(map(pending.fits, kinds)):
            return explain(last)
        return None

    def _time_out(self, pending: PendingJob) -> ServiceError | None:
        now, trouble = self.now(), pending.assignment and pending.assignment.trouble
        if now < pending.waiting_since + self.timeout or (trouble and trouble.code == "slow"):
            return None
        request = self.requests[options := pending.options]
        moments = [now if request.running - {pending} else request.finished_at]
        if not self._is_timeout_fixed:
            if self._running[options.key_name] >= (options.max_running or math.inf):
                moments.append(now)  # It waits for its key's own jobs, perhaps of another model.
            able = (worker for worker in self.workers.values() if pending.fits(worker.kind))
            unfit = pending.restrictions.unfit_workers
            moments += [worker.progressed_at for worker in able if worker.id not in unfit]
        pending.waiting_since = max(pending.waiting_since, *moments)
        if now < pending.waiting_since + self.timeout:
            return None
        summary = f"No worker took the request within {self.timeout:g} s, as {self._obstacle()}"
        if trouble:
            summary = f"The link to the request's worker was lost for {self.timeout:g} s"
        elif last := pending.last_error:
            return explain(last, "" if RULES[last.code].is_second_opinion else summary)
        return plain_error("unavailable", f"{summary}.")

    def _obstacle(self) -> str:
        workers = [self._status_of(worker) for worker in self.workers.values()]
        if not workers:
            return "the model has no worker"
        if any(worker.state == "serving" for worker in workers):
            return "those that could were busy"
        reason = next((f" ({each.name}: {each.reason})" for each in workers if each.reason), "")
        return f"all are paused or draining{reason}"

    # Reports

    def backlog(self) -> Backlog:
        kinds, serving, now = self._roster.kinds, self._roster.serving_kinds(), self.now()
        paused = [kind for kind in kinds.values() if kind not in serving]  # They may resume.
        set_aside, places = self.standings.set_aside(now), []
        for pending, place in self.waiting.items():
            candidates = policy.candidates_of(pending, serving, self._roster, set_aside, now)
            fit = [*candidates.kinds, *filter(pending.fits, paused)]
            unfit = kinds.keys() - {kind.id for kind in fit} | candidates.avoided
            places.append(replace(place, unfit=frozenset(unfit)) if unfit else place)
        return Backlog(places, dict(self._shares), self.has_had_workers)

    def describe(self) -> ServedModel:
        """Only while it is served."""
        kinds = self._roster.kinds.values()
        ours = (FEATURES - kind.features.lacks.keys() for kind in kinds if not kind.is_plain)
        longest = max((kind.features for kind in kinds), key=lambda one: one.max_total_length)
        length, features = longest.max_total_length, frozenset[str]().union(*ours)
        return ServedModel(self.model, self.created, length, features, longest.task)

    def local_status(self) -> ModelStatus:
        workers = self.local_workers.values()
        delay = median_ms([delay for worker in workers for delay in worker.pace.first_token_delays])
        return ModelStatus(self.model, len(self.waiting), delay, [*map(self._status_of, workers)])

    def status(self) -> ModelStatus:
        local = self.local_status()
        remote = [self._status_of(worker) for worker in self.workers.values() if worker.is_remote]
        delays = [local.first_token_ms, *(worker.first_token_ms for worker in remote)]
        delay = median_ms([ms / 1000 for ms in delays if ms is not None])
        # A slot that was withdrawn still counts while a job is in it.
        workers = [replace(w, slots=max(w.slots, w.running)) for w in local.workers + remote]
        return ModelStatus(self.model, len(list(self._places())), delay, workers)

    def _status_of(self, worker: Executor) -> WorkerStatus:
        status = worker.status()
        reason = self._roster.strangers.get(worker.kind.id)
        if status.state == "serving" and (
            reason := reason or self.standings.reason(worker, self.now())
        ):
            return replace(status, state="paused", slots=0, reason=reason)
        return status

    def _places(self) -> Iterator[Place]:
        remote = (backlog.places for backlog in self.remote_backlogs.values())
        return itertools.chain(self.waiting.values(), *remote)

    def _share_of(self, key_name: str) -> KeyShare:
        books = [self._shares, *(backlog.shares for backlog in self.remote_backlogs.values())]
        shares = [book[key_name] for book in books if key_name in book]
        served_at = max((share.served_at for share in shares), default=0)
        return KeyShare(sum(share.running for share in shares), served_at)
