"""All that the API knows about workers: a job goes in, and events come out."""

import hashlib
import string
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import quote

from msgspec import Meta, Struct

from worker.protocol.features import Task
from worker.protocol.fingerprint import Fingerprint
from worker.protocol.to_coordinator import FinishReason, Started, Token, Usage, Warmth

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


def process_id(identity: str) -> str:
    """The identity itself is not shown, as it lets a worker take over a session."""
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


class Begun(Struct, frozen=True):
    """A worker took the job. None is what a plain worker does not report."""

    worker_name: str
    truncated: bool | None = None
    debug: dict[str, Any] | None = None
    prompt_tokens: int | None = None
    fallback: str | None = None  # The model that answers, if it is not the one that was asked.


class Finished(Struct, frozen=True):
    reason: FinishReason
    usage: Usage | None
    stop: str | None = None  # With `Job.report_stop`: which of the job's stops ended the answer.
    embeddings: list[bytes] | None = None  # One vector for each input, as little-endian float32.
    scores: list[float] | None = None  # One for each document.


Event = Begun | Token | Finished
# Called as each event arrives. It neither waits nor raises, nor calls back into the service.
JobListener = Callable[[Event | ServiceError], None]


class AffinityKey(Struct, frozen=True):
    """Jobs with one key share a prefix, which the worker that served the last may have cached."""

    key: str
    is_under_way: bool  # Otherwise the key may be a coincidence, such as a common greeting.


class Opening(Struct, frozen=True):
    """How an answer began. Whatever goes on from it needs the same prompt and the same model."""

    started: Started
    worker_name: str
    fingerprint: Fingerprint
    has_image_notes: bool = False  # In place of the images that tools returned.


class Written(NamedTuple):
    """An answer so far."""

    opening: Opening
    tokens: list[Token]


@dataclass(frozen=True, eq=False)
class JobOptions:
    """Who asks for a job, and how. All jobs of one request share one such object."""

    affinity: AffinityKey
    request_id: str | None = None
    trace_context: dict[str, str] = field(default_factory=dict)
    key_name: str = ""  # Of the client's key. Those with one name share one turn.
    priority: Priority = "normal"
    max_running: int | None = None  # Of the key's jobs, over all models and coordinators.
    cache_salt: str | None = None  # Only jobs with the same salt may share a prefix cache.
    is_streamed: bool = True  # Otherwise the client sees nothing before the end.
    on_placed: Callable[[str | None], None] = lambda worker: None  # Hears each, or None: it waits.
    # Hears each time that the answer begins from nothing. Earlier tokens then count no more.
    # With it, the listener hears each token at once, even of an answer that is not streamed.
    on_opening: Callable[[Opening], None] | None = None
    written: Written | None = None  # The job goes on from this, and its listener hears the rest.
    models: tuple[str, ...] = ()  # If it has fallbacks: the one that was asked, and then those.


class ServedModel(Struct, frozen=True):
    name: str
    created: int  # When it became known, in Unix time.
    context_length: int = 0  # The longest of any worker.
    features: frozenset[str] = frozenset()  # Of any worker, as protocol/features.py names them.
    task: Task = "generate"


def note(description: str) -> Meta:
    """For the OpenAPI document."""
    return Meta(description=description)


IsDrained = Annotated[bool, note("Whether an admin has drained it.")]
_Delay = Annotated[float | None, note("The latest answers' median, their wait included.")]
_KeyName = Annotated[str | None, note("Its key's name, unless that was wrong. Only for an admin.")]
_Address = Annotated[str | None, note("Where it connected from. Only for an admin.")]
_Process = Annotated[str, note("The same for all models of one worker process.")]
_Time = Annotated[float, note("When it happened, in Unix time.")]


class WorkerStatus(Struct, frozen=True):
    name: Annotated[str, note("Its `WORKER_NAME`.")]
    state: Annotated[Literal["serving", "paused", "draining"], note("Jobs go to those serving.")]
    hardware: Annotated[str, note("Its GPUs, as it reports them.")]
    slots: Annotated[int, note("The jobs that it takes at once.")]
    running: Annotated[int, note("The jobs that it has now.")]
    tokens_per_second: Annotated[float, note("Over the last 5 s.")]
    first_token_ms: _Delay
    reason: Annotated[str | None, note("Why it is paused.")] = None
    is_drained: IsDrained = False
    key_name: _KeyName = None
    address: _Address = None
    version: Annotated[str | None, note("Its release. Open-Assistant's workers name none.")] = None
    warmth: Annotated[Warmth, note("Its model is loaded, is cold, or `evicts` another.")] = "loaded"
    prompt_rate: Annotated[float | None, note("Uncached tokens read per second, alone.")] = None
    answer_rate: Annotated[float | None, note("Tokens/s of an answer that runs alone.")] = None
    can_continue: Annotated[bool, note("It is known to continue interrupted answers.")] = False
    process: _Process = ""
    connected_at: Annotated[float, note("When its session began, in Unix time.")] = 0


class ModelStatus(Struct, frozen=True):
    name: Annotated[str, note("The model's id.")]
    queued: Annotated[int, note("Jobs that wait for a worker.")]
    first_token_ms: _Delay
    workers: Annotated[list[WorkerStatus], note("Those that are connected.")]
    task: Annotated[Task | None, note("What it does, while it is served.")] = None


class AbsentWorker(Struct, frozen=True):
    """One that left lately and is not back, or that was refused."""

    time: _Time
    name: Annotated[str, note("Its name, or `unknown` if it was refused before it gave one.")]
    model: Annotated[str | None, note("The model that it offered, if it got that far.")]
    state: Annotated[Literal["left", "refused"], note("Whether it had been admitted.")]
    reason: Annotated[str, note("Why it is not here.")]
    key_name: _KeyName = None
    address: _Address = None
    process: _Process = ""


class FailedRequest(Struct, frozen=True):
    time: _Time
    request_id: Annotated[str, note("Its `X-Request-Id`.")]
    key_name: Annotated[str, note("The name of its key. Empty if the key was wrong.")]
    model: Annotated[str, note("The model's id. Empty if the body could not be read.")]
    worker_name: Annotated[str | None, note("The last worker that had it.")]
    code: Annotated[str, note("The code of the error that its client got.")]
    cause: Annotated[str, note("What went wrong. It never quotes the conversation.")]


class FleetStatus(Struct, frozen=True):
    ready: bool
    models: list[ModelStatus]  # Every known model, with or without workers.
    absent_workers: list[AbsentWorker] = []  # The newest first.
    failures: list[FailedRequest] = []  # Of every key, the newest first.
