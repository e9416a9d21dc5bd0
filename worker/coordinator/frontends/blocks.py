"""For APIs whose answer is a row of blocks: reasoning, text and calls, each opened and closed."""

import secrets
from abc import ABC, abstractmethod
from typing import Generic, Literal

from msgspec import Struct

from worker.coordinator.frontends.frontend import ChunkT, RequestStats
from worker.coordinator.service import Begun, Event, Finished
from worker.protocol import codec
from worker.protocol.to_coordinator import Token, ToolCall

BlockKind = Literal["reasoning", "text"]


class BlockWriter(ABC, Generic[ChunkT]):
    """Cuts one job's tokens into blocks. A subclass says how its API writes each step.

    A block ends when another kind of output comes. A call arrives whole, so it is one step.
    """

    def __init__(self, parallel_calls: bool) -> None:
        self._parallel_calls = parallel_calls
        self._kind: BlockKind | None = None  # Of the open block.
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
    def open(self, kind: BlockKind) -> list[ChunkT]: ...

    @abstractmethod
    def delta(self, kind: BlockKind, text: str) -> ChunkT: ...

    @abstractmethod
    def close(self, kind: BlockKind, is_cut: bool) -> list[ChunkT]: ...

    @abstractmethod
    def call(self, call: ToolCall) -> list[ChunkT]: ...

    @abstractmethod
    def end(self, finished: Finished) -> list[ChunkT]: ...

    def _add(self, token: Token) -> list[ChunkT]:
        chunks = self._extend("reasoning", token.reasoning) if token.reasoning else []
        if token.text:
            chunks += self._extend("text", token.text)
        for call in token.tool_calls:
            if self._parallel_calls or call.index == 0:
                chunks += self._leave()
                self.index += 1
                chunks += self.call(call)
        return chunks

    def _extend(self, kind: BlockKind, text: str) -> list[ChunkT]:
        if kind == self._kind:
            return [self.delta(kind, text)]
        closing = self._leave()
        self._kind = kind
        self.index += 1
        return [*closing, *self.open(kind), self.delta(kind, text)]

    def _leave(self, is_cut: bool = False) -> list[ChunkT]:
        kind, self._kind = self._kind, None
        return self.close(kind, is_cut) if kind else []


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def encode_named_event(chunk: Struct) -> bytes:
    """A server-sent event that has the chunk's `type` as its name."""
    name = str(chunk.__struct_config__.tag)
    return b"event: %b\ndata: %b\n\n" % (name.encode(), codec.encode(chunk))
