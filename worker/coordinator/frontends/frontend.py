"""What the HTTP server needs from a client API. A frontend does no I/O and never waits."""

import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from msgspec import structs

from worker.coordinator.service import AffinityKey, Event
from worker.protocol import codec
from worker.protocol.job import Job
from worker.protocol.to_coordinator import Usage

SAFETY_LEVEL = 1  # Of every client's jobs.

ChunkT = TypeVar("ChunkT")
EventT = TypeVar("EventT", bound=Event)


class Problem(NamedTuple):
    """Why a request failed, in no API's shape yet."""

    status: int
    code: str
    message: str
    param: str | None = None
    retry_after: int | None = None  # Seconds, where they are known.


class ParseOptions(NamedTuple):
    """What the operator chose about the reading of requests."""

    truncate: bool = False  # For a request that does not say.
    ignored_fields: frozenset[str] = frozenset()  # Dropped where they would be refused.


@dataclass
class RequestStats:
    """What is known of one request so far. The HTTP server fills it in, and a writer reads it."""

    model: str = ""
    wait_ms: float = 0.0  # Until a worker took the first job.
    first_token_ms: float | None = None
    is_finished: bool = False  # Every job is.
    usage: Usage | None = None  # Of all jobs, once they are finished, if every worker reports it.
    arrived_at: float = field(default_factory=time.monotonic)

    def elapsed_ms(self) -> float:
        return round(1000 * (time.monotonic() - self.arrived_at), 1)


class ResponseWriter(Protocol[ChunkT]):
    """Turns the events of one request's jobs into the chunks of its API's stream."""

    def write(self, index: int, event: Event, stats: RequestStats) -> list[ChunkT]:
        """The first event is job 0's Begun. `stats` already includes `event`."""

    def fail(self, problem: Problem) -> object:
        """The last chunk of a stream that broke off."""

    def fold(self, chunks: list[ChunkT]) -> object:
        """The whole response. It is made of the stream's chunks, so the two cannot differ.

        Its tokens were written as TokenLog replays them. It may hold arrays of lazy_json.py.
        """


@dataclass(frozen=True)
class OneEventWriter(Generic[EventT]):
    """The ResponseWriter of one job, whose whole response is made from one of its events."""

    kind: type[EventT]
    make: Callable[[EventT], object]

    def write(self, index: int, event: Event, stats: RequestStats) -> list[object]:
        return [self.make(event)] if isinstance(event, self.kind) else []

    def fail(self, problem: Problem) -> object:
        raise NotImplementedError("Such a response is never streamed")

    def fold(self, chunks: list[object]) -> object:
        return chunks[0]


@dataclass(frozen=True)
class ParsedRequest:
    """A valid request: the jobs to run side by side, and the writer of their response."""

    model: str | None  # None: the only one.
    jobs: Sequence[Job]
    affinity: AffinityKey
    writer: ResponseWriter[Any]
    stream: bool = False
    jobs_per_prompt: int = 1  # So many jobs in a row share a prompt, which usage counts once.
    is_low_priority: bool = False  # Otherwise the request has its key's priority.
    cache_salt: str | None = None  # The client's own.
    keep_alive: Callable[[], list[Any]] | None = None  # Chunks, in place of the frontend's bytes.

    def render_only(self, writer: ResponseWriter[Any]) -> "ParsedRequest":
        """The same request as one job, which ends when its prompt is built."""
        job = structs.replace(self.jobs[0], render_only=True)
        return replace(self, jobs=[job], writer=writer, stream=False, jobs_per_prompt=1)


@dataclass(frozen=True)
class Frontend:
    """How one kind of request is read, and how its API frames streams and errors."""

    # Raises JobError. None if that needs the store, and so a route of its own.
    parse: Callable[[bytes, ParseOptions], ParsedRequest] | None
    encode_event: Callable[[Any], bytes]  # A chunk as a server-sent event.
    keep_alive: bytes
    end_of_stream: bytes  # Left out after an error.
    error_body: Callable[[Problem], object]
    error_type: type  # What `error_body` gives.
    streamed_errors: tuple[str, ...] = ()  # Codes that a stream gets as an event, never a status.


def affinity_key(identity: object, is_under_way: bool) -> AffinityKey:
    """`identity` is the client's name for the conversation, or else its opening."""
    digest = hashlib.blake2b(codec.encode(identity), digest_size=16)
    return AffinityKey(digest.hexdigest(), is_under_way)
