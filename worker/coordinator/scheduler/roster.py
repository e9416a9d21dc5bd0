"""One model's workers, filed so that dispatching never has to go through all of them."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from worker.coordinator.scheduler.costs import tier_of
from worker.coordinator.scheduler.one_model import find_strangers
from worker.coordinator.workers.executor import Executor, WorkerKind
from worker.protocol.to_coordinator import Warmth


class Sort(NamedTuple):
    kind_id: str
    is_remote: bool
    warmth: Warmth
    tier: int | None


@dataclass
class Group:
    """Serving workers that are so alike that a few can stand for all."""

    sort: Sort
    members: dict[Executor, int] = field(default_factory=dict)  # With their slots.
    slots: int = 0
    with_room: dict[Executor, None] = field(default_factory=dict)  # The last to get a job is last.


class Roster:
    """Workers by id, by kind, and by whether they have a free slot."""

    def __init__(self) -> None:
        self.workers: dict[str, Executor] = {}  # By id.
        self.kinds: dict[str, WorkerKind] = {}  # By id. Only those that may serve this model.
        self.strangers: dict[str, str] = {}  # Why the kinds with another model may not, by id.
        self._all_kinds: dict[str, WorkerKind] = {}
        self._kind_ids: dict[Executor, str] = {}  # Under which each is filed.
        self._by_kind: dict[str, set[Executor]] = {}
        self._groups: dict[Sort, Group] = {}
        self._group_of: dict[Executor, Group] = {}

    def file(self, worker: Executor) -> None:
        """Add it, or note that its room, its speed or its kind has changed."""
        kind = worker.kind
        if self._kind_ids.get(worker) != kind.id:
            self.remove(worker)
            self.workers[worker.id], self._all_kinds[kind.id] = worker, kind
            self._kind_ids[worker] = kind.id
            self._by_kind.setdefault(kind.id, set()).add(worker)
            self._judge_kinds()
        sort = Sort(kind.id, worker.is_remote, worker.warmth, tier_of(worker.speed))
        group = self._group_of.get(worker)
        if not (group and group.sort == sort and group.members[worker] == worker.slots):
            self._ungroup(worker)
            if not worker.slots:
                return
            group = self._group_of[worker] = self._groups.setdefault(sort, Group(sort))
            group.members[worker] = worker.slots
            group.slots += worker.slots
        if worker.room > 0:
            group.with_room[worker] = None
        else:
            group.with_room.pop(worker, None)

    def send_to_back(self, worker: Executor) -> None:
        if group := self._group_of.get(worker):
            group.with_room.pop(worker, None)
        self.file(worker)

    def remove(self, worker: Executor) -> None:
        if kind_id := self._kind_ids.pop(worker, None):
            del self.workers[worker.id]
            self._ungroup(worker)
            self._by_kind[kind_id].remove(worker)
            if not self._by_kind[kind_id]:
                del self._by_kind[kind_id], self._all_kinds[kind_id]
            self._judge_kinds()

    def groups_of(self, kinds: Iterable[WorkerKind]) -> list[Group]:
        ids = {kind.id for kind in kinds}
        return [group for sort, group in self._groups.items() if sort.kind_id in ids]

    def all_with_room(self) -> Iterator[Executor]:
        return (worker for group in self._groups.values() for worker in group.with_room)

    def has_serving(self, kind: WorkerKind, besides: Container[str] = ()) -> bool:
        """Whether a worker of that kind is not paused, besides those with these ids."""
        return any(worker.slots and worker.id not in besides for worker in self._by_kind[kind.id])

    def serving_kinds(self) -> list[WorkerKind]:
        return [kind for kind in self.kinds.values() if self.has_serving(kind)]

    def _judge_kinds(self) -> None:
        self.strangers = find_strangers(self.workers.values()) if len(self._all_kinds) > 1 else {}
        self.kinds = {
            kind.id: kind
            for kind in self._all_kinds.values()
            if not kind.features.is_out and kind.id not in self.strangers
        }

    def _ungroup(self, worker: Executor) -> None:
        if group := self._group_of.pop(worker, None):
            group.slots -= group.members.pop(worker)
            group.with_room.pop(worker, None)
            if not group.members:
                del self._groups[group.sort]
