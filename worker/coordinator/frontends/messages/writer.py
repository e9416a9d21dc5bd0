"""The shapes of Anthropic's messages, events and errors, and how a job's events become them."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Literal

import msgspec
import pydantic_core
from msgspec import Struct
from msgspec.structs import replace

from worker.coordinator.frontends.blocks import (
    BlockKind,
    BlockWriter,
    encode_named_event,
    new_id,
    whole_arguments,
)
from worker.coordinator.frontends.fields import Object, note
from worker.coordinator.frontends.frontend import (
    Frontend,
    ParsedRequest,
    ParseOptions,
    Problem,
    RequestStats,
)
from worker.coordinator.service import Begun, Event, Finished, plain_error
from worker.protocol import codec
from worker.protocol.to_coordinator import Token, Usage

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]

# Clients such as pydantic-ai send a thought back as one only if it has a signature.
_SIGNATURE = "unsigned"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: Annotated[str, note("A placeholder, which is never checked.")] = ""


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Annotated[Object, note("The call's arguments.")]


AnswerBlock = TextBlock | ThinkingBlock | ToolUseBlock


class MessageUsage(Struct):
    input_tokens: Annotated[int, note("The prompt's tokens that were not in the server's cache.")]
    output_tokens: int
    cache_read_input_tokens: Annotated[int, note("The prompt's other tokens.")] = 0


class MessageBody(Struct, tag="message"):
    id: str
    model: str
    usage: MessageUsage
    truncated: bool | None
    role: Literal["assistant"] = "assistant"
    content: list[AnswerBlock] = []
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None


class TextDelta(Struct, tag="text_delta"):
    text: str


class ThinkingDelta(Struct, tag="thinking_delta"):
    text: str = msgspec.field(name="thinking")


class InputJsonDelta(Struct, tag="input_json_delta"):
    text: Annotated[str, note("More of the arguments.")] = msgspec.field(name="partial_json")


_DELTAS: dict[BlockKind, type[TextDelta | ThinkingDelta | InputJsonDelta]] = {
    "text": TextDelta,
    "reasoning": ThinkingDelta,
    "call": InputJsonDelta,
}


class SignatureDelta(Struct, tag="signature_delta"):
    signature: Annotated[str, note("A placeholder, which is never checked.")] = _SIGNATURE


class StopDelta(Struct):
    stop_reason: StopReason
    stop_sequence: str | None


class MessageStart(Struct, tag="message_start"):
    message: Annotated[MessageBody, note("The answer, still empty.")]


class BlockStart(Struct, tag="content_block_start"):
    index: int
    content_block: Annotated[AnswerBlock, note("The block, still empty.")]


class BlockDelta(Struct, tag="content_block_delta"):
    index: int
    delta: TextDelta | ThinkingDelta | SignatureDelta | InputJsonDelta


class BlockStop(Struct, tag="content_block_stop"):
    index: int


class MessageDelta(Struct, tag="message_delta"):
    delta: StopDelta
    usage: MessageUsage


class MessageStop(Struct, tag="message_stop"):
    """The last event."""


class MessagePing(Struct, tag="ping"):
    """Keeps the connection alive."""


class AnthropicErrorObject(Struct):
    type: str
    message: Annotated[str, note("What went wrong.")]


class AnthropicError(Struct, tag="error"):
    """The body of a refusal, and the last event of a stream that broke off."""

    error: AnthropicErrorObject


class TokenCount(Struct):
    input_tokens: int


MessageEvent = (MessageStart | MessageDelta | MessageStop | MessagePing | AnthropicError) | (
    BlockStart | BlockDelta | BlockStop
)


def error_body(problem: Problem) -> AnthropicError:
    usual = "api_error" if problem.status >= 500 else "invalid_request_error"
    # These words make Claude Code shorten the conversation and try again.
    lead = "prompt is too long. " if problem.code == "context_length_exceeded" else ""
    kind = _ERROR_TYPES.get(problem.status, usual)
    return AnthropicError(AnthropicErrorObject(kind, lead + problem.message))


def frontend(parse: Callable[[bytes, ParseOptions], ParsedRequest]) -> Frontend:
    return Frontend(
        parse,
        encode_event=encode_named_event,
        keep_alive=encode_named_event(MessagePing()),
        end_of_stream=b"",
        error_body=error_body,
        error_type=AnthropicError,
    )


class MessageWriter(BlockWriter[MessageEvent]):
    """The ResponseWriter of /v1/messages."""

    fail = staticmethod(error_body)

    def __init__(self, model: str, parallel_calls: bool, is_streamed: bool) -> None:
        super().__init__(parallel_calls)
        self._model = model
        self._is_streamed = is_streamed
        self._has_calls = False
        self._held = ""  # A call's first piece, which may be all of a broken call.
        self._has_arguments = False
        # This API always has a usage, so these stand in where a worker reports none.
        self._prompt_tokens = self._output_tokens = 0

    def write(self, index: int, event: Event, stats: RequestStats) -> list[MessageEvent]:
        if isinstance(event, Token):
            self._output_tokens += event.tokens
        return super().write(index, event, stats)

    def fold(self, chunks: list[MessageEvent]) -> MessageBody:
        start, end = chunks[0], chunks[-2]
        assert isinstance(start, MessageStart) and isinstance(end, MessageDelta)
        texts: dict[int, list[str]] = defaultdict(list)
        for chunk in chunks:
            if isinstance(chunk, BlockDelta) and not isinstance(chunk.delta, SignatureDelta):
                texts[chunk.index].append(chunk.delta.text)
        cut = self.index if end.delta.stop_reason == "max_tokens" else None
        content = [
            _filled(chunk.content_block, "".join(texts[chunk.index]), chunk.index == cut)
            for chunk in chunks
            if isinstance(chunk, BlockStart)
        ]
        stop = msgspec.structs.asdict(end.delta)
        return replace(start.message, content=content, usage=end.usage, **stop)

    def begin(self, begun: Begun) -> list[MessageEvent]:
        self._prompt_tokens = begun.prompt_tokens or 0
        usage = MessageUsage(self._prompt_tokens, 0)
        message = MessageBody(new_id("msg"), begun.fallback or self._model, usage, begun.truncated)
        return [MessageStart(message), MessagePing()]

    def open(self, kind: BlockKind, name: str) -> list[MessageEvent]:
        if kind == "call":
            self._has_calls, self._has_arguments = True, False
            return [BlockStart(self.index, ToolUseBlock(new_id("toolu"), name, {}))]
        return [BlockStart(self.index, TextBlock("") if kind == "text" else ThinkingBlock(""))]

    def delta(self, kind: BlockKind, text: str) -> list[MessageEvent]:
        if kind == "call" and not self._has_arguments:
            self._has_arguments = True
            if whole_arguments(text) is None:
                self._held = text
                return []
        text, self._held = self._held + text, ""
        return [BlockDelta(self.index, _DELTAS[kind](text))]

    def close(self, kind: BlockKind, text: str, is_cut: bool) -> list[MessageEvent]:
        if kind == "reasoning":
            return [BlockDelta(self.index, SignatureDelta()), BlockStop(self.index)]
        if self._held:
            if not is_cut:
                self._held = codec.encode(_input(text, is_cut)).decode()
            return [*self.delta(kind, ""), BlockStop(self.index)]
        may_be_run = kind == "call" and self._is_streamed and not is_cut
        if may_be_run and whole_arguments(text or "{}") is None:
            # The SDK would drop the broken part in silence, and the agent would run the rest.
            raise plain_error("generation_failed", "A call's arguments are no JSON object.")
        return [BlockStop(self.index)]

    def end(self, finished: Finished) -> list[MessageEvent]:
        if finished.reason == "length":
            stop = StopDelta("max_tokens", None)
        elif self._has_calls:
            stop = StopDelta("tool_use", None)
        else:
            stop = StopDelta("stop_sequence" if finished.stop else "end_turn", finished.stop)
        usage = finished.usage or Usage(self._prompt_tokens, self._output_tokens)
        cached = min(usage.cached_tokens or 0, usage.prompt_tokens)
        counts = MessageUsage(usage.prompt_tokens - cached, usage.completion_tokens, cached)
        return [MessageDelta(stop, counts), MessageStop()]


def _filled(block: AnswerBlock, text: str, is_cut: bool) -> AnswerBlock:
    if isinstance(block, ToolUseBlock):
        return replace(block, input=_input(text, is_cut))
    return TextBlock(text) if isinstance(block, TextBlock) else ThinkingBlock(text, _SIGNATURE)


def _input(arguments: str, is_cut: bool) -> Object:
    """This API has no place for arguments that are no object."""
    if (whole := whole_arguments(arguments.strip() or "{}")) is not None:
        return whole
    if is_cut:  # The values that are whole, which is what the SDK makes of the stream.
        with suppress(ValueError):
            partial = pydantic_core.from_json(arguments, allow_partial=True, allow_inf_nan=False)
            if isinstance(partial, dict):
                return partial
    return {"INVALID_JSON": arguments}  # Anthropic's convention. The agent answers with an error.
