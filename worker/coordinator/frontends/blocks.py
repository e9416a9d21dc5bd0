"""For APIs whose answer is a row of blocks: reasoning, text and calls, each opened and closed."""

import secrets
from abc import ABC, abstractmethod
from typing import Generic, Literal

import msgspec
from msgspec import Struct

from worker.coordinator.frontends.fields import Object
from worker.coordinator.frontends.frontend import ChunkT, RequestStats
from worker.coordinator.service import Begun, Event, Finished, plain_error
from worker.protocol import codec
from worker.protocol.to_coordinator import Token, ToolCall

BlockKind = Literal["reasoning", "text", "call"]

_ARGUMENTS = msgspec.json.Decoder(Object)


class BlockWriter(ABC, Generic[ChunkT]):
    """Cuts one job's tokens into blocks. A subclass says how its API writes each step.

    A block ends when another kind of output comes, or another call.
    """

    def __init__(self, parallel_calls: bool) -> None:
        self._parallel_calls = parallel_calls
        self._kind: BlockKind | None = None  # Of the open block.
        self._call_index = -1  # Of the latest call.
        self._text = bytearray()  # Of the open block.
        self.index = -1  # Of the latest block.

    def write(self, index: int, event: Event, stats: RequestStats) -> list[ChunkT]:
        if isinstance(event, Token):
            return self._add(event)
        if isinstance(event, Begun):
            return self.begin(event)
        return self._leave(is_cut=event.reason == "length") + self.end(event)

    @abstractmethod
    def begin(self, begun: Begun) -> list[ChunkT]: ...

    @abstractmethod
    def open(self, kind: BlockKind, name: str) -> list[ChunkT]:
        """Only a call has a `name`."""

    @abstractmethod
    def delta(self, kind: BlockKind, text: str) -> list[ChunkT]: ...

    @abstractmethod
    def close(self, kind: BlockKind, text: str, is_cut: bool) -> list[ChunkT]: ...

    @abstractmethod
    def end(self, finished: Finished) -> list[ChunkT]: ...

    def _add(self, token: Token) -> list[ChunkT]:
        chunks: list[ChunkT] = []
        if token.reasoning:
            chunks += self._extend("reasoning", token.reasoning)
        if token.text:
            chunks += self._extend("text", token.text)
        for call in token.tool_calls:
            chunks += self._add_to_call(call)
        return chunks

    def _add_to_call(self, piece: ToolCall) -> list[ChunkT]:
        is_new, self._call_index = piece.index != self._call_index, piece.index
        if piece.index > 0 and not self._parallel_calls:
            return self._leave() if is_new else []
        if not is_new and self._kind != "call":
            raise plain_error("generation_failed", "A call went on after it had ended.")
        chunks = self._enter("call", piece.name) if is_new else []
        return chunks + self._extend("call", piece.arguments) if piece.arguments else chunks

    def _extend(self, kind: BlockKind, text: str) -> list[ChunkT]:
        chunks = [] if kind == self._kind else self._enter(kind)
        self._text += text.encode()
        return chunks + self.delta(kind, text)

    def _enter(self, kind: BlockKind, name: str = "") -> list[ChunkT]:
        closing = self._leave()
        self._kind, self._text = kind, bytearray()
        self.index += 1
        return closing + self.open(kind, name)

    def _leave(self, is_cut: bool = False) -> list[ChunkT]:
        kind, self._kind = self._kind, None
        return self.close(kind, self._text.decode(), is_cut) if kind else []


def whole_arguments(text: str) -> Object | None:
    """None for those of a call that is broken or cut short."""
    try:
        return codec.decode(text, _ARGUMENTS)
    except ValueError:
        return None


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def encode_named_event(chunk: Struct) -> bytes:
    """A server-sent event that has the chunk's `type` as its name."""
    name = str(chunk.__struct_config__.tag)
    return b"event: %b\ndata: %b\n\n" % (name.encode(), codec.encode(chunk))
