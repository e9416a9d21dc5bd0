"""The shapes of chat and text completions, whole and streamed."""

from typing import Any, Generic, Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType

ChoiceT = TypeVar("ChoiceT")
ChoiceFinishReason = Literal["stop", "length", "tool_calls", "function_call"]


class FunctionCall(Struct):
    name: str
    arguments: str


class ChatToolCall(Struct, omit_defaults=True):
    id: str
    type: Literal["function"]
    function: FunctionCall
    index: int | None = None  # Only in a stream.


class AssistantMessage(Struct, omit_defaults=True):
    """A whole message, or in a stream what is added to it."""

    role: Literal["assistant"] | None = None
    content: str | UnsetType | None = UNSET
    reasoning_content: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    function_call: FunctionCall | None = None


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class ChatDelta(Struct):
    index: int
    delta: AssistantMessage
    logprobs: ChatLogprobs | None = None
    finish_reason: ChoiceFinishReason | None = None


class ChatChoice(Struct):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: ChoiceFinishReason | None


class TextLogprobs(Struct):
    tokens: list[str] = []
    token_logprobs: list[float] = []
    top_logprobs: list[dict[str, float]] = []
    text_offset: list[int] = []


class TextChoice(Struct):
    index: int
    text: str
    logprobs: TextLogprobs | None = None
    finish_reason: ChoiceFinishReason | None = None


class CompletionUsage(Struct):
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


class CompletionBody(Struct, Generic[ChoiceT], omit_defaults=True):
    """A whole completion, or one chunk of a stream. Fields at their defaults are left out."""

    id: str
    object: str
    created: int
    model: str
    choices: list[ChoiceT]
    usage: CompletionUsage | None = None
    truncated: bool | UnsetType | None = UNSET  # None: the worker does not say.
    debug_info: dict[str, Any] | None = None
    aux_info: AuxInfo | None = None
