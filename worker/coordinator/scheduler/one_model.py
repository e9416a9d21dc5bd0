"""Keeps one model behind each name, and behind each response."""

from collections.abc import Iterable

from cachetools import TTLCache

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


class Seniority:
    """Without it, a worker's restart would hand its model's name to the wrong model for good."""

    def __init__(self) -> None:
        self._left: TTLCache[str, tuple[Fingerprint, float]] = TTLCache(4096, SENIORITY_SECONDS)

    def note_leaving(self, worker: Executor) -> None:
        if (fingerprint := worker.kind.features.fingerprint) != Fingerprint():
            self._left[worker.name] = fingerprint, worker.joined_at

    def of(self, worker: Executor) -> float:
        """When it first joined with this model."""
        former, joined_at = self._left.get(worker.name, (Fingerprint(), worker.joined_at))
        is_same = not contradiction(former, worker.kind.features.fingerprint)
        return joined_at if is_same else worker.joined_at


class ResponseModel:
    """The model that a request's jobs run on, or whose output they hold. It outlives workers."""

    def __init__(self) -> None:
        self._fingerprint = Fingerprint()
        self._jobs: set[int] = set()  # By `id`, so that no job is kept alive.

    def bind(self, job: object, fingerprint: Fingerprint) -> None:
        self._jobs.add(id(job))
        self._fingerprint = self._fingerprint.completed_by(fingerprint)

    def release(self, job: object) -> None:
        """Nothing of this job's output remains."""
        self._jobs.discard(id(job))
        if not self._jobs:
            self._fingerprint = Fingerprint()

    def objection(self, kind: WorkerKind) -> JobError | None:
        if contradiction(self._fingerprint, kind.features.fingerprint):
            return decline("model", "now has other weights than those that began this response")
        return None
