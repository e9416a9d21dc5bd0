"""Keeps one model behind each name, and behind each response."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from worker.coordinator.workers.executor import Executor, WorkerKind
from worker.protocol.fingerprint import Fingerprint, contradiction
from worker.protocol.job import JobError, decline

SENIORITY_SECONDS = 60  # A worker that is back so soon has not lost its place.


def find_strangers(workers: Iterable[Executor]) -> dict[str, str]:
    """Why kinds of workers are kept out, by id: they contradict those that joined earlier.

    Coordinators that know the same workers come to the same verdict.
    """
    known, strangers, judged = Fingerprint(), {}, set()
    for worker in sorted(workers, key=lambda worker: (worker.joined_at, worker.id)):
        kind = worker.kind
        if kind.id in judged:
            continue
        judged.add(kind.id)
        if found := contradiction(kind.features.fingerprint, known):
            strangers[kind.id] = (
                f"Its model has {found.first}, but the one that is served under this name has "
                f"{found.second}. Give it that model or another MODEL_ID, or stop the other workers"
            )
        else:
            known = known.completed_by(kind.features.fingerprint)
    return strangers


class _Departure(NamedTuple):
    fingerprint: Fingerprint
    joined_at: float
    left_at: float


class Seniority:
    """Without it, a link that breaks for a moment would hand a name to the wrong model for good."""

    def __init__(self) -> None:
        self._departures: dict[str, _Departure] = {}  # By worker name.

    def note_leaving(self, worker: Executor) -> None:
        self._forget_old()
        fingerprint = worker.kind.features.fingerprint
        if fingerprint != Fingerprint():
            departure = _Departure(fingerprint, worker.joined_at, time.monotonic())
            self._departures[worker.name] = departure

    def of(self, worker: Executor) -> float:
        """When it first joined with this model."""
        self._forget_old()
        former = self._departures.get(worker.name)
        if former and not contradiction(former.fingerprint, worker.kind.features.fingerprint):
            return former.joined_at
        return worker.joined_at

    def _forget_old(self) -> None:
        since = time.monotonic() - SENIORITY_SECONDS
        self._departures = {
            name: each for name, each in self._departures.items() if each.left_at > since
        }


class ResponseModel:
    """The model that a request's jobs run on, or whose output they hold. It outlives workers."""

    def __init__(self) -> None:
        self._fingerprint = Fingerprint()
        self._jobs: set[int] = set()  # By `id`, so that no job is kept alive.

    def bind(self, job: object, kind: WorkerKind) -> None:
        self._jobs.add(id(job))
        self._fingerprint = self._fingerprint.completed_by(kind.features.fingerprint)

    def release(self, job: object) -> None:
        """Nothing of this job's output remains."""
        self._jobs.discard(id(job))
        if not self._jobs:
            self._fingerprint = Fingerprint()

    def objection(self, kind: WorkerKind) -> JobError | None:
        if contradiction(self._fingerprint, kind.features.fingerprint):
            return decline("model", "now has other weights than those that began this response")
        return None
