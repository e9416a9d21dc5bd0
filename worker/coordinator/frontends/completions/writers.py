"""One choice of an answer in OpenAI's words: piece by piece, and those pieces folded."""

import secrets
from typing import Literal, Protocol, TypeVar

from msgspec.structs import replace

from worker.coordinator.frontends.completions.responses import (
    Alternative,
    AssistantMessage,
    ChatChoice,
    ChatDelta,
    ChatLogprobs,
    FinishReason,
    FunctionCall,
    TextChoice,
    TextLogprobs,
    TokenLogprob,
    ToolCall,
)
from worker.protocol import to_coordinator
from worker.protocol.to_coordinator import Logprob, Token

Piece = TypeVar("Piece")
CallStyle = Literal["tools", "one_tool", "function"]


class Writer(Protocol[Piece]):
    id_prefix: str
    chunk_object: str
    whole_object: str

    def open(self) -> Piece: ...

    def add(self, token: Token) -> Piece | None:
        """None if the token shows nothing."""

    def close(self, reason: to_coordinator.FinishReason) -> Piece: ...

    def fold(self, pieces: list[Piece]) -> object: ...


class ChatWriter:
    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, index: int, call_style: CallStyle, has_logprobs: bool) -> None:
        self._index = index
        self._has_logprobs = has_logprobs
        self._call_style = call_style
        self._normal_end: FinishReason = "stop"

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
            delta.function_call = FunctionCall(calls[0].name, calls[0].arguments)
            self._normal_end = "function_call"
        elif calls:
            delta.tool_calls = [_tool_call(call) for call in calls]
            self._normal_end = "tool_calls"
        logprobs = ChatLogprobs([*map(_token_logprob, token.logprobs)]) if token.logprobs else None
        return ChatDelta(self._index, delta, logprobs)

    def close(self, reason: to_coordinator.FinishReason) -> ChatDelta:
        finish_reason: FinishReason = "length" if reason == "length" else self._normal_end
        return ChatDelta(self._index, AssistantMessage(), finish_reason=finish_reason)

    def fold(self, pieces: list[ChatDelta]) -> ChatChoice:
        deltas = [piece.delta for piece in pieces]
        text = "".join(delta.content for delta in deltas if isinstance(delta.content, str))
        calls = [replace(call, index=None) for delta in deltas for call in delta.tool_calls or ()]
        function_call = next((delta.function_call for delta in deltas if delta.function_call), None)
        message = AssistantMessage(
            role="assistant",
            content=None if (calls or function_call) and not text else text,
            reasoning_content="".join(delta.reasoning_content or "" for delta in deltas) or None,
            tool_calls=calls or None,
            function_call=function_call,
        )
        entries = [entry for piece in pieces if piece.logprobs for entry in piece.logprobs.content]
        logprobs = ChatLogprobs(entries) if self._has_logprobs else None
        return ChatChoice(self._index, message, logprobs, pieces[-1].finish_reason)


class TextWriter:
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
        logprobs = TextLogprobs()
        for entry in token.logprobs:
            logprobs.tokens.append(entry.token)
            logprobs.token_logprobs.append(entry.logprob)
            logprobs.top_logprobs.append(dict(entry.top) | {entry.token: entry.logprob})
            logprobs.text_offset.append(self._offset)
            self._offset += len(entry.token)
        return TextChoice(self._index, token.text, logprobs)

    def close(self, reason: to_coordinator.FinishReason) -> TextChoice:
        return TextChoice(self._index, "", finish_reason="length" if reason == "length" else "stop")

    def fold(self, pieces: list[TextChoice]) -> TextChoice:
        logprobs = TextLogprobs()
        for part in (piece.logprobs for piece in pieces if piece.logprobs):
            for column in TextLogprobs.__struct_fields__:
                getattr(logprobs, column).extend(getattr(part, column))
        text = "".join(piece.text for piece in pieces)
        return replace(pieces[-1], text=text, logprobs=logprobs if self._has_logprobs else None)


def _tool_call(call: to_coordinator.ToolCall) -> ToolCall:
    function = FunctionCall(call.name, call.arguments)
    return ToolCall(f"call_{secrets.token_hex(12)}", "function", function, call.index)


def _token_logprob(entry: Logprob) -> TokenLogprob:
    top = [Alternative(token, logprob, list(token.encode())) for token, logprob in entry.top]
    return TokenLogprob(entry.token, entry.logprob, list(entry.token.encode()), top)
