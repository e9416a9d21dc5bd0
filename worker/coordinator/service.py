"""All that the API knows about workers: a job goes in, and events come out."""

import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, Protocol
from urllib.parse import quote

from msgspec import Struct

from worker.protocol.features import Task
from worker.protocol.job import Job
from worker.protocol.to_coordinator import FinishReason, Timings, Token, Usage

Priority = Literal["low", "normal", "high"]

FailureCode = Literal[
    "invalid_request",
    "context_length_exceeded",
    "model_not_found",
    "queue_full",
    "unavailable",  # No worker finished the answer. A later try may succeed.
    "generation_failed",
    "crashes_servers",  # Servers kept dying under it, so nobody should send it again.
    "client_too_slow",
]

_CAUSES: dict[FailureCode, str] = {
    "invalid_request": "The request was refused.",
    "context_length_exceeded": "The request does not fit the model's context.",
    "model_not_found": "The model is unknown.",
    "queue_full": "The queue was full.",
    "unavailable": "No worker finished the answer.",
    "generation_failed": "The generation failed. The worker's log has the details.",
    "crashes_servers": "Servers kept dying under the request, so it was stopped.",
    "client_too_slow": "The client fell too far behind the answer.",
}


class ServiceError(Exception):
    """Ends one request. The message goes to its client, and may quote the conversation.

    `cause` never does, so it can be logged and shown to others.
    """

    def __init__(
        self,
        code: FailureCode,
        message: str,
        param: str | None = None,
        worker_name: str | None = None,
        cause: str | None = None,
    ) -> None:
        super().__init__(message)
        self.code: FailureCode = code
        self.param = param
        self.worker_name = worker_name  # The last that had the job, if any did.
        self.cause = cause or _CAUSES[code]


def plain_error(code: FailureCode, message: str, worker_name: str | None = None) -> ServiceError:
    """For a message that quotes neither the client nor a worker, and so is its own cause."""
    return ServiceError(code, message, worker_name=worker_name, cause=message)


def header_safe(worker_name: str) -> str:
    """The name with all but visible ASCII percent-encoded, as it also goes into a URL."""
    return quote(worker_name, safe=string.punctuation)


class Begun(Struct, frozen=True):
    """A worker took the job. None is what a plain worker does not report."""

    worker_name: str
    truncated: bool | None = None
    debug: dict[str, Any] | None = None
    prompt_tokens: int | None = None


class Finished(Struct, frozen=True):
    reason: FinishReason
    usage: Usage | None
    timings: Timings | None
    stop: str | None = None  # With `Job.report_stop`: which of the job's stops ended the answer.
    embeddings: list[bytes] | None = None  # One vector for each input, as little-endian float32.


Event = Begun | Token | Finished
# Called as each event arrives. It neither waits nor raises, nor calls back into the service.
JobListener = Callable[[Event | ServiceError], None]


class AffinityKey(Struct, frozen=True):
    """Jobs with one key share a prefix, which the worker that served the last may have cached."""

    key: str
    is_under_way: bool  # Otherwise the key may be a coincidence, such as a common greeting.


@dataclass(frozen=True, eq=False)
class JobOptions:
    """Who asks for a job, and how. All jobs of one request share one such object."""

    affinity: AffinityKey
    request_id: str | None = None
    key_name: str = ""  # Of the client's key. Those with one name share one turn.
    priority: Priority = "normal"
    max_running: int | None = None  # Of the key's jobs, over all models and coordinators.
    cache_salt: str | None = None  # Only jobs with the same salt may share a prefix cache.
    is_streamed: bool = True  # Otherwise the client sees nothing before the end.
    on_placed: Callable[[str | None], None] | None = None  # Hears each worker, or None: it waits.


class ServedModel(Struct, frozen=True):
    name: str
    created: int  # When it became known, in Unix time.
    context_length: int = 0  # The longest of any worker.
    features: frozenset[str] = frozenset()  # Of any worker, as protocol/features.py names them.
    task: Task = "generate"


class WorkerStatus(Struct, frozen=True):
    name: str
    state: Literal["serving", "paused", "draining"]
    hardware: str
    slots: int
    running: int
    tokens_per_second: float
    first_token_ms: float | None  # The median of the latest answers, their wait included.
    reason: str | None = None  # Why it is paused.
    is_drained: bool = False  # By an admin. Its state is then "draining".
    key_name: str | None = None
    address: str | None = None
    version: str | None = None  # Its release. Open-Assistant's workers name none.


class ModelStatus(Struct, frozen=True):
    name: str
    queued: int
    first_token_ms: float | None
    workers: list[WorkerStatus]


class AbsentWorker(Struct, frozen=True):
    """One that left lately and is not back, or that was refused."""

    time: float  # Unix time.
    name: str
    model: str | None
    state: Literal["left", "refused"]
    reason: str
    key_name: str | None = None  # None if its key was wrong.
    address: str | None = None


class FailedRequest(Struct, frozen=True):
    """It holds no conversation text."""

    time: float  # Unix time.
    request_id: str
    key_name: str
    model: str
    worker_name: str | None
    code: str
    cause: str


class FleetStatus(Struct, frozen=True):
    ready: bool
    models: list[ModelStatus]  # Every known model, with or without workers.
    absent_workers: list[AbsentWorker] = []  # The newest first.
    failures: list[FailedRequest] = []  # Of every key, the newest first.


class Service(Protocol):
    """The fleet as the API sees it, whether one coordinator serves it or many."""

    async def is_ready(self) -> bool:
        """Whether new jobs are welcome, even if they have to wait for a worker."""

    async def models(self) -> list[ServedModel]:
        """Those that have a worker now."""

    def knows(self, model: str) -> bool:
        """Whether it is declared or a worker has offered it, and so no client's invention."""

    def declare(self, models: Iterable[str]) -> None:
        """These are known even without a worker. It replaces the last declaration."""

    async def status(self) -> FleetStatus:
        """For the status page."""

    def share(self) -> list[ModelStatus]:
        """This coordinator's own clients and workers, so that metrics add up over a fleet."""

    def report_absence(self, absence: AbsentWorker) -> None:
        """Put it into the status of every coordinator."""

    def report_failure(self, failure: FailedRequest) -> None:
        """Put it into the status of every coordinator."""

    async def set_drained(self, worker_name: str, is_drained: bool) -> bool:
        """Give the workers of that name no new jobs, or give them jobs again.

        Returns whether the name is known. Raises ServiceError.
        """

    async def submit(
        self, model: str, job: Job, options: JobOptions, listener: JobListener, is_repeat: bool
    ) -> Callable[[], None]:
        """Start a job, or raise ServiceError.

        The listener hears one Begun, any number of Tokens and one Finished, however many workers
        it takes, unless an error ends that early. The caller owes one call of the result, which
        withdraws the job and cancels it if it still runs.

        `is_repeat`: it is another choice for the prompt of the last job with these options.
        """
