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


class Model(Struct, frozen=True):
    name: str
    created: int  # When its first worker joined, in Unix time.


class Service(Protocol):
    async def is_ready(self) -> bool:
        """Whether new jobs are welcome, even if they have to wait for a worker."""

    async def models(self) -> list[Model]:
        """Those that have a worker now."""

    def run(self, model: str, job: Job) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """Gives one Begun, any number of Tokens and one Finished, however many workers it takes.

        Entering and iterating raise ServiceError. Leaving early cancels the job.
        """
