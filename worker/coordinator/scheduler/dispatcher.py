"""Goes through one model's waiting jobs in their order, and starts those that get a slot."""

from collections import Counter
from typing import TYPE_CHECKING

from msgspec.structs import replace

from worker.coordinator.scheduler import policy
from worker.coordinator.scheduler.peers import Peers
from worker.coordinator.scheduler.pending_job import PendingJob
from worker.coordinator.scheduler.router import Choice, Placement
from worker.coordinator.workers.executor import Executor
from worker.protocol.job import EmbedJob

if TYPE_CHECKING:
    from worker.coordinator.scheduler.model_queue import ModelQueue

MAX_OVER_SLOTS = 16  # So many more jobs than it has slots, a worker counts or tokenizes at once.
MAX_HOLDING_OUT = 32  # Behind so many jobs that wait for fast slots, the rest take any.


class Dispatcher:
    def __init__(self, queue: "ModelQueue", peers: Peers, queue_size: int) -> None:
        self._queue, self._peers, self._queue_size = queue, peers, queue_size

    def place_without_slot(self, pending: PendingJob) -> None:
        queue = self._queue
        now, roster = queue.now(), queue.roster
        serving, set_aside = roster.serving_kinds(), queue.standings.set_aside(now)
        candidates = policy.candidates_of(pending, serving, roster, set_aside, now)
        able = [w for w in queue.workers.values() if w.slots and candidates.admit(w)]
        worker = min(able, key=lambda w: (w.warmth != "loaded", w.running - w.slots), default=None)
        if worker and worker.running < worker.slots + MAX_OVER_SLOTS:
            pending.start_on(worker, policy.may_decline(pending, worker, candidates), 0)
            pending.options.on_placed(worker.name)

    def place_jobs(self) -> None:
        queue = self._queue
        reserved: Counter[Executor] = Counter()  # For jobs that go first, but not from here or now.

        def has_room(worker: Executor) -> bool:
            return reserved.get(worker, 0) < worker.room

        own, now = {id(place): pending for pending, place in queue.waiting.items()}, queue.now()
        turns = queue.turns(queue.places())
        serving, set_aside = queue.roster.serving_kinds(), queue.standings.set_aside(now)
        holding_out = 0
        for place in turns:
            if pending := own.get(id(place)):
                candidates = policy.candidates_of(pending, serving, queue.roster, set_aside, now)
                choice = queue.router.choose(pending, candidates, has_room, holding_out, now)
                if not choice:
                    continue
                if self._holds_out(pending, choice, holding_out):
                    holding_out += 1
                    continue
                # Peers have to hear of a job with a cap first, or two coordinators could pass that.
                delay = 0 if place.max_running is None else self._peers.news_delay()
                if delay and place.rank + delay > self._peers.now():
                    reserved[choice.worker] += 1
                else:
                    self._start(pending, choice, candidates)
                    if isinstance(pending.job, EmbedJob):  # A follower may have taken a place.
                        return
                    set_aside = queue.standings.set_aside(now)
            elif worker := policy.spare_for(place, queue.roster, has_room):
                reserved[worker] += 1
            else:
                holding_out += place.is_holding_out
                continue
            turns.take(place)
            if not (queue.waiting and any(map(has_room, queue.roster.all_with_room()))):
                return

    def _holds_out(self, pending: PendingJob, choice: Choice, ahead: int) -> bool:
        """Waiting for a better slot must bring no job near a timeout, nor fill the queue."""
        queue = self._queue
        place, patience = queue.waiting[pending], min(choice.patience, queue.deadlines.timeout / 2)
        may_wait = not pending.assignment and ahead < min(MAX_HOLDING_OUT, self._queue_size // 2)
        holds_out = may_wait and queue.now() < pending.queued_at + patience
        if holds_out != place.is_holding_out:
            queue.waiting[pending] = replace(place, is_holding_out=holds_out)
            self._peers.notice(queue, None)
        return holds_out

    def _start(self, pending: PendingJob, choice: Choice, candidates: policy.Candidates) -> None:
        queue, worker = self._queue, choice.worker
        may_decline = policy.may_decline(pending, worker, candidates)
        pending.start_on(worker, may_decline, choice.unread_tokens)
        queue.refresh(worker)
        if choice.is_trial:
            queue.router.note_trial()
        placement = Placement.of(pending, worker)
        queue.router.remember(placement)
        self._peers.notice_placement(queue.model, placement)
        pending.options.on_placed(worker.name)
