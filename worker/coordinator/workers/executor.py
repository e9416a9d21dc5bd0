"""How a job and the worker that runs it see each other, wherever either of them is."""

from typing import Literal, Protocol

from msgspec import Struct

from worker.coordinator.service import Begun, Finished, ServiceError, WorkerStatus
from worker.coordinator.workers import open_assistant
from worker.protocol.job import Job
from worker.protocol.to_coordinator import ModelConfig, Token


class Features(Struct, frozen=True):
    """What a worker can do."""

    config: ModelConfig
    takes_jobs: bool
    can_resume: bool

    def refusal(self, job: Job) -> ServiceError | None:
        """Why such a worker must not get the job, if there is a reason."""
        if not self.takes_jobs:
            return open_assistant.refusal(job, self.config)
        if job.resume and not self.can_resume:
            return ServiceError("unavailable", "No worker can continue this answer.")
        return None


class Setback(Struct, frozen=True):
    """Why a job needs a worker again."""

    # Untouched; stopped by a coordinator that shuts down; or broken off, perhaps by its own fault.
    kind: Literal["returned", "moved", "interrupted"]
    reason: str = ""
    worker_id: str | None = None  # Of the worker that gave it up, if one did.


class JobHandle(Protocol):
    """A job, and where its events go. No call waits, so one client cannot hold up another."""

    job: Job
    arrived_at: float
    is_over: bool

    def begin(self, begun: Begun) -> None: ...

    def add(self, token: Token) -> None: ...

    def end(self, outcome: Finished | ServiceError) -> None: ...

    def give_back(self, setback: Setback) -> None: ...


class Executor(Protocol):
    """A worker as the scheduler sees it: connected to this coordinator, or to a peer."""

    id: str
    features: Features
    slots: int

    @property
    def running(self) -> int: ...

    def status(self) -> WorkerStatus: ...

    def start(self, handle: JobHandle) -> None:
        """Later, unless it is cancelled, the handle gets one `end` or one `give_back`."""

    def cancel(self, handle: JobHandle) -> None: ...
