"""All that the API knows about workers: a job goes in, and events come out."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, Protocol

from msgspec import Struct

from worker.protocol.job import Job
from worker.protocol.to_coordinator import FinishReason, Timings, Token, Usage

FailureCode = Literal[
    "invalid_request",
    "context_length_exceeded",
    "model_not_found",
    "queue_full",
    "unavailable",  # No worker finished the answer. A later try may succeed.
    "generation_failed",
    "client_too_slow",
]


class ServiceError(Exception):
    """Ends one request. The message goes to the client, and may quote the conversation."""

    def __init__(self, code: FailureCode, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code: FailureCode = code
        self.param = param


class Begun(Struct, frozen=True):
    """A worker took the job. None is what a plain worker does not report."""

    worker_name: str
    truncated: bool | None = None
    debug: dict[str, Any] | None = None


class Finished(Struct, frozen=True):
    reason: FinishReason
    usage: Usage | None
    timings: Timings | None


Event = Begun | Token | Finished


class ServedModel(Struct, frozen=True):
    name: str
    created: int  # When its first worker joined, in Unix time.


class AffinityKey(Struct, frozen=True):
    """Jobs with one key share a prefix, which the worker that served the last may have cached."""

    key: str
    is_under_way: bool  # Otherwise the key may be a coincidence, such as a common greeting.


class WorkerStatus(Struct, frozen=True):
    name: str
    state: Literal["serving", "paused", "draining"]
    hardware: str
    slots: int
    running: int
    tokens_per_second: float
    first_token_ms: float | None  # The median of the latest answers, their wait included.


class ModelStatus(Struct, frozen=True):
    name: str
    queued: int
    first_token_ms: float | None
    workers: list[WorkerStatus]


class FleetStatus(Struct, frozen=True):
    ready: bool
    models: list[ModelStatus]  # Every known model, with or without workers.


class Service(Protocol):
    async def is_ready(self) -> bool:
        """Whether new jobs are welcome, even if they have to wait for a worker."""

    async def models(self) -> list[ServedModel]:
        """Those that have a worker now."""

    def knows(self, model: str) -> bool:
        """Whether a worker has offered it, so that its name is not just a client's invention."""

    async def status(self) -> FleetStatus:
        """For the status page."""

    def share(self) -> list[ModelStatus]:
        """This coordinator's own clients and workers, so that metrics add up over a fleet."""

    def run(
        self, model: str, job: Job, affinity: AffinityKey
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """Gives one Begun, any number of Tokens and one Finished, however many workers it takes.

        Entering and iterating raise ServiceError. Leaving early cancels the job. A wait for the
        next event may be cancelled and repeated, and loses nothing.
        """
