"""How a job and the worker that runs it see each other, wherever either of them is."""

import hashlib
from typing import Literal, Protocol, Self

import msgspec
from msgspec import Struct

from worker.coordinator.service import WorkerStatus
from worker.coordinator.workers import open_assistant
from worker.coordinator.workers.pace import Speed
from worker.protocol.features import Features
from worker.protocol.job import GenerateJob, Job, JobError
from worker.protocol.to_coordinator import (
    Error,
    GeneratedText,
    ModelConfig,
    Progress,
    Started,
    Token,
    Warmth,
    WorkerFrame,
)


class WorkerKind(Struct, frozen=True):
    """What a worker can do. A job is judged once for each kind, however many workers are of it."""

    id: str
    config: ModelConfig
    features: Features
    version: str | None  # Its release. None: it speaks only Open-Assistant's plain protocol.

    @classmethod
    def of(cls, config: ModelConfig, features: Features, version: str | None) -> Self:
        described = msgspec.json.encode([config, features, version], order="deterministic")
        return cls(hashlib.blake2b(described, digest_size=8).hexdigest(), config, features, version)

    @property
    def is_plain(self) -> bool:
        return self.version is None

    @property
    def size(self) -> tuple[int, int]:
        """Orders kinds by the prompts that they have room for."""
        return self.features.max_input_length, self.features.max_total_length

    def objection(self, job: Job, needs: frozenset[str]) -> JobError | None:
        """Why such a worker must not get the job, if there is a reason."""
        if self.is_plain and isinstance(job, GenerateJob):
            return open_assistant.objection(job, self.config)
        return None if self.features.is_unproven else self.features.objection(needs)

    def distance(self, needs: frozenset[str]) -> tuple[bool, bool, int]:
        """How far it is from doing such a job. The nearest kind has the most helpful objection."""
        lacking = needs.intersection(self.features.lacks)
        return self.features.task not in needs, self.is_plain, len(lacking)


class Trouble(WorkerFrame, tag="trouble"):
    """The job may yet finish where it is, but a free worker would do better. None: it is over."""

    code: Literal["link_lost", "slow"] | None


Report = Started | Token | Progress | Trouble | GeneratedText | Error


class JobHandle(Protocol):
    """One try of a job, and where its reports go."""

    job: Job
    arrived_at: float
    unread_tokens: int  # Of its prompt, as far as the worker has probably not cached it.

    def hear(self, report: Report) -> None:
        """It may cancel the job. It never waits, so one client cannot hold up another."""


class Executor(Protocol):
    """A worker as the scheduler sees it: connected to this coordinator, or to a peer."""

    id: str  # Of its session.
    identity: str  # Of its process, whichever coordinator it joins.
    name: str
    kind: WorkerKind
    slots: int  # 0 while it is paused or drained.
    warmth: Warmth  # Of its model.
    is_remote: bool
    joined_at: float  # Its own or its model's, in Unix time. The earlier of two models serves.
    progressed_at: float  # When any of its jobs last got further, on the event loop's clock.

    @property
    def speed(self) -> Speed: ...

    @property
    def running(self) -> int: ...

    @property
    def room(self) -> int:
        """How many more jobs it takes now."""

    def status(self) -> WorkerStatus: ...

    def start(self, handle: JobHandle) -> None:
        """Later the handle hears Started before any token, and one GeneratedText or Error."""

    def cancel(self, handle: JobHandle) -> None:
        """The handle hears only how the try ended."""
