"""The shapes of answers. A field that has its default value is left out of the JSON."""

from typing import Any, Generic, Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType, field

Choice = TypeVar("Choice")
FinishReason = Literal["stop", "length", "tool_calls", "function_call"]


class FunctionCall(Struct):
    name: str
    arguments: str


class ToolCall(Struct, omit_defaults=True):
    id: str
    type: Literal["function"]
    function: FunctionCall
    index: int | None = None  # Only in a stream.


class AssistantMessage(Struct, omit_defaults=True):
    """A whole message, or in a stream what is added to it."""

    role: Literal["assistant"] | None = None
    content: str | UnsetType | None = UNSET
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: FunctionCall | None = None


class Alternative(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class ChatDelta(Struct):
    index: int
    delta: AssistantMessage
    logprobs: ChatLogprobs | None = None
    finish_reason: FinishReason | None = None


class ChatChoice(Struct):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class TextLogprobs(Struct):
    tokens: list[str] = []
    token_logprobs: list[float] = []
    top_logprobs: list[dict[str, float]] = []
    text_offset: list[int] = []


class TextChoice(Struct):
    index: int
    text: str
    logprobs: TextLogprobs | None = None
    finish_reason: FinishReason | None = None


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class AuxInfo(Struct):
    """Times are milliseconds since the request arrived."""

    cost_time: float
    first_token_cost_time: float | None
    wait_time: float
    input_len: int | None
    output_len: int | None


class Completion(Struct, Generic[Choice], omit_defaults=True):
    """A whole answer, or one chunk of a stream."""

    id: str
    object: str
    created: int
    model: str
    choices: list[Choice]
    usage: Usage | None = None
    truncated: bool | UnsetType | None = UNSET  # None: the worker does not say.
    debug_info: dict[str, Any] | None = None
    aux_info: AuxInfo | None = None


class ModelCard(Struct):
    id: str
    created: int
    object: Literal["model"] = "model"
    owned_by: str = "workers"


class ModelList(Struct):
    data: list[ModelCard]
    object: Literal["list"] = "list"
    # Other servers refuse unknown fields, so a client needs to know before it sends ours.
    extensions: list[str] = field(default_factory=lambda: ["truncate"])


class ErrorDetails(Struct):
    message: str
    type: str
    param: str | None
    code: str


class Error(Struct):
    error: ErrorDetails
