"""What every kind of generation server has in common."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

import sseclient
from msgspec import Struct

from worker.engine import failures
from worker.protocol.fingerprint import Fingerprint
from worker.protocol.job import EmbedJob, GenerateJob, Image, JobError, Message, RerankJob, Sampling
from worker.protocol.limits import Limit
from worker.protocol.to_coordinator import FinishReason, Logprob

Json = dict[str, Any]
Ask = Callable[[str, Json], Json]  # Posts a body to a route, and adds the model's name.
Part = Literal["text", "reasoning"]  # Of an answer.
Way = Literal["prefill", "completion"]  # To continue one: see lanes/continuation.py.
Events = Callable[[Iterator[bytes]], Iterator[str]]

PENALTIES = frozenset({"repetition_penalty", "presence_penalty", "frequency_penalty"})
SAMPLE_TEXT = "Which tokenizer counts 1234 naïve words?"


@dataclass(frozen=True)
class CompletionRequest:
    """A prompt that the worker has built, for the server to continue."""

    text: str
    ids: list[int] | None  # None where the server's tokenizer is not ours.
    sampling: Sampling  # `max_new_tokens` is set. It is 0 only for an `echo` without an answer.
    top_logprobs: int | None = None
    json_schema: Json | None = None
    visible_tokens: Sequence[str] = ()  # Special tokens that the worker has to see.
    stop_tokens: Mapping[int, str] = field(default_factory=dict)  # For servers that hide them.
    eos_ids: Sequence[int] = ()
    echo: bool = False  # Give the prompt's log probabilities. It takes `ids` and `top_logprobs`.
    is_from_ids: bool = False  # The client sent `ids`, so `text` must not stand in for them.
    decode: Callable[[Sequence[int]], str] | None = None  # For servers that name tokens by id.
    has_vision: bool | None = None  # By the model's config.json, if it has one.
    chat_defaults: Json = field(default_factory=dict)  # For a chat: the model's own sampling.
    cache_salt: str | None = None
    images: Sequence[Image] = ()  # The server rendered `text`, and marked their places in it.


class CallDelta(Struct, frozen=True):
    """A part of a tool call. Parts with the same `index` belong together; None stands alone."""

    index: int | None
    name: str
    arguments: str


class Chunk(Struct):
    """One event of a stream."""

    text: str = ""
    ids: Sequence[int] = ()
    tokens: int = 0
    log_prob: float | None = None
    logprobs: tuple[Logprob, ...] = ()
    finish: FinishReason | None = None
    total_tokens: int | None = None  # Where the server counts for us. It overrides `tokens`.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    prompt_logprobs: tuple[Logprob, ...] = ()  # With `echo`: in the first chunk, which has no text.
    reasoning: str = ""  # Only a chat route tells reasoning and calls from text.
    calls: Sequence[CallDelta] = ()
    is_reading: bool = False  # It only says that the server has got further in the prompt.
    ends_in_call: bool = False  # So says the server, whether or not it has shown the call.


class Vectors(NamedTuple):
    """One vector of little-endian float32 for each input, in order."""

    vectors: list[bytes]
    prompt_tokens: int | None


class Scores(NamedTuple):
    """One for each document, in order."""

    scores: list[float]
    prompt_tokens: int | None


class Identity(NamedTuple):
    """What a server serves. Two that are equal give the same answers."""

    name: str | None
    weights: str | None
    sample_ids: list[int] | None

    def __str__(self) -> str:
        weights = "" if self.weights in (None, self.name) else f"weights {self.weights}"
        tokens = f"sample tokens {self.sample_ids}" if self.sample_ids else ""
        return ", ".join(filter(None, [self.name, weights, tokens])) or "an unnamed model"


class Preset(NamedTuple):
    """What the operator made part of the model, as in a Modelfile, and a request could bypass."""

    system: str = ""  # For a chat that does not begin with its own.
    messages: Sequence[Message] = ()  # Before every chat's.
    max_new_tokens: int = 0


@dataclass(frozen=True)
class ServerInfo:
    """What a server says about itself, and about the model that we ask for."""

    model: str | None = None  # Where the weights came from.
    names: Sequence[str] = ()  # What a request may call the model.
    name: str | None = None  # What our requests call it, where the server goes by names.
    weights: str | None = None  # Changes when they do.
    is_adapter: bool = False  # Our requests get an adapter, and `model` is its base.
    is_cold: bool = False  # This is what it says of a model that it has not been asked to load.
    limit: Limit | None = None
    slots: int | None = None
    version: str = ""
    launch: Sequence[str] = ()  # How a router started the model. It differs with each start.
    sample_ids: list[int] | None = None  # Its tokens for SAMPLE_TEXT.
    fingerprint: Fingerprint = field(default_factory=Fingerprint)  # What it says of the weights.
    has_vision: bool | None = None  # None, here and below: it does not say.
    embeds: bool | None = None
    reranks: bool | None = None
    thinks: bool | None = None
    preset: Preset = field(default_factory=Preset)
    has_chat_defaults: bool = False  # Only its chat route reads generation_config.json.
    cuts_prompts: bool = False  # One that is too long, without a word.
    hides_special_tokens: bool = False  # In this release, though its dialect shows them.
    lacks: frozenset[str] = frozenset()  # With this model, beyond what its dialect always lacks.
    chat_lacks: frozenset[str] = frozenset()  # The same, on its chat route alone.

    @property
    def identity(self) -> Identity:
        return Identity(self.name, self.weights, self.sample_ids)

    def with_vision(self, has_vision: bool | None) -> "ServerInfo":
        """The model's config.json counts where the server does not say."""
        return replace(self, has_vision=has_vision) if self.has_vision is None else self


