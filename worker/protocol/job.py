"""The one kind of work that the pipeline knows, and the ways in which it fails."""

import math
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

Role = Literal["system", "user", "assistant", "tool"]
FinishReason = Literal["length", "eos_token", "stop_sequence"]

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 20
MAX_DEPTH = 64

ErrorCode = Literal[
    "invalid_request",  # The request's fault: no worker would do better.
    "context_length_exceeded",
    "failed",  # Not the request's fault, but another try would be wrong or useless.
    "unavailable",  # This worker's trouble: another may finish the answer.
    "returned",  # Handed back untouched.
    "cancelled",
]


class JobError(Exception):
    """Ends one request. The message goes to the client, and may quote the conversation."""

    def __init__(self, code: ErrorCode, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code: ErrorCode = code
        self.param = param


def invalid(param: str, problem: str) -> JobError:
    return JobError("invalid_request", f"{param} {problem}", param)


def require_shallow(param: str, value: object) -> None:
    """For free-form JSON, which a worker could not read if it were nested without end."""
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [
            child
            for item in containers
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    raise invalid(param, f"is nested more than {MAX_DEPTH} levels deep")


class Message(Struct, frozen=True, omit_defaults=True):
    role: Role
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None  # In OpenAI's shape.
    tool_call_id: str | None = None


class Sampling(Struct, frozen=True, omit_defaults=True):
    """Every default is neutral, whatever a generation server's own defaults are."""

    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0
    top_p: float = 1.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    max_new_tokens: int = 0  # 0 is all that the context leaves.

    def validate(self) -> None:
        """Raise JobError naming the first impossible value."""
        for name, (is_possible, expected) in _SAMPLING_RANGES.items():
            value = getattr(self, name)
            if value is not None and not is_possible(value):
                raise invalid(name, f"must be {expected}, not {value}")


_SAMPLING_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "temperature": (lambda value: 0 <= value < math.inf, "0 or more"),
    "top_k": (lambda value: value >= 0, "0 or more"),
    "top_p": (lambda value: 0 <= value <= 1, "between 0 and 1"),
    "typical_p": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "repetition_penalty": (lambda value: 0 < value < math.inf, "above 0"),
    "presence_penalty": (lambda value: -2 <= value <= 2, "between -2 and 2"),
    "frequency_penalty": (lambda value: -2 <= value <= 2, "between -2 and 2"),
    "seed": (lambda value: -(2**63) <= value < 2**64, "a 64-bit integer"),
    "max_new_tokens": (lambda value: value >= 0, "0 or more"),
}


class Resume(Struct, frozen=True):
    """What another worker had generated: the sums of `raw` and `tokens` over its token frames."""

    raw: str
    tokens: int
    finish_reason: FinishReason | None = None  # If a token frame had one.


class Job(Struct, frozen=True, omit_defaults=True):
    messages: list[Message] = []
    prompt: str | None = None  # A raw completion, instead of `messages`.
    partial: bool = False  # The last message is the start of the answer.
    sampling: Sampling = Sampling()
    stop: list[str] = []  # Added to the model's stops.
    truncate: bool = True  # Otherwise an overlong prompt is an error.
    best_effort: bool = False  # Sampling that the server lacks is left out, not an error.
    split_reasoning: bool = True
    safety_level: int = 0
    top_logprobs: int | None = None  # None: no log probabilities; 0: the chosen token's only.
    json_schema: dict[str, Any] | None = None
    tools: list[dict[str, Any]] = []  # In OpenAI's shape.
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # With "required": the tool to call.
    max_thinking_tokens: int | None = None
    template_kwargs: dict[str, Any] = {}
    user_template: str | None = None
    debug: bool = False  # Describe the prompt in the `started` frame.
    render_only: bool = False  # Finish after the `started` frame.
    resume: Resume | None = None

    def validate(self) -> None:
        """Raise JobError if no worker could run this job."""
        self.sampling.validate()
        if self.prompt == "":
            raise invalid("prompt", "must not be empty")
        if self.prompt is None and len(self.messages) <= self.partial:
            raise invalid("messages", "must hold a message to answer")
        if self.partial and (not self.messages or self.messages[-1].role != "assistant"):
            raise invalid("partial", "is only for a last message by the assistant")
        if len(self.stop) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in self.stop):
            raise invalid("stop", f"takes {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters")
        if not 0 <= (self.top_logprobs or 0) <= MAX_TOP_LOGPROBS:
            raise invalid("top_logprobs", f"must be between 0 and {MAX_TOP_LOGPROBS}")
        if (self.max_thinking_tokens or 0) < 0:
            raise invalid("max_thinking_tokens", "must be 0 or more")
