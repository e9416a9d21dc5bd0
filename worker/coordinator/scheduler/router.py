"""Sends each job where it will finish first, even if it has to wait for that. No I/O."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from cachetools import LRUCache
from msgspec import Struct

from worker.coordinator.scheduler.costs import Costs, Work
from worker.coordinator.scheduler.pending_job import PendingJob
from worker.coordinator.scheduler.policy import Candidates
from worker.coordinator.scheduler.roster import Roster
from worker.coordinator.workers.executor import Executor
from worker.protocol.job import EmbedJob, GenerateJob, RerankJob
from worker.protocol.prefixes import PrefixIndex, salted

MAX_AFFINITY_KEYS = 65_536
SHORTLIST = 8  # Of like workers, only so many are compared: those that have waited longest.
STALE_SECONDS = 10  # A worker that was idle for so long may have become faster.
TRIAL_SHARE = 0.05  # Of the jobs, and of their time, so much may go to finding that out.
_BYTES_PER_TOKEN = 4
_LATEST_JOBS = 32  # They make the usual job.


class Placement(Struct, frozen=True, array_like=True):
    """A job went to a worker, whose cache now holds its prompt."""

    worker_id: str
    affinity_key: str
    prefixes: list[int]

    @classmethod
    def of(cls, pending: PendingJob, worker: Executor) -> "Placement":
        salt = pending.options.cache_salt if worker.kind.features.salts_cache else None
        return cls(worker.id, _affinity_key(pending), salted(pending.prefixes, salt))


class Choice(NamedTuple):
    """The best free slot for a job."""

    worker: Executor
    unread_tokens: int
    patience: float = 0  # For so long, the job would rather wait for a better slot.
    is_trial: bool = False


class Router:
    """Its work for one job grows with the sorts of workers, and not with their number."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._prefixes: PrefixIndex[str] = PrefixIndex()
        self._last_workers = LRUCache[str, str](MAX_AFFINITY_KEYS)  # Ids, by affinity key.
        self._usual, self._finished = Work(256, 256), 0
        self._jobs_since_trial, self._seconds_since_trial = 0, 0.0

    def choose(
        self,
        pending: PendingJob,
        candidates: Candidates,
        has_room: Callable[[Executor], bool],
        ahead: int,
        now: float,
    ) -> Choice | None:
        """`ahead`: the jobs that go first, and already wait for a better slot."""
        free: list[Executor] = []
        busy: dict[Executor, int] = {}  # With the slots of all that it stands for.
        for group in self._roster.groups_of(candidates.kinds):
            with_room = (
                w for w in group.with_room if w.id not in candidates.avoided and has_room(w)
            )
            if shortlist := list(itertools.islice(with_room, SHORTLIST)):
                free += shortlist
            elif worker := next(filter(candidates.admit, group.members), None):
                busy[worker] = group.slots
        if not free:
            return None
        work, holders = self._work_of(pending)
        if len(self._roster.workers) == 1:
            return Choice(free[0], round(holders.get(free[0], work).unread))
        for worker in filter(candidates.admit, holders):
            if has_room(worker):
                free.append(worker)
            elif worker.slots:
                busy.setdefault(worker, worker.slots)

        costs, backoffs = Costs([*free, *busy], work, holders), pending.restrictions.backoffs

        def reluctance(worker: Executor) -> tuple[bool, float, bool, float]:
            cost = costs.of_free_slot(worker)
            return worker.id in backoffs, cost, worker not in holders, worker.progressed_at

        best = min(free, key=reluctance)
        patience = costs.patience(best, busy, self._usual, ahead)
        may_try = not (backoffs or pending.output.started or pending.options.priority == "high")
        if may_try and (worker := self._due_for_trial(free, best, patience, costs, now)):
            return Choice(worker, round(costs.work_on(worker).unread), is_trial=True)
        return Choice(best, round(costs.work_on(best).unread), patience)

    def note_trial(self) -> None:
        self._jobs_since_trial, self._seconds_since_trial = 0, 0

    def note_finish(self, work: Work, seconds: float) -> None:
        self._jobs_since_trial += 1
        self._seconds_since_trial += seconds
        self._finished = min(self._finished + 1, _LATEST_JOBS)
        pairs = zip(self._usual, work, strict=True)
        self._usual = Work(*(usual + (new - usual) / self._finished for usual, new in pairs))

    def _due_for_trial(
        self, free: list[Executor], best: Executor, patience: float, costs: Costs, now: float
    ) -> Executor | None:
        """An idle worker that was slow or was never measured, and so may be better than known."""
        idle = [w for w in free if now > w.progressed_at + STALE_SECONDS and not w.running]
        if not idle or self._jobs_since_trial * TRIAL_SHARE < 1:
            return None
        affordable = costs.of_free_slot(best) - patience + TRIAL_SHARE * self._seconds_since_trial
        due = [
            worker
            for worker in idle
            if worker.warmth != "evicts" and costs.is_in_doubt(worker)
            if costs.of_free_slot(worker) <= affordable
        ]
        return min(due, key=lambda worker: worker.progressed_at, default=None)

    def remember(self, placement: Placement) -> None:
        """Also for the jobs of peers."""
        if worker := self._roster.workers.get(placement.worker_id):
            self._roster.send_to_back(worker)
        self._prefixes.add(placement.prefixes, placement.worker_id)
        self._last_workers[placement.affinity_key] = placement.worker_id

    def _work_of(self, pending: PendingJob) -> tuple[Work, dict[Executor, Work]]:
        """For most workers, and for those that probably have some of the prompt cached."""
        job, workers, (size, newest) = pending.job, self._roster.workers, _prompt_bytes(pending)
        unwritten = 0.0
        if isinstance(job, GenerateJob):
            unwritten = max(1, self._usual.unwritten)
            if limit := job.sampling.max_new_tokens:
                unwritten = min(unwritten, max(1, limit - pending.output.tokens))

        common, cached = self._prefixes.lengths(pending.prefixes, workers)
        if salt := pending.options.cache_salt:  # Workers that salt their caches are filed under it.
            salted_common, more = self._prefixes.lengths(salted(pending.prefixes, salt), workers)
            common, cached = max(common, salted_common), cached | more
        if (familiar := self._last_workers.get(_affinity_key(pending), "")) in workers:
            # Of a first question, the key may be a coincidence. So that only breaks a tie.
            known = size - newest if pending.options.affinity.is_under_way else 0
            cached[familiar] = max(cached.get(familiar, common), known)

        def work(length: int) -> Work:
            return Work(max(0, size - length) / _BYTES_PER_TOKEN, unwritten)

        return work(common), {workers[id]: work(length) for id, length in cached.items()}


def _affinity_key(pending: PendingJob) -> str:
    """Two keys never share a conversation, whatever they call it."""
    return pending.options.affinity.key + (pending.options.cache_salt or "")


def _prompt_bytes(pending: PendingJob) -> tuple[int, int]:
    """Roughly: of all of it, and of the part that an earlier turn cannot have had."""
    job, newest = pending.job, 0
    if isinstance(job, EmbedJob):
        size = sum(len(x) * (1 if isinstance(x, str) else _BYTES_PER_TOKEN) for x in job.inputs)
    elif isinstance(job, RerankJob):
        size = sum(len(job.query) + len(document) for document in job.documents)
    elif isinstance(job, GenerateJob):
        size = len(job.prompt or "") + _BYTES_PER_TOKEN * len(job.prompt_ids or ())
        newest = len(job.messages[-1].content) if job.messages else size
        size += sum(len(message.content) for message in job.messages)
    else:
        size = 0
    hashed = pending.prefixes[-1] >> 32 if pending.prefixes else 0  # With the tools.
    return max(size, hashed) + _BYTES_PER_TOKEN * pending.output.tokens, newest
