"""A response, and the events of its stream."""

from typing import Annotated, Any, Literal

from msgspec import Struct

from worker.coordinator.frontends.fields import Object, note
from worker.coordinator.frontends.openai_common import ErrorObject

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(Struct, tag="output_text"):
    text: str
    annotations: Annotated[list[Object], note("Always empty.")] = []


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class OutputMessage(Struct, tag="message"):
    id: str
    status: ItemStatus
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class OutputReasoning(Struct, tag="reasoning"):
    id: str
    status: ItemStatus
    content: list[ReasoningText]
    summary: Annotated[list[Object], note("Always empty: `content` has all of it.")] = []


class OutputCall(Struct, tag="function_call", omit_defaults=True):
    id: str
    status: ItemStatus
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


OutputItem = OutputMessage | OutputReasoning | OutputCall


class InputTokensDetails(Struct):
    cached_tokens: int
    cache_write_tokens: Annotated[int, note("Always 0.")] = 0


class OutputTokensDetails(Struct):
    reasoning_tokens: Annotated[int, note("How many of the output's tokens were reasoning.")]


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: Annotated[InputTokensDetails, note("More on the prompt's tokens.")]
    output_tokens: int
    output_tokens_details: Annotated[OutputTokensDetails, note("More on the answer's tokens.")]
    total_tokens: int


class IncompleteDetails(Struct):
    reason: Annotated[Literal["max_output_tokens"], note("Also when the context is full.")]


class ResponseFailure(Struct):
    code: Literal[
        "server_error", "rate_limit_exceeded", "invalid_prompt", "context_length_exceeded"
    ]
    message: Annotated[str, note("What went wrong.")]


class InputTokens(Struct):
    input_tokens: int
    object: Literal["response.input_tokens"] = "response.input_tokens"


class ResponseBody(Struct, kw_only=True):
    """The answer so far, and the settings that the request had."""

    id: str
    object: Literal["response"] = "response"
    created_at: Annotated[int, note("In Unix time.")]
    model: str
    status: ItemStatus | Literal["queued", "failed", "cancelled"] = "in_progress"
    output: Annotated[list[OutputItem], note("Reasoning, messages and calls, in order.")] = []
    usage: ResponseUsage | None = None
    incomplete_details: Annotated[IncompleteDetails | None, note("Why it was cut.")] = None
    error: ResponseFailure | None = None
    truncated: bool | None = None
    store: Annotated[bool, note("Whether it is kept. Only the last event knows for sure.")]
    background: bool
    previous_response_id: str | None
    instructions: str | None
    max_output_tokens: int | None
    metadata: Object
    parallel_tool_calls: bool
    temperature: Annotated[float | None, note("null if it was left to the server.")]
    top_p: Annotated[float | None, note("null if it was left to the server.")]
    tool_choice: Any
    tools: list[Any]
    truncation: Literal["auto", "disabled"]


class _Event(Struct, kw_only=True):
    sequence_number: Annotated[int, note("Counts the stream's events from 0.")] = 0


class _ResponseEvent(_Event):
    response: Annotated[ResponseBody, note("The whole response so far.")]


class ResponseCreated(_ResponseEvent, tag="response.created"):
    """The first event."""


class ResponseQueued(_ResponseEvent, tag="response.queued"):
    """A background response is stored, and waits for a worker."""


class ResponseInProgress(_ResponseEvent, tag="response.in_progress"):
    """A worker has begun, or the stream has been silent for a while."""


class ResponseCompleted(_ResponseEvent, tag="response.completed"):
    """The last event of an answer that the model ended."""


class ResponseIncomplete(_ResponseEvent, tag="response.incomplete"):
    """The last event of an answer that a limit cut, or that was cancelled."""


class ResponseFailed(_ResponseEvent, tag="response.failed"):
    """The last event of a stream that broke off."""

    error: ErrorObject  # The `openai` package raises only for this field.


class _ItemEvent(_Event):
    output_index: int
    item: Annotated[OutputItem, note("One item of the response's `output`.")]


class ItemAdded(_ItemEvent, tag="response.output_item.added"):
    """An item begins, still empty."""


class ItemDone(_ItemEvent, tag="response.output_item.done"):
    """An item is whole."""


class _InItem(_Event):
    item_id: Annotated[str, note("The `id` of the item that this belongs to.")]
    output_index: int


class ArgumentsDelta(_InItem, tag="response.function_call_arguments.delta"):
    delta: str


class ArgumentsDone(_InItem, tag="response.function_call_arguments.done"):
    name: str
    arguments: str


class _InPart(_InItem, kw_only=True):
    content_index: Annotated[int, note("Always 0: an item has one part.")] = 0


class PartAdded(_InPart, tag="response.content_part.added"):
    part: OutputText | ReasoningText


class PartDone(_InPart, tag="response.content_part.done"):
    part: OutputText | ReasoningText


class OutputTextDelta(_InPart, tag="response.output_text.delta"):
    delta: str
    logprobs: Annotated[tuple[Object, ...], note("Always empty.")] = ()


class OutputTextDone(_InPart, tag="response.output_text.done"):
    text: str
    logprobs: Annotated[tuple[Object, ...], note("Always empty.")] = ()


class ReasoningTextDelta(_InPart, tag="response.reasoning_text.delta"):
    delta: str


class ReasoningTextDone(_InPart, tag="response.reasoning_text.done"):
    text: str


ResponseEvent = (
    (ResponseCreated | ResponseInProgress | ResponseCompleted | ResponseIncomplete | ResponseFailed)
    | (
        ResponseQueued
        | ItemAdded
        | ItemDone
        | PartAdded
        | PartDone
        | ArgumentsDelta
        | ArgumentsDone
    )
    | (OutputTextDelta | OutputTextDone | ReasoningTextDelta | ReasoningTextDone)
)
