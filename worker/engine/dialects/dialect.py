"""What every kind of generation server has in common."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sseclient
from msgspec import Struct

from worker.engine import failures
from worker.protocol.job import Sampling
from worker.protocol.limits import Limit
from worker.protocol.to_coordinator import FinishReason, Logprob

# A route's JSON object; empty if there is no such route.
GetJson = Callable[[str], dict[str, Any]]
PostJson = Callable[[str, dict[str, Any]], dict[str, Any]]

SAMPLE_TEXT = "Which tokenizer counts 1234 naïve words?"


@dataclass(frozen=True)
class CompletionRequest:
    """One request to a generation server."""

    text: str
    ids: list[int] | None  # None where the server's tokenizer is not ours.
    sampling: Sampling  # `max_new_tokens` is set.
    top_logprobs: int | None = None
    json_schema: dict[str, Any] | None = None
    visible_tokens: Sequence[str] = ()  # Special tokens that the worker has to see.
    stop_tokens: Mapping[int, str] = field(default_factory=dict)  # For servers that hide them.
    eos_ids: Sequence[int] = ()
    ignore_eos: bool = False  # Where the server can.


class Chunk(Struct):
    """One event of a stream."""

    text: str = ""
    ids: Sequence[int] = ()
    tokens: int = 0
    log_prob: float | None = None
    logprobs: tuple[Logprob, ...] = ()
    finish: FinishReason | None = None
    total_tokens: int | None = None  # Where the server counts for us. It overrides `tokens`.


@dataclass(frozen=True)
class ServerInfo:
    """What a server says about itself."""

    model: str | None = None  # Where the weights came from.
    names: Sequence[str] = ()  # What a request may call the model.
    limit: Limit | None = None
    slots: int | None = None
    version: str = ""
    sample_ids: list[int] | None = None  # Its tokens for SAMPLE_TEXT.


def server_sent_events(body: Iterator[bytes]) -> Iterator[str]:
    beginning = next(body, b"")
    for event in sseclient.SSEClient(itertools.chain([beginning], body)).events():
        if event.event == "error":
            raise failures.from_event(event.data)
        yield event.data if event.event == "message" else ""
    if beginning.startswith(b"{"):  # JSON instead of a stream.
        raise failures.from_event(beginning.decode(errors="replace"))


@dataclass(frozen=True)
class Dialect:
    """One kind of server, and the table of what it can do."""

    name: str
    route: str
    describe: Callable[[GetJson], ServerInfo | None]  # None: the server is of another kind.
    body: Callable[[CompletionRequest, list[int] | str, str], dict[str, Any]]  # Prompt, model.
    parse: Callable[[str, CompletionRequest], Chunk]  # Raises ServerError or ValueError.

    lacks: frozenset[str]  # Fields of `Sampling`, "logprobs", "response_format".
    streams_ids: bool
    shows_special_tokens: bool
    events: Callable[[Iterator[bytes]], Iterator[str]] = server_sent_events  # Each is parsed.
    health_routes: Sequence[str] = ("/health", "/v1/models")  # The first that exists counts.
    # A text's ids, where the server can be asked. Prompts then go as ids, unless ours differ.
    tokenize: Callable[[PostJson, str], object] | None = None
    may_ignore_stop_tokens: bool = False
    always_batches: bool = False
    decodes_tokens_alone: bool = False
    drops_first_space: bool = False  # Of a SentencePiece answer, even where the space matters.
    keeps_connections: bool = True
    queues: bool = False  # Beyond its capacity, requests wait rather than fail.


def first_positive(*values: object) -> int | None:
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def unsigned(seed: int | None) -> int | None:
    return None if seed is None else seed % 2**64


def without_none(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def unless(value: float, neutral: float) -> float | None:
    """None for a value that is neutral once the server has rounded it to 32 bits."""
    return None if abs(value - neutral) < 1e-7 else value
