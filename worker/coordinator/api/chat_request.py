"""The body of a chat completion request, as a job. Nothing that changes an answer is dropped."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from worker.protocol import codec
from worker.protocol.job import Job, JobError, Message, Sampling, invalid

S = TypeVar("S", bound=Struct)

SAFETY_LEVEL = 1

_OBJECT = msgspec.json.Decoder(dict[str, Any])
_NO_EFFECT = {
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Unsupported fields pass with these values, which ask for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "annotations": [[]],
    "logit_bias": [{}],
    "logprobs": [False],
    "modalities": [["text"]],
    "n": [1],
    "response_format": [{"type": "text"}],
    "tool_calls": [[]],
    "tool_choice": ["auto", "none"],
    "tools": [[]],
    "top_logprobs": [0],
}


class TextPart(Struct):
    type: Literal["text"]
    text: str


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    reasoning_content: str | None = None

    def to_message(self) -> Message:
        content = self.content
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        role = "system" if self.role == "developer" else self.role
        return Message(role, text, reasoning_content=self.reasoning_content)


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = False


class ChatRequest(Struct):
    model: str
    messages: list[dict[str, Any]]
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    max_tokens: Annotated[int, Meta(gt=0)] | None = None
    max_completion_tokens: Annotated[int, Meta(gt=0)] | None = None
    stop: str | list[str] = []
    truncate: bool = False

    def to_job(self) -> Job:
        """Raises JobError."""
        messages = [
            _convert(message, ChatMessage, f"messages[{index}].").to_message()
            for index, message in enumerate(self.messages)
        ]
        sampling = Sampling(
            temperature=self.temperature,
            top_k=0 if self.top_k == -1 else self.top_k,  # vLLM's clients say -1 for "off".
            top_p=self.top_p,
            typical_p=self.typical_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=self.seed,
            max_new_tokens=self.max_completion_tokens or self.max_tokens or 0,
        )
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        job = Job(
            messages,
            sampling=sampling,
            stop=[stop for stop in stops if stop],
            truncate=self.truncate,
            safety_level=SAFETY_LEVEL,
        )
        job.validate()
        return job


def parse(body: bytes) -> ChatRequest:
    """Raises JobError."""
    try:
        fields = codec.decode(body, _OBJECT)
    except ValueError as error:
        raise JobError("invalid_request", f"The body must be a JSON object: {error}") from None
    return _convert(fields, ChatRequest)


def _convert(fields: dict[str, Any], shape: type[S], prefix: str = "") -> S:
    given = {name: value for name, value in fields.items() if value is not None}
    for name, value in given.items():
        is_known = name in shape.__struct_fields__ or name in _NO_EFFECT
        if not (is_known or value in _NEUTRAL.get(name, ())):
            raise invalid(prefix + name[:100], "is not supported")
    try:
        return msgspec.convert(given, shape)
    except msgspec.ValidationError as error:
        problem, at, path = str(error).rpartition(" - at `$.")
        if not at:  # A missing field, named at the end.
            raise invalid(prefix + path.split("`")[-2], "is required") from None
        raise invalid(prefix + path.rstrip("`"), f"is not valid: {problem}") from None