class Inquiry(Protocol):
    """How a dialect asks a server about itself. A route that does not exist gives {}."""

    wanted_length: int | None  # MAX_TOTAL_LENGTH, for a server that is told its context.
    known: ServerInfo  # From the last health check. What still holds need not be asked again.
    may_load: bool  # Otherwise, ask nothing that would load the model.

    def get(self, route: str, *, loads_model: bool = False) -> Json: ...

    def post(self, route: str, body: Json, *, loads_model: bool = False) -> Json: ...

    def choose(self, names: Sequence[str]) -> str | None:
        """What to call the model on a server that lists these."""


def server_sent_events(body: Iterator[bytes]) -> Iterator[str]:
    beginning = next(body, b"")
    if beginning.startswith(b"{"):  # JSON instead of a stream: an error, or the whole answer.
        yield b"".join([beginning, *body]).decode(errors="replace")
        return
    for event in sseclient.SSEClient(itertools.chain([beginning], body)).events():
        if event.event == "error":
            raise failures.from_event(event.data)
        yield event.data if event.event == "message" else ""


@dataclass(frozen=True)
class ChatRoute:
    """Where the server takes a conversation, renders it and parses the output itself."""

    path: str
    body: Callable[[GenerateJob, str, ServerInfo], Json]  # The str is the model's name.
    parse: Callable[[str, GenerateJob], Chunk]
    lacks: frozenset[str]
    refuses_unseen_images: bool = False  # Others ignore them, if the model has no vision.
    uses_models_template: bool = False  # Others may have been started with another.
    keeps_trailing_space: bool = False  # Of a last message that it continues.
    render: Callable[[Ask, Json], str] | None = None  # For a server that has no `tokenizer`.


@dataclass(frozen=True)
class EmbeddingRoute:
    path: str
    body: Callable[[EmbedJob, str, ServerInfo], Json]  # Raises JobError.
    parse: Callable[[str], Vectors]
    excludes_generation: bool = False  # A server on which it answers cannot generate.


@dataclass(frozen=True)
class RerankRoute:
    path: str
    body: Callable[[RerankJob, str, ServerInfo], Json]
    parse: Callable[[str], Scores]
    excludes_embedding: bool = False  # Others also rank with a model that embeds, by cosine.


@dataclass(frozen=True)
class TokenizerRoutes:
    """The server's own tokenizer and template. Each may raise KeyError for a strange reply."""

    encode: Callable[[Ask, str, bool], list[int]]  # The bool adds what a prompt gets, such as BOS.
    decode: Callable[[Ask, list[int]], str]
    render: Callable[[Ask, Json], list[int]]  # The prompt that this body of a chat would get.


