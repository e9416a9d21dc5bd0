"""One model's workers, filed so that dispatching never has to go through all of them."""

import itertools
from collections.abc import Container, Iterator

from worker.coordinator.scheduler.one_model import find_strangers
from worker.coordinator.workers.executor import Executor, WorkerKind


class Roster:
    """Workers by id, by kind, and by whether they have a free slot."""

    def __init__(self) -> None:
        self.workers: dict[str, Executor] = {}  # By id.
        self.kinds: dict[str, WorkerKind] = {}  # By id. Only those that may serve this model.
        self.strangers: dict[str, str] = {}  # Why the kinds with another model may not, by id.
        self._all_kinds: dict[str, WorkerKind] = {}
        self._kind_ids: dict[Executor, str] = {}  # Under which each is filed.
        self._by_kind: dict[str, set[Executor]] = {}
        # By kind and remoteness. Whoever was given a job last comes last.
        self._with_room: dict[tuple[str, bool], dict[Executor, None]] = {}

    def file(self, worker: Executor) -> None:
        """Add it, or note that its room or its kind has changed."""
        kind = worker.kind
        if self._kind_ids.get(worker) != kind.id:
            self.remove(worker)
            self.workers[worker.id], self._all_kinds[kind.id] = worker, kind
            self._kind_ids[worker] = kind.id
            self._by_kind.setdefault(kind.id, set()).add(worker)
            self._judge_kinds()
        if worker.room > 0:
            self._with_room.setdefault((kind.id, worker.is_remote), {})[worker] = None
        else:
            self._strike_room(worker, kind.id)

    def send_to_back(self, worker: Executor) -> None:
        self._strike_room(worker, worker.kind.id)
        self.file(worker)

    def remove(self, worker: Executor) -> None:
        if kind_id := self._kind_ids.pop(worker, None):
            del self.workers[worker.id]
            self._strike_room(worker, kind_id)
            self._by_kind[kind_id].remove(worker)
            if not self._by_kind[kind_id]:
                del self._by_kind[kind_id], self._all_kinds[kind_id]
            self._judge_kinds()

    def has_room(self) -> bool:
        return bool(self._with_room)

    def with_room(self, kind: WorkerKind, is_remote: bool) -> Iterator[Executor]:
        return iter(self._with_room.get((kind.id, is_remote), ()))

    def all_with_room(self) -> Iterator[Executor]:
        return itertools.chain.from_iterable(self._with_room.values())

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

    def _strike_room(self, worker: Executor, kind_id: str) -> None:
        if workers := self._with_room.get((kind_id, worker.is_remote)):
            workers.pop(worker, None)
            if not workers:
                del self._with_room[kind_id, worker.is_remote]
