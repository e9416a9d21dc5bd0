"""Which job may wait, which goes next, and where it may go. No I/O, and no clock of its own.

Every coordinator applies these rules to the same merged queue. It starts its own jobs, and leaves a
slot free for each of the others', so they agree without asking each other.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter

from msgspec import Struct

from worker.coordinator.scheduler.costs import LOADING_SECONDS
from worker.coordinator.scheduler.pending_job import PendingJob
from worker.coordinator.scheduler.roster import Group, Roster
from worker.coordinator.service import Priority
from worker.coordinator.workers.executor import Executor, WorkerKind

_URGENCY: dict[Priority, int] = {"high": 1, "normal": 2, "low": 3}
_UNDER_WAY = 0  # An answer that was interrupted goes before all new ones.
_IN_TROUBLE = -1  # It still has a worker, and so counts against its key's cap already.


class Place(Struct, frozen=True, array_like=True):
    """A waiting job, as far as the order of the queue depends on it."""

    rank: float  # When it arrived.
    urgency: int  # The lowest goes first.
    key_name: str
    max_running: int | None
    unfit: frozenset[str] = frozenset()  # For peers: the ids of kinds and workers that it avoids.
    is_low: bool = False
    is_holding_out: bool = False  # For a better slot than those that are free.

    @property
    def outranks_low_work(self) -> bool:
        return not self.is_low and self.urgency != _IN_TROUBLE


class KeyShare(Struct, frozen=True, array_like=True):
    """What one key has of a model's workers."""

    running: int = 0
    served_at: float = 0.0


def place_of(pending: PendingJob, rank: float) -> Place:
    options = pending.options
    if pending.assignment:
        return Place(rank, _IN_TROUBLE, options.key_name, None)
    is_interrupted = pending.output.started and pending.aside_since is None
    urgency = _UNDER_WAY if is_interrupted else _URGENCY[options.priority]
    is_low = options.priority == "low"
    return Place(rank, urgency, options.key_name, options.max_running, is_low=is_low)


def may_wait(place: Place, places: Iterable[Place], in_transit: int, size: int) -> bool:
    """There is room while the queue is short, and always for a key's even share of it.

    Each priority of a key has a share, so that its batch cannot shut out its own chats.
    """
    ahead: dict[tuple[int, str], int] = defaultdict(int)
    for other in places:
        if other is not place and other.rank <= place.rank:
            ahead[other.urgency, other.key_name] += 1
    ahead[place.urgency, place.key_name] += in_transit
    total = sum(ahead.values())
    interrupted = [count for (urgency, _), count in ahead.items() if urgency <= _UNDER_WAY]
    own = ahead[place.urgency, place.key_name]
    return total < size or own < size / (len(ahead) - len(interrupted) or 1)


class Turns:
    """The order of the queue: by urgency, then evenly among keys, then by arrival.

    The key with the fewest running jobs goes next, or of two such the one that was served longer
    ago. Keys at their `max_running` are passed over. Call `take` for each place that gets a slot.
    """

    def __init__(
        self,
        places: Iterable[Place],
        share_of: Callable[[str], KeyShare],
        running_anywhere: Callable[[str], int],
    ) -> None:
        self._lines: dict[tuple[int, str], list[Place]] = defaultdict(list)  # The next is last.
        for place in sorted(places, key=attrgetter("rank"))[::-1]:
            self._lines[place.urgency, place.key_name].append(place)
        self._shares = {key_name: share_of(key_name) for _, key_name in self._lines}
        self._running = {
            key_name: running_anywhere(key_name)
            for (_, key_name), line in self._lines.items()
            if line[-1].max_running is not None
        }
        self._taken: dict[str, int] = defaultdict(int)

    def __iter__(self) -> Iterator[Place]:
        heap = sorted(self._turn(*line) for line in self._lines)
        while heap:
            urgency, *_, key_name = heapq.heappop(heap)
            line = self._lines[urgency, key_name]
            cap = line[-1].max_running
            if cap is None or self._running.get(key_name, 0) + self._taken[key_name] < cap:
                yield line.pop()
                if line:
                    heapq.heappush(heap, self._turn(urgency, key_name))

    def take(self, place: Place) -> None:
        self._taken[place.key_name] += 1

    def _turn(self, urgency: int, key_name: str) -> tuple[int, int, float, float, str]:
        share, taken = self._shares[key_name], self._taken[key_name]
        served_at = math.inf if taken else share.served_at
        rank = self._lines[urgency, key_name][-1].rank
        return urgency, share.running + taken, served_at, rank, key_name


