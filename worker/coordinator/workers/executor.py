"""How a job and the worker that runs it see each other, wherever either of them is."""

import hashlib
from typing import Literal, Protocol, Self

import msgspec
from msgspec import Struct

from worker.coordinator.service import Begun, Finished, ServiceError, WorkerStatus
from worker.coordinator.workers import open_assistant
from worker.protocol.features import Features
from worker.protocol.job import Dispatch, Job, JobError, PromptStamp, decline
from worker.protocol.to_coordinator import Capability, ModelConfig, Progress, Retry, Token


class WorkerKind(Struct, frozen=True):
    """What a worker can do. A job is judged once for each kind, however many workers are of it."""

    id: str
    config: ModelConfig
    features: Features
    capabilities: frozenset[Capability]

    @classmethod
    def of(cls, config: ModelConfig, features: Features, capabilities: list[Capability]) -> Self:
        described = msgspec.json.encode([config, features, capabilities], order="deterministic")
        digest = hashlib.blake2b(described, digest_size=8).hexdigest()
        return cls(digest, config, features, frozenset(capabilities))

    @property
    def size(self) -> tuple[int, int]:
        """Orders kinds by the prompts that they have room for."""
        return self.features.max_input_length, self.features.max_total_length

    def can_continue(self, job: Job) -> bool:
        """Only workers that report features check a constrained answer that they continue."""
        return {Capability.JOB, Capability.RESUME} <= self.capabilities and (
            Capability.FEATURES in self.capabilities or not job.is_constrained
        )

    def objection(self, job: Job, needs: frozenset[str]) -> JobError | None:
        """Why such a worker must not get the job, if there is a reason."""
        if Capability.JOB not in self.capabilities and not job.embedding:
            return open_assistant.objection(job, self.config)
        if job.resume and not self.can_continue(job):
            return decline("model", "has no worker that can continue this answer")
        return self.features.objection(needs)

    def distance(self, needs: frozenset[str]) -> tuple[bool, bool, int, int]:
        """How far it is from doing such a job. The nearest kind has the most helpful objection."""
        unknown = needs - self.features.knows
        return (
            ("embedding" in needs) != (self.features.task == "embed"),
            Capability.JOB not in self.capabilities,
            len(unknown | needs.intersection(self.features.lacks)),
            len(unknown),
        )


class Opening(Struct, frozen=True):
    """How one worker began a job."""

    begun: Begun
    prompt: PromptStamp | None = None
    can_continue: bool = True  # Another worker could go on from this one's output.


class Setback(Struct, frozen=True):
    """Why a job needs a worker again."""

    kind: Literal[
        "unplaced",  # It never reached the worker.
        "returned",  # Untouched.
        "declined",  # This worker cannot do it, but an unlike one may.
        "too_long",  # The same, for its length.
        "other_prompt",  # It began from another prompt than the worker before it.
        "moved",  # By a drain or by a coordinator's order, which the job cannot have caused.
        "cut_off",  # The way to its worker broke, so nobody can say what became of its server.
        "failed",  # The worker gave it up.
        "lost",  # The worker or its server hung or died under it.
    ]
    reason: str = ""  # It may quote the conversation.
    param: str | None = None
    deaths: int | None = None  # The job's new total, from a worker that counts them.
    furthest: int = 0  # The most tokens of any try, from the same.


class JobHandle(Protocol):
    """A job, and where its events go. No call waits, so one client cannot hold up another.

    Any call may cancel the job on its executor.
    """

    job: Job
    dispatch: Dispatch
    arrived_at: float

    def begin(self, opening: Opening) -> None: ...

    def add(self, token: Token) -> None: ...

    def note(self, report: Progress | Retry) -> None: ...

    def end(self, outcome: Finished | ServiceError) -> None: ...

    def give_back(self, setback: Setback) -> None: ...


class Executor(Protocol):
    """A worker as the scheduler sees it: connected to this coordinator, or to a peer."""

    id: str
    name: str
    kind: WorkerKind
    slots: int  # 0 while it is paused or drained.
    is_remote: bool
    joined_at: float  # Its own or its model's, in Unix time. The earlier of two models serves.

    @property
    def running(self) -> int: ...

    @property
    def has_suspect(self) -> bool:
        """Whether it runs a job under which a server has died, and which has not advanced since."""

    def status(self) -> WorkerStatus: ...

    def start(self, handle: JobHandle) -> None:
        """Later the handle gets one `begin` before any token, and one `end` or `give_back`."""

    def proceed(self, handle: JobHandle) -> None:
        """Answer a Retry that is ready."""

    def cancel(self, handle: JobHandle) -> None:
        """The handle hears no more of this attempt."""
