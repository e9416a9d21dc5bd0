"""How much of a prompt its sender had sent before. `cached_tokens` may count no more than that.

A server that cannot salt its prefix cache also counts what others have sent, and so would let one
key test its guesses at another's prompts.
"""

import bisect
import hashlib
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from worker.protocol import codec
from worker.protocol.job import GenerateJob
from worker.protocol.to_coordinator import Usage

MAX_PROMPTS = 2048
MAX_BYTES = 16 * 2**20

_ID_BYTES = array("I").itemsize


class Trace(NamedTuple):
    """A prompt, in a form in which the prompts that start alike do too."""

    data: bytes
    is_token_ids: bool

    @classmethod
    def of_ids(cls, ids: Sequence[int]) -> "Trace":
        return cls(array("I", ids).tobytes(), is_token_ids=True)

    @classmethod
    def of_conversation(cls, job: GenerateJob) -> "Trace":
        """For a prompt that the server builds. Only the length of a whole one is ever known."""
        setup = (job.tools, job.tool_choice, job.template_kwargs, job.reasoning_effort)
        parts = (hashlib.sha256(codec.encode(part)).digest() for part in (setup, *job.messages))
        return cls(b"".join(parts), is_token_ids=False)


class _Entry(NamedTuple):
    salt: str
    trace: Trace
    tokens: int


class CacheLedger:
    """The latest prompts that a server has read, each with its sender's salt."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque()
        self._bytes = 0

    def watch(self, salt: str, trace: Trace) -> Callable[[Usage], Usage]:
        """Call it before the prompt goes to a server, and the result once that has answered.

        A prompt that is merely on its way is in no cache, so it must not explain another's hit.
        """
        sent_before = self._tokens_sent_before(salt, trace)

        def finish(usage: Usage) -> Usage:
            if usage.cached_tokens is None:
                return usage
            self._add(_Entry(salt, trace, usage.prompt_tokens))
            return replace(usage, cached_tokens=min(usage.cached_tokens, sent_before))

        return finish

    def _tokens_sent_before(self, salt: str, trace: Trace) -> int:
        most = 0
        for entry in reversed(self._entries):
            if entry.salt != salt or entry.trace.is_token_ids != trace.is_token_ids:
                continue
            if trace.is_token_ids:
                most = _common_ids(trace.data, entry.trace.data, at_least=most)
            elif trace.data.startswith(entry.trace.data):
                most = max(most, entry.tokens)
        return most

    def _add(self, entry: _Entry) -> None:
        self._entries.append(entry)
        self._bytes += len(entry.trace.data)
        while len(self._entries) > MAX_PROMPTS or self._bytes > MAX_BYTES:
            self._bytes -= len(self._entries.popleft().trace.data)


def _common_ids(one: bytes, other: bytes, at_least: int) -> int:
    """How many ids both start with, or `at_least` if that is more."""

    def differ_within(count: int) -> bool:
        return not one.startswith(memoryview(other)[: count * _ID_BYTES])

    shorter = min(len(one), len(other)) // _ID_BYTES
    if shorter <= at_least or differ_within(at_least + 1):
        return at_least
    return bisect.bisect(range(shorter + 1), False, lo=at_least, key=differ_within) - 1
