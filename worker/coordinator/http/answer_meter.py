"""Counts what the coordinator keeps of one request's answers against the budget."""

from collections.abc import Sequence

from worker.coordinator.http.budget import Share
from worker.coordinator.service import Begun, Event
from worker.coordinator.token_log import HeldToken
from worker.protocol import codec
from worker.protocol.job import EmbedJob, Job
from worker.protocol.to_coordinator import Token

# It pays in steps of so much. So a token is cheap, and a short answer is never refused.
STEP_BYTES = 2**16

# What the parts take in memory.
_RAW_CHARACTER_BYTES = 3  # In UTF-8, as kept for a hand-over.
_OBJECT_BYTES = 200  # A frame, a vector's row, or a log probability.
_DEBUG_GROWTH = 8  # From JSON to objects.


class AnswerMeter:
    """Each method raises RefusalError if the budget has no room."""

    def __init__(self, share: Share, jobs: Sequence[Job]) -> None:
        self._share = share
        self._size = 0
        self._next_payment = STEP_BYTES
        self._held: dict[int, int] = {}  # Bytes, by job.
        self._unpaid_vectors = sum(len(job.inputs) for job in jobs if isinstance(job, EmbedJob))

    def add(self, size: int) -> None:
        self._size += size
        if self._size > self._next_payment:
            self._share.grow_to(self._size)
            self._next_payment = self._size + STEP_BYTES

    def count(self, index: int, event: Event) -> None:
        """What an event leaves behind, even once it is streamed."""
        if type(event) is Token:
            self._size += _RAW_CHARACTER_BYTES * len(event.raw or event.text)
            if self._size > self._next_payment:
                self.add(0)
        elif isinstance(event, HeldToken):
            self.add(event.held_bytes - self._held.get(index, 0))
            self._held[index] = event.held_bytes
        elif isinstance(event, Begun):
            if event.debug:
                self.add(_DEBUG_GROWTH * len(codec.encode(event.debug)))
        elif not isinstance(event, Token) and event.embeddings:
            # The first vector tells the size of all, so a refusal comes before the rest are made.
            self.add(self._unpaid_vectors * (_OBJECT_BYTES + len(event.embeddings[0])))
            self._unpaid_vectors = 0

    def count_unpacked(self, event: Event) -> None:
        """For one that is kept as it came."""
        if isinstance(event, Token) and isinstance(event.logprobs, tuple):
            objects = 2 + sum(1 + len(entry.top) for entry in event.logprobs)
            self.add(_OBJECT_BYTES * objects)
