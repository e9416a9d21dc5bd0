"""An answer that waits for its end, in about the bytes of its content."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, cast

import msgspec

from worker.protocol.to_coordinator import Logprob, Token, ToolCall

# What the parts take in memory, at most, until the response has left.
_CHARACTER_BYTES = 4  # One emoji makes Python keep four bytes for each character.
_RUN_BYTES = 1000  # It becomes a block of the response.
_BLOCK_BYTES = 50

_Kind = Literal["reasoning", "text"] | int  # A number is a call's index.

_BLOCK_ENTRIES = 256
_ENCODER = msgspec.msgpack.Encoder()
_unpack = msgspec.msgpack.Decoder(list[Logprob]).decode


class HeldToken(Token, kw_only=True):
    """Stands in for one that is held back, so that timings, counts and the budget stay true."""

    held_bytes: int  # Of all that its job holds back now.


class PackedLogprobs:
    """Entries as MessagePack, which takes a tenth of what their objects do."""

    def __init__(self) -> None:
        self.size = 0
        self._count = 0
        self._blocks: list[bytes] = []

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Logprob]:
        for block in self._blocks:
            yield from _unpack(block)

    def extend(self, entries: Sequence[Logprob]) -> None:
        starts = range(0, len(entries), _BLOCK_ENTRIES)
        blocks = [_pack(entries[at : at + _BLOCK_ENTRIES]) for at in starts]
        self._blocks += blocks
        self._count += len(entries)
        self.size += sum(_BLOCK_BYTES + len(block) for block in blocks)


def _pack(entries: Sequence[Logprob]) -> bytes:
    _ENCODER.encode_into(entries, buffer := bytearray())
    return bytes(buffer)  # A copy, as the encoder's own result keeps its spare room.


@dataclass(slots=True)
class _Run:
    """Tokens in a row that are all reasoning, all text, or all one call's arguments."""

    kind: _Kind
    name: str
    text: bytearray = field(default_factory=bytearray)
    tokens: int = 0


class TokenLog:
    """Takes an answer's tokens, and gives back a few long ones that fold into the same response."""

    def __init__(self) -> None:
        self.size = 0
        self._runs: list[_Run] = []
        self._logprobs = PackedLogprobs()

    def add(self, token: Token) -> None:
        if token.reasoning:
            self._extend("reasoning", token.reasoning, token.tokens)
        if token.text:
            self._extend("text", token.text, 0 if token.reasoning else token.tokens)
        for call in token.tool_calls:
            self._extend(call.index, call.arguments, name=call.name)
        if token.logprobs:
            packed = self._logprobs.size
            self._logprobs.extend(token.logprobs)
            self.size += self._logprobs.size - packed

    def replay(self) -> Iterator[Token]:
        """The last has all log probabilities, still packed: they can be counted and iterated."""
        for run in self._runs:
            if isinstance(run.kind, int):
                call = ToolCall(run.kind, run.name, run.text.decode())
                yield Token("", "", -1, None, tool_calls=(call,), tokens=0)
            elif run.kind == "reasoning":
                yield Token("", "", -1, None, reasoning=run.text.decode(), tokens=run.tokens)
            else:
                yield Token("", run.text.decode(), -1, None, tokens=run.tokens)
        if self._logprobs:
            logprobs = cast(tuple[Logprob, ...], self._logprobs)
            yield Token("", "", -1, None, logprobs=logprobs, tokens=0)

    def _extend(self, kind: _Kind, text: str, tokens: int = 0, name: str = "") -> None:
        if not self._runs or self._runs[-1].kind != kind:
            self._runs.append(_Run(kind, name))
            self.size += _RUN_BYTES + _CHARACTER_BYTES * len(name)
        run = self._runs[-1]
        run.text += text.encode()
        run.tokens += tokens
        self.size += _CHARACTER_BYTES * len(text)
