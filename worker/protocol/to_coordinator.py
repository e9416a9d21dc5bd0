"""Frames from a worker.

Fields with defaults are left out of the JSON. Open-Assistant's coordinator ignores extra fields but
drops the link on an unknown frame, so the frames that it lacks wait for an accepted capability.
"""

from enum import StrEnum
from typing import Any

import msgspec
from msgspec import Struct

from worker.protocol import codec
from worker.protocol.features import Features
from worker.protocol.job import ErrorCode, PromptStamp
from worker.protocol.job import FinishReason as FinishReason
from worker.protocol.to_worker import SafetyParameters


class Capability(StrEnum):
    JOB = "job"  # `job` frames, answered with `started` and the extra fields of `token`.
    CANCEL = "cancel"
    CAPACITY = "capacity"  # `capacity` frames and returned work: drain and pause.
    USAGE = "usage"  # `usage` and `timings` in `generated_text`.
    RESUME = "resume"  # `Job.resume`, and `raw` and `tokens` in `token`.
    FEATURES = "features"  # `Features`, `Job.dispatch`, declined work, `progress`, `retry`.
    BATCH = "batch"  # A websocket message may be an array of frames.


class ModelConfig(Struct, frozen=True):
    """What a worker advertises. Open-Assistant's coordinator keys its queues by all four fields."""

    model_id: str
    max_input_length: int = 512
    max_total_length: int = 1024
    quantized: bool = False


class WorkerConfig(Struct):
    model_config: ModelConfig
    max_parallel_requests: int = 1


class WorkerInfo(Struct, omit_defaults=True):
    """The first frame on a link."""

    config: WorkerConfig
    hardware_info: dict[str, Any]
    name: str | None = None
    capabilities: list[str] = []
    features: Features | None = None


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
    features: Features | None = None  # Where they have changed.


class Started(WorkerFrame, tag="started"):
    """The job is valid and its prompt is built."""

    request_id: str
    prompt_tokens: int
    truncated: bool = False
    debug: dict[str, Any] | None = None
    prompt: PromptStamp | None = None
    can_continue: bool = True  # Otherwise an interrupted answer can only start again.


class Progress(WorkerFrame, tag="progress"):
    """The server is generating, though the worker holds the output back."""

    request_id: str


class Retry(WorkerFrame, tag="retry"):
    """The job is on no server just now. So a link that breaks hides no death from the count."""

    request_id: str
    deaths: int  # So far.
    is_ready: bool = False  # It goes to a server as soon as the coordinator says `proceed`.


class SafePrompt(WorkerFrame, tag="safe_prompt"):
    request_id: str
    safe_prompt: str
    safety_parameters: SafetyParameters
    safety_label: str
    safety_rots: str


class ToolCall(Struct, frozen=True):
    """One whole call. `index` counts an answer's calls from 0, across hand-overs."""

    index: int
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


class Usage(Struct, frozen=True, omit_defaults=True):
    prompt_tokens: int
    completion_tokens: int  # Includes those of `Job.resume`.
    cached_tokens: int | None = None  # Of the prompt, where the server says.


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
    stop: str | None = None  # With `Job.report_stop`: which of the job's stops ended the answer.
    embeddings: list[bytes] | None = None  # One vector for each input, as little-endian float32.


class Error(WorkerFrame, tag="error"):
    """Terminal. Work that ended as `unavailable` or `returned` may go to another worker."""

    request_id: str
    error: str
    code: ErrorCode = "failed"
    param: str | None = None
    declined: bool = False  # This worker cannot do the job, but an unlike one may.
    deaths: int = 0  # Servers that died under the job since it last advanced, on any worker.
    furthest: int = 0  # The most tokens of any try, held back or not.
    metrics: dict[str, Any] | None = None


Response = Pong | Capacity | Started | Progress | Retry | SafePrompt | Token | GeneratedText | Error

_MESSAGE: msgspec.json.Decoder[Response | list[Response]]
_MESSAGE = msgspec.json.Decoder(Response | list[Response])
_INFO = msgspec.json.Decoder(WorkerInfo)


def parse(data: bytes | str) -> list[Response]:
    """The frames in one websocket message, in order. Raises ValueError."""
    frames = codec.decode(data, _MESSAGE)
    return frames if isinstance(frames, list) else [frames]


def parse_info(data: bytes | str) -> WorkerInfo:
    """Raises ValueError."""
    return codec.decode(data, _INFO)