@dataclass(frozen=True)
class Dialect:
    """One kind of server, and the table of what it can do.

    Each `parse` raises ServerError or ValueError. Each `lacks` names features of
    protocol/features.py.
    """

    name: str
    route: str  # Where it continues a prompt.
    describe: Callable[[Inquiry], ServerInfo | None]  # None: the server is of another kind.
    body: Callable[[CompletionRequest, str, ServerInfo], Json]
    parse: Callable[[str, CompletionRequest], Chunk]

    lacks: frozenset[str]
    streams_ids: bool
    shows_special_tokens: bool
    chat: ChatRoute | None = None
    embeddings: EmbeddingRoute | None = None
    rerank: RerankRoute | None = None
    tokenizer: TokenizerRoutes | None = None
    events: Events = server_sent_events  # Each is parsed.
    health_routes: Sequence[str] = ("/health", "/v1/models")  # The first that exists counts.
    health_seconds: float = 10
    # SAMPLE_TEXT's ids, where the server can be asked.
    tokenize: Callable[[Inquiry, ServerInfo], object] | None = None
    # Features that only a trial shows it to lack. The str is the model's name.
    find_lacks: Callable[[Inquiry, str], frozenset[str]] | None = None
    # Why it cannot enforce this JSON schema.
    schema_problem: Callable[[Json], str | None] = lambda schema: None
    # Mends an error that it labels wrongly. The bool says whether the answer had begun.
    correct_error: Callable[[failures.ServerError, bool], failures.ServerError | JobError] = (
        lambda error, has_begun: error
    )
    grammar_restarts_after: int | None = None  # Tokens of one request.
    completes_with_images: bool = False
    may_ignore_stop_tokens: bool = False
    may_hide_output: bool = False  # It may take calls and reasoning out of a completion's text.
    alters_plain_requests: bool = False  # Its OpenAI routes answer, but wrongly.
    takes_cache_salt: bool = False
    may_ignore_cache_salt: bool = False
    usual_slots: int = 1  # For a server that does not report its own.
    decodes_tokens_alone: bool = False
    drops_first_space: bool = False  # Of a SentencePiece answer, even where the space matters.
    keeps_connections: bool = True
    hang_up_delay: float = 0  # Seconds that a connection stays open after its reader has left.
    queues: bool = False  # Beyond its capacity, requests wait rather than fail.


def refusals_matching(pattern: str) -> Callable[[failures.ServerError, bool], failures.ServerError]:
    """A `correct_error` for a server that answers some faults of the request with 500."""

    def correct(error: failures.ServerError, has_begun: bool) -> failures.ServerError:
        if re.search(pattern, str(error)):
            error.kind = failures.Kind.REFUSAL
        return error

    return correct


def tokens_left(request: CompletionRequest, info: ServerInfo, reserved: int) -> int:
    """The request's `max_new_tokens`, on a server that counts more input than we do."""
    wanted = request.sampling.max_new_tokens
    if info.limit and request.ids:
        room = info.limit.total - len(request.ids)
        wanted = min(wanted, room - min(reserved, room // 2))
    return max(1, wanted)


def first_positive(*values: object) -> int | None:
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def limit_of(*lengths: object) -> Limit | None:
    """By the first of these that is a length."""
    return Limit(total) if (total := first_positive(*lengths)) else None


def unsigned(seed: int | None) -> int | None:
    return None if seed is None else seed % 2**64


def seed_of_32_bits(seed: int | None) -> int | None:
    """The highest value would ask for a random seed."""
    return None if seed is None else seed % 2**32 % (2**32 - 1)


def penalty_window(sampling: Sampling, info: ServerInfo) -> int | None:
    """A penalty that was asked for covers the whole context, not only the last few tokens."""
    return info.limit.total if info.limit and sampling.effective & PENALTIES else None


def without_none(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def unless(value: float | None, neutral: float) -> float | None:
    """None for a value that is neutral once the server has rounded it to 32 bits."""
    return None if value is None or abs(value - neutral) < 1e-7 else value
