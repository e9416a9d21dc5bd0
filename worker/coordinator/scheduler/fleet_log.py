"""What every coordinator of a fleet remembers for its operators."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Self, TypeVar

from msgspec import Struct

from worker.coordinator.service import AbsentWorker, FailedRequest

MAX_DRAIN_ORDERS = 4096
MAX_ENTRIES = 50  # Of each key's failures, of workers that left, and of workers that were refused.

EntryT = TypeVar("EntryT", AbsentWorker, FailedRequest)


class DrainOrder(Struct, frozen=True, order=True, array_like=True):
    time: float
    is_drained: bool


class FleetLog(Struct, omit_defaults=True):
    """Copies agree once they have merged the same news, in any order and however often.

    Entries are grouped, so that a flood of one sort cannot push out the others.
    """

    drains: dict[str, DrainOrder] = {}  # By worker name.
    absences: dict[str, list[AbsentWorker]] = {}  # By state.
    failures: dict[str, list[FailedRequest]] = {}  # By key name.

    def merge(self, news: Self) -> None:
        for name, order in news.drains.items():
            self.drains[name] = max(order, self.drains.get(name, order))
        while len(self.drains) > MAX_DRAIN_ORDERS:
            del self.drains[min(self.drains, key=self.drains.__getitem__)]
        for state, absences in news.absences.items():
            oldest_first = newest_first([absences, self.absences.get(state, [])])[::-1]
            latest = {(each.name, each.model, each.address): each for each in oldest_first}
            self.absences[state] = newest_first([latest.values()])[:MAX_ENTRIES]
        for key_name, failures in news.failures.items():
            merged = newest_first([failures, self.failures.get(key_name, [])])
            self.failures[key_name] = merged[:MAX_ENTRIES]

    def is_drained(self, worker_name: str) -> bool:
        order = self.drains.get(worker_name)
        return order is not None and order.is_drained


def newest_first(groups: Iterable[Iterable[EntryT]]) -> list[EntryT]:
    entries = {entry for group in groups for entry in group}
    return sorted(entries, key=attrgetter("time"), reverse=True)