class Candidates(Struct, frozen=True):
    """The workers that a job would take now."""

    kinds: list[WorkerKind]
    avoided: set[str]  # Ids of workers.

    def admit(self, worker: Executor) -> bool:
        is_fit = any(kind.id == worker.kind.id for kind in self.kinds)
        return is_fit and worker.id not in self.avoided


def fit_kinds(pending: PendingJob, serving: list[WorkerKind], roster: Roster) -> list[WorkerKind]:
    """Those with a worker that can do the job, for all that is known."""
    unfit = pending.restrictions.unfit_workers
    kinds = filter(pending.fits, serving)
    return [kind for kind in kinds if not unfit or roster.has_serving(kind, besides=unfit)]


def candidates_of(
    pending: PendingJob, serving: list[WorkerKind], roster: Roster, set_aside: set[str], now: float
) -> Candidates:
    """`serving` is `roster.serving_kinds()`, which many jobs share."""
    kinds, limits = fit_kinds(pending, serving, roster), pending.restrictions
    if not (limits.backoffs or set_aside or pending.assignment):
        return Candidates(kinds, set())
    if not pending.may_start:
        return Candidates([], set())
    roomy = [kind for kind in kinds if kind.size > limits.uncut_too_long_for]
    avoided = set(limits.unfit_workers)
    if pending.assignment:  # A move is only worth it to a new worker with room for the prompt.
        avoided |= {pending.assignment.worker.id, *limits.backoffs}
        length = (pending.output.started and pending.output.started.prompt_tokens) or 0
        kinds = [kind for kind in roomy if kind.features.max_input_length >= length]
    else:
        kinds = roomy or kinds
    failed_it = {id for id, backoff in limits.backoffs.items() if now < backoff.avoided_until}
    for rather_not in (set_aside, failed_it):
        if any(roster.has_serving(kind, besides=avoided | rather_not) for kind in kinds):
            avoided |= rather_not
    avoided |= {id for id, backoff in limits.backoffs.items() if now < backoff.paused_until}
    return Candidates(kinds, avoided)


def may_decline(pending: PendingJob, worker: Executor, candidates: Candidates) -> bool:
    """Whether the worker should leave the job to a larger one, rather than cut anything."""
    if pending.output.is_continued or (pending.output.started and pending.output.started.truncated):
        return False  # Its prompt is settled, or the client has been told of the cut.
    return any(kind.size > worker.kind.size for kind in candidates.kinds)


def spare_for(
    place: Place, roster: Roster, has_room: Callable[[Executor], bool]
) -> Executor | None:
    """The worker on which to leave a slot free for a peer's job: the one that it would choose."""
    groups = roster.groups_of(kind for kind in roster.kinds.values() if kind.id not in place.unfit)

    def slowness(group: Group) -> tuple[float, float]:
        tier = group.sort.tier
        return LOADING_SECONDS[group.sort.warmth], -math.inf if tier is None else tier

    groups.sort(key=lambda group: (slowness(group), not group.sort.is_remote))
    for group in groups:
        if place.is_holding_out and slowness(group) > slowness(groups[0]):
            break
        for worker in group.with_room:
            if has_room(worker) and worker.id not in place.unfit:
                return worker
    return None
