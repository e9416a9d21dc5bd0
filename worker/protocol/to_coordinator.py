"""Frames from a worker.

Fields with defaults are left out of the JSON. Open-Assistant's coordinator ignores extra fields but
drops the link on an unknown frame, so it gets none of the frames that it lacks.
"""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from worker.protocol import codec
from worker.protocol.features import Features
from worker.protocol.job import ErrorCode, PromptStamp
from worker.protocol.job import FinishReason as FinishReason
from worker.protocol.to_worker import PROTOCOL, SafetyParameters

# Whether a model is ready, has to be loaded first, or may also have to push another one out.
Warmth = Literal["loaded", "cold", "evicts"]


class ModelConfig(Struct, frozen=True):
    """What a worker advertises. Open-Assistant's coordinator keys its queues by all four fields."""

    model_id: str
    max_input_length: int = 512
    max_total_length: int = 1024
    quantized: bool = False


class WorkerConfig(Struct):
    model_config: ModelConfig
    max_parallel_requests: int = 1


class Greeting(Struct, omit_defaults=True, kw_only=True):
    """What the first frame on a link has in every release."""

    name: str | None = None
    protocol: int | None = None  # None: Open-Assistant's.
    version: str = "0.1.0"  # The only release that names none.
    capabilities: list[str] = []  # Unless there are some, an end of that release hides its age.


class WorkerInfo(Greeting):
    """The first frame on a link."""

    config: WorkerConfig
    hardware_info: dict[str, Any]
    features: Features | None = None
    identity: str | None = None  # Random, and the same for as long as the process lives.
    session: str | None = None  # The one to go on with.
    offer: str = ""  # Tells apart the links of one process, which has one for each model.
    warmth: Warmth = "loaded"
    first_token_timeout: float = 0  # For so long it may say nothing of a job.


class WorkerFrame(Struct, tag_field="response_type", omit_defaults=True):
    pass


class Pong(WorkerFrame, tag="pong"):
    request_id: str | None = None
    metrics: dict[str, Any] | None = None


class Capacity(WorkerFrame, tag="capacity"):
    """How many requests the worker wants at once from now on. 0 pauses it."""

    slots: int
    draining: bool = False
    reason: str | None = None  # Why it is paused.
    features: Features | None = None
    warmth: Warmth = "loaded"


class Resumed(WorkerFrame, tag="resumed"):
    """All that a lost link had left undelivered has been sent again. These requests go on."""

    link_id: str
    request_ids: list[str]


class Started(WorkerFrame, tag="started"):
    """The job is valid and its prompt is built."""

    request_id: str
    prompt_tokens: int | None  # None, here and below: a plain worker does not say.
    truncated: bool | None = False
    debug: dict[str, Any] | None = None
    prompt: PromptStamp | None = None
    can_continue: bool = True  # Otherwise an interrupted answer can only start again.
    can_always_continue: bool = False  # From any token, so it is safe to interrupt on purpose.
    fragile_parts: tuple[str, ...] = ()  # Whatever those two say, it may be lost inside these.


class Progress(WorkerFrame, tag="progress"):
    """The server is at work: on the prompt, or on output that the worker holds back."""

    request_id: str
    is_reading: bool = False
    is_waiting: bool = False  # For its model's turn or load. So far, it can have harmed nothing.


class SafePrompt(WorkerFrame, tag="safe_prompt"):
    request_id: str
    safe_prompt: str
    safety_parameters: SafetyParameters
    safety_label: str
    safety_rots: str


class ToolCall(Struct, frozen=True):
    """A call, or more of one. Its pieces come in order, with nothing else between them.

    A call's first piece has its name, and no later one has, not even after a hand-over. It ends
    where anything else begins. Its `arguments`, joined, are a JSON object, unless the answer was
    cut or the model wrote a broken call: then they may be any text.
    """

    index: int  # Counts an answer's calls from 0, across hand-overs.
    name: str
    arguments: str


class Logprob(Struct, frozen=True, omit_defaults=True):
    token: str
    logprob: float | None  # None: the first token of an echoed prompt.
    top: list[tuple[str, float]] = []


class Token(WorkerFrame, tag="token"):
    """More of the answer: from one token, or from several (then `token_id` is -1)."""

    request_id: str
    text: str
    token_id: int
    log_prob: float | None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    raw: str | None = None  # The model's output since the last frame, where it is not `text`.
    tokens: int = 1  # How many tokens that output took.
    finish_reason: FinishReason | None = None  # The end released this frame; only the last is left.

    @property
    def output(self) -> str:
        return self.text if self.raw is None else self.raw

    @property
    def part(self) -> str:
        """Of the answer, at this frame's end."""
        if self.tool_calls:
            return "call"
        return "reasoning" if self.reasoning and not self.text else "text"


class Usage(Struct, frozen=True, omit_defaults=True):
    prompt_tokens: int
    completion_tokens: int  # Includes those of `job.resume`.
    cached_tokens: int | None = None  # Of the prompt, where the server says.
    reasoning_tokens: int = 0  # Of the completion.


class Timings(Struct, frozen=True):
    """Milliseconds since the request reached the worker."""

    wait_ms: float
    first_token_ms: float | None
    total_ms: float


class GeneratedText(WorkerFrame, tag="generated_text"):
    """Terminal. `text` is the `text` of this request's token frames, joined."""

    request_id: str
    text: str
    finish_reason: FinishReason
    metrics: dict[str, Any] | None = None
    used_plugin: dict[str, Any] | None = None
    usage: Usage | None = None
    timings: Timings | None = None
    stop: str | None = None  # With `job.report_stop`: which of the job's stops ended the answer.
    embeddings: list[bytes] | None = None  # One vector for each input, as little-endian float32.
    scores: list[float] | None = None  # One for each document.


class Error(WorkerFrame, tag="error"):
    """Terminal. `error` may quote the conversation, and `cause` never does."""

    request_id: str
    error: str
    code: ErrorCode = "failed"
    param: str | None = None
    cause: str | None = None
    retry_after: float = 0  # Seconds, if the server asked for them.
    metrics: dict[str, Any] | None = None
    tokens: int = 0  # That the server had written on this try, held back or not.

    @classmethod
    def found(cls, code: ErrorCode, cause: str) -> "Error":
        """By a coordinator, in words that quote nobody."""
        return cls("", cause, code, cause=cause)


Response = (
    Pong | Capacity | Resumed | Started | Progress | SafePrompt | Token | GeneratedText | Error
)

_MESSAGE: msgspec.json.Decoder[Response | list[Response]]
_MESSAGE = msgspec.json.Decoder(Response | list[Response])
_GREETING = msgspec.json.Decoder(Greeting)
_INFO = msgspec.json.Decoder(WorkerInfo)


def parse(data: bytes | str) -> list[Response]:
    """The frames in one websocket message, in order. Raises ValueError."""
    frames = codec.decode(data, _MESSAGE)
    return frames if isinstance(frames, list) else [frames]


def parse_info(data: bytes | str) -> Greeting:
    """A WorkerInfo, unless it is of another protocol. Raises ValueError."""
    greeting = codec.decode(data, _GREETING)
    is_plain = greeting.protocol is None and not greeting.capabilities
    return codec.decode(data, _INFO) if is_plain or greeting.protocol == PROTOCOL else greeting
