"""The shapes of chat and text completions, and how events become them, whole or streamed."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Annotated, Any, Generic, Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import astuple, replace

from worker.coordinator.frontends import lazy_json
from worker.coordinator.frontends.blocks import new_id
from worker.coordinator.frontends.fields import note
from worker.coordinator.frontends.frontend import RequestStats
from worker.coordinator.frontends.openai_common import error_body
from worker.coordinator.service import Begun, Event
from worker.protocol.to_coordinator import FinishReason, Logprob, Token, ToolCall, Usage

T = TypeVar("T")
ChoiceT = TypeVar("ChoiceT")
ChoiceFinishReason = Literal["stop", "length", "tool_calls", "function_call"]
CallStyle = Literal["tools", "one_tool", "function"]


class CalledFunction(Struct, omit_defaults=True, kw_only=True):
    name: str | None = None
    arguments: str


class ChatToolCall(Struct, omit_defaults=True, kw_only=True):
    """A call. In a stream, each piece after its first has only `index` and more arguments."""

    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction
    index: int | None = None  # Only in a stream.


class AssistantMessage(Struct, omit_defaults=True):
    """A whole message, or in a stream what is added to it."""

    role: Literal["assistant"] | None = None
    content: str | UnsetType | None = UNSET
    reasoning_content: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    function_call: CalledFunction | None = None


class TopLogprob(Struct):
    token: str
    logprob: float | None
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: Annotated[list[TokenLogprob], note("One entry for each token.")]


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
    tokens: Annotated[list[str], note("Each token's text.")] = []
    token_logprobs: Annotated[list[float | None], note("Null for a prompt's first token.")] = []
    top_logprobs: list[dict[str, float] | None] = []
    text_offset: Annotated[list[int], note("Where each token starts, in characters.")] = []


class TextChoice(Struct):
    index: int
    text: str
    logprobs: TextLogprobs | None = None
    finish_reason: ChoiceFinishReason | None = None


class PromptTokensDetails(Struct):
    cached_tokens: int


class CompletionTokensDetails(Struct):
    reasoning_tokens: Annotated[int, note("How many of the answer's tokens were reasoning.")]


class CompletionUsage(Struct, omit_defaults=True):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    completion_tokens_details: Annotated[CompletionTokensDetails, note("More on those tokens.")]
    prompt_tokens_details: Annotated[
        PromptTokensDetails | None, note("If the server reports them.")
    ] = None


class AuxInfo(Struct):
    """Times are milliseconds since the request arrived."""

    cost_time: Annotated[float, note("Until the answer ended.")]
    first_token_cost_time: Annotated[float | None, note("Until the first token.")]
    wait_time: Annotated[float, note("Until a worker began.")]
    input_len: Annotated[int | None, note("The prompt's tokens.")]
    output_len: Annotated[int | None, note("The answer's tokens.")]


class CompletionBody(Struct, Generic[ChoiceT], omit_defaults=True):
    """A whole completion, or one chunk of a stream. Fields at their defaults are left out."""

    id: str
    object: str
    created: int
    model: str
    choices: list[ChoiceT]
    usage: CompletionUsage | None = None
    truncated: bool | UnsetType | None = UNSET  # None: the worker does not say.
    debug_info: Annotated[dict[str, Any] | None, note("Describes the prompt, if asked.")] = None
    aux_info: Annotated[AuxInfo | None, note("Timings and lengths.")] = None


class ChatChoiceWriter:
    """One choice of a chat completion: piece by piece, and those pieces folded."""

    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, index: int, call_style: CallStyle, has_logprobs: bool) -> None:
        self._index = index
        self._has_logprobs = has_logprobs
        self._call_style = call_style
        self._normal_end: ChoiceFinishReason = "stop"
        self._call_index = -1  # Of the latest call.

    def open(self) -> ChatDelta:
        logprobs = ChatLogprobs([]) if self._has_logprobs else None
        return ChatDelta(self._index, AssistantMessage("assistant", ""), logprobs)

    def add(self, token: Token) -> ChatDelta | None:
        calls = token.tool_calls
        if calls and self._call_style != "tools":
            calls = tuple(call for call in calls if call.index == 0)
        if not (token.text or token.reasoning or calls or token.logprobs):
            return None
        delta = AssistantMessage(reasoning_content=token.reasoning or None)
        if token.text:
            delta.content = token.text
        if calls and self._call_style == "function":
            delta.function_call = _joined([*map(self._call_piece, calls)]).function
            self._normal_end = "function_call"
        elif calls:
            delta.tool_calls = [*map(self._call_piece, calls)]
            self._normal_end = "tool_calls"
        logprobs = ChatLogprobs(_each(token.logprobs, _token_logprob)) if token.logprobs else None
        return ChatDelta(self._index, delta, logprobs)

    def close(self, reason: FinishReason) -> ChatDelta:
        finish_reason: ChoiceFinishReason = "length" if reason == "length" else self._normal_end
        return ChatDelta(self._index, AssistantMessage(), finish_reason=finish_reason)

    def fold(self, pieces: list[ChatDelta]) -> ChatChoice:
        deltas = [piece.delta for piece in pieces]
        text = "".join(delta.content for delta in deltas if isinstance(delta.content, str))
        call_pieces = (call for delta in deltas for call in delta.tool_calls or ())
        calls = [_joined([*own]) for _, own in groupby(call_pieces, attrgetter("index"))]
        older = [ChatToolCall(function=d.function_call) for d in deltas if d.function_call]
        function_call = _joined(older).function if older else None
        message = AssistantMessage(
            role="assistant",
            content=None if (calls or function_call) and not text else text,
            reasoning_content="".join(delta.reasoning_content or "" for delta in deltas) or None,
            tool_calls=calls or None,
            function_call=function_call,
        )
        entries = lazy_json.joined([piece.logprobs.content for piece in pieces if piece.logprobs])
        logprobs = ChatLogprobs(entries) if self._has_logprobs else None
        return ChatChoice(self._index, message, logprobs, pieces[-1].finish_reason)

    def _call_piece(self, call: ToolCall) -> ChatToolCall:
        piece = ChatToolCall(function=CalledFunction(arguments=call.arguments), index=call.index)
        if call.index != self._call_index:
            self._call_index = call.index
            piece.id, piece.type, piece.function.name = new_id("call"), "function", call.name
        return piece


class TextChoiceWriter:
    id_prefix = "cmpl"
    chunk_object = whole_object = "text_completion"

    def __init__(self, index: int, offset: int, has_logprobs: bool) -> None:
        self._index = index
        self._has_logprobs = has_logprobs
        self._offset = offset  # Of the next token, from the start of the prompt.

    def open(self) -> TextChoice:
        return TextChoice(self._index, "")

    def add(self, token: Token) -> TextChoice | None:
        if not token.logprobs:
            return TextChoice(self._index, token.text) if token.text else None
        entries = token.logprobs
        logprobs = TextLogprobs(
            _each(entries, attrgetter("token")),
            _each(entries, attrgetter("logprob")),
            _each(entries, _top_by_text),
            lazy_json.array(partial(_offsets, entries, self._offset), len(entries)),
        )
        self._offset += sum(len(entry.token) for entry in entries)
        return TextChoice(self._index, token.text, logprobs)

    def close(self, reason: FinishReason) -> TextChoice:
        return TextChoice(self._index, "", finish_reason="length" if reason == "length" else "stop")

    def fold(self, pieces: list[TextChoice]) -> TextChoice:
        parts = [astuple(piece.logprobs) for piece in pieces if piece.logprobs]
        logprobs = TextLogprobs(*map(lazy_json.joined, zip(*parts, strict=True)))
        text = "".join(piece.text for piece in pieces)
        return replace(pieces[-1], text=text, logprobs=logprobs if self._has_logprobs else None)


ChoiceWriter = ChatChoiceWriter | TextChoiceWriter


class CompletionWriter:
    """The ResponseWriter of both completion routes. Job i is choice i, and `n` share a prompt."""

    fail = staticmethod(error_body)

    def __init__(
        self, model: str, choices: Sequence[ChoiceWriter], n: int, usage: bool, aux_info: bool
    ) -> None:
        self._choices = choices
        self._n = n
        self._wants_usage = usage
        self._wants_aux_info = aux_info
        own_id = f"{choices[0].id_prefix}-{uuid.uuid4().hex}"
        self._chunk = partial(
            CompletionBody, own_id, choices[0].chunk_object, int(time.time()), model
        )

    def write(self, index: int, event: Event, stats: RequestStats) -> list[CompletionBody[Any]]:
        if isinstance(event, Token):
            piece = self._choices[index].add(event)
            return [] if piece is None else [self._chunk([piece])]
        if isinstance(event, Begun):
            return self._open(index, event)
        chunk = self._chunk([self._choices[index].close(event.reason)])
        if stats.is_finished and self._wants_aux_info:
            chunk.aux_info = _aux_info(stats)
        if stats.usage and self._wants_usage:
            return [chunk, self._chunk([], usage=_usage(stats.usage))]
        return [chunk]

    def fold(self, chunks: list[CompletionBody[Any]]) -> CompletionBody[Any]:
        whole = replace(chunks[0], object=self._choices[0].whole_object)
        pieces: list[list[Any]] = [[] for _ in self._choices]
        for chunk in chunks:
            for piece in chunk.choices:
                pieces[piece.index].append(piece)
            whole.truncated = chunk.truncated or whole.truncated
            whole.usage = chunk.usage or whole.usage
            whole.aux_info = chunk.aux_info or whole.aux_info
        whole.choices = [
            choice.fold(own) for choice, own in zip(self._choices, pieces, strict=True)
        ]
        return whole

    def _open(self, index: int, begun: Begun) -> list[CompletionBody[Any]]:
        if begun.fallback:
            own_id, kind, created, _ = self._chunk.args
            self._chunk = partial(CompletionBody, own_id, kind, created, begun.fallback)
        if index == 0:  # All at once, as clients list choices in the order of their appearance.
            chunks = [self._chunk([choice.open()]) for choice in self._choices]
            chunks[0].truncated, chunks[0].debug_info = begun.truncated, begun.debug
            return chunks
        is_another_prompt = index % self._n == 0
        if is_another_prompt and begun.truncated:
            return [self._chunk([self._choices[index].open()], truncated=True)]
        return []


def _joined(pieces: list[ChatToolCall]) -> ChatToolCall:
    arguments = "".join(piece.function.arguments for piece in pieces)
    return replace(pieces[0], function=replace(pieces[0].function, arguments=arguments), index=None)


def _each(entries: Sequence[Logprob], shape: Callable[[Logprob], T]) -> list[T]:
    return lazy_json.array(partial(map, shape, entries), len(entries))


def _offsets(entries: Sequence[Logprob], offset: int) -> Iterator[int]:
    for entry in entries:
        yield offset
        offset += len(entry.token)


def _token_logprob(entry: Logprob) -> TokenLogprob:
    top = [TopLogprob(token, logprob, list(token.encode())) for token, logprob in entry.top]
    return TokenLogprob(entry.token, entry.logprob, list(entry.token.encode()), top)


def _top_by_text(entry: Logprob) -> dict[str, float] | None:
    if entry.logprob is None:
        return None
    top: dict[str, float] = {}
    for text, logprob in [*entry.top, (entry.token, entry.logprob)]:
        top.setdefault(text, logprob)  # Parts of characters share a text, and the best comes first.
    return top


def _usage(usage: Usage) -> CompletionUsage:
    prompt, completion, cached = usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens
    details = None if cached is None else PromptTokensDetails(cached)
    reasoning = CompletionTokensDetails(usage.reasoning_tokens)
    return CompletionUsage(prompt, completion, prompt + completion, reasoning, details)


def _aux_info(stats: RequestStats) -> AuxInfo:
    return AuxInfo(
        cost_time=stats.elapsed_ms(),
        first_token_cost_time=stats.first_token_ms,
        wait_time=stats.wait_ms,
        input_len=stats.usage.prompt_tokens if stats.usage else None,
        output_len=stats.usage.completion_tokens if stats.usage else None,
    )
