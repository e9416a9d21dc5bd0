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

from cachetools import LRUCache
from msgspec.structs import replace

from worker.protocol import codec
from worker.protocol.job import GenerateJob
from worker.protocol.to_coordinator import Usage

MAX_PROMPTS = 2048
MAX_BYTES = 16 * 2**20

_ID_BYTES = array("I").itemsize


class Trace(NamedTuple):
    """A prompt, in a form in which the prompts that start alike do too."""

    parts: list[bytes]  # All its ids as one, or a digest of each start of a conversation.
    is_token_ids: bool

    @classmethod
    def of_ids(cls, ids: Sequence[int]) -> "Trace":
        return cls([array("I", ids).tobytes()], is_token_ids=True)

    @classmethod
    def of_conversation(cls, job: GenerateJob) -> "Trace":
        """For a prompt that the server builds. Only the length of a whole one is ever known."""
        setup = (job.tools, job.tool_choice, job.template_kwargs, job.reasoning_effort)
        so_far, parts = hashlib.sha256(), []
        for part in (setup, *job.messages):
            so_far.update(codec.encode(part))
            parts.append(so_far.digest())
        return cls(parts, is_token_ids=False)


class CacheLedger:
    """The latest prompts that a server has read, each behind a digest of its sender's salt."""

    def __init__(self) -> None:
        self._oldest_first: deque[bytes] = deque()
        self._sorted: list[bytes] = []  # Of all prompts, a neighbour shares the longest start.
        self._bytes = 0
        self._conversation_tokens: LRUCache[bytes, int] = LRUCache(MAX_PROMPTS)

    def watch(self, salt: str, trace: Trace) -> Callable[[Usage], Usage]:
        """Call it before the prompt goes to a server, and the result once that has answered.

        A prompt that is merely on its way is in no cache, so it must not explain another's hit.
        """
        sender = hashlib.sha256(salt.encode()).digest()
        parts = [sender + part for part in trace.parts]
        if trace.is_token_ids:
            sent_before = max(0, self._longest_start(parts[0]) - len(sender)) // _ID_BYTES
        else:
            sent_before = max(self._conversation_tokens.get(part, 0) for part in parts)

        def finish(usage: Usage) -> Usage:
            if usage.cached_tokens is None:
                return usage
            if trace.is_token_ids:
                self._add(parts[0])
            else:
                self._conversation_tokens[parts[-1]] = usage.prompt_tokens
            return replace(usage, cached_tokens=min(usage.cached_tokens, sent_before))

        return finish

    def _longest_start(self, prompt: bytes) -> int:
        place = bisect.bisect(self._sorted, prompt)
        neighbours = self._sorted[max(0, place - 1) : place + 1]
        return max((_common_bytes(prompt, other) for other in neighbours), default=0)

    def _add(self, prompt: bytes) -> None:
        self._oldest_first.append(prompt)
        bisect.insort(self._sorted, prompt)
        self._bytes += len(prompt)
        while len(self._sorted) > MAX_PROMPTS or self._bytes > MAX_BYTES:
            oldest = self._oldest_first.popleft()
            del self._sorted[bisect.bisect_left(self._sorted, oldest)]
            self._bytes -= len(oldest)


def _common_bytes(one: bytes, other: bytes) -> int:
    """How many both start with."""

    def differ_within(count: int) -> bool:
        return not one.startswith(memoryview(other)[:count])

    return bisect.bisect(range(len(other) + 1), False, key=differ_within) - 1
