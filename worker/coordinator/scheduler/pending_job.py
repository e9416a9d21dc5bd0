"""One job, from its arrival to its last event, across every worker that has a go at it."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Self

import msgspec

from worker.coordinator.service import AffinityKey, Begun, Event, Finished, ServiceError
from worker.coordinator.workers.executor import Executor, Setback
from worker.protocol.job import FinishReason, Job, Resume
from worker.protocol.to_coordinator import Token

MAX_HAND_OVERS = 3
MAX_UNREAD_EVENTS = 16_384
MAX_ANSWER_LENGTH = 8 * 2**20  # Characters.


def is_constrained(job: Job) -> bool:
    return job.json_schema is not None or job.tool_choice == "required"


class PendingJob:
    """A job of one of this coordinator's clients, who iterates over it for the events.

    It keeps the output so far, so that another worker can continue where one stopped.
    """

    def __init__(
        self,
        job: Job,
        affinity: AffinityKey,
        rank: float,
        requeue: Callable[["PendingJob", Setback], None],
    ) -> None:
        self.job = job
        self.affinity = affinity
        self.rank = rank  # The lowest is served first. It is kept through hand-overs.
        self.worker: Executor | None = None
        self.arrived_at = time.monotonic()
        self.deadline = math.inf  # For finding a worker, on the event loop's clock.
        self.given_up_at: dict[str, float] = {}  # By the id of the worker that gave it up.
        self.is_over = False
        self._has_begun = False
        self._requeue = requeue
        self._unread: asyncio.Queue[Event | ServiceError] = asyncio.Queue()
        self._hand_overs = 0
        self._raw: list[str] = []
        self._tokens = 0
        self._finish_reason: FinishReason | None = None
        self._length = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self.is_over and self._unread.empty():
            raise StopAsyncIteration
        event = await self._unread.get()
        if isinstance(event, ServiceError):
            raise event
        return event

    def begin(self, begun: Begun) -> None:
        """Only the first call counts: to the client there is one answer."""
        if not (self._has_begun or self.is_over):
            self._has_begun = True
            self._unread.put_nowait(begun)

    def add(self, token: Token) -> None:
        """Past a bound, this ends the job instead."""
        raw = token.text if token.raw is None else token.raw
        self._length += max(len(raw), len(token.text) + len(token.reasoning), 1)
        if self._length > MAX_ANSWER_LENGTH:
            self.end(ServiceError("generation_failed", "The answer passed the size limit."))
        elif self._unread.qsize() >= MAX_UNREAD_EVENTS:
            self.end(ServiceError("client_too_slow", "The client fell too far behind the answer."))
        elif not self.is_over:
            self._raw.append(raw)
            self._tokens += token.tokens
            self._finish_reason = token.finish_reason or self._finish_reason
            self._unread.put_nowait(token)

    def end(self, outcome: Finished | ServiceError) -> None:
        """Only the first call counts."""
        if not self.is_over:
            self.is_over = True
            self._unread.put_nowait(outcome)

    def give_back(self, setback: Setback) -> None:
        """Queue the rest of the answer, or end the job where continuing would be wrong."""
        worker, self.worker = self.worker, None
        if setback.worker_id:
            self.given_up_at[setback.worker_id] = time.monotonic()
        self._hand_overs += setback.kind == "interrupted"
        if obstacle := self._obstacle(worker is None or worker.features.can_resume):
            message = f"The answer was interrupted ({setback.reason}), and {obstacle}."
            self.end(ServiceError("unavailable", message))
            return
        if self._raw:
            resume = Resume("".join(self._raw), self._tokens, self._finish_reason)
            self.job = msgspec.structs.replace(self.job, resume=resume)
        self._requeue(self, setback)

    def _obstacle(self, is_output_replayable: bool) -> str | None:
        if self._hand_overs > MAX_HAND_OVERS:
            return f"it was already handed over {MAX_HAND_OVERS} times"
        if not self._raw:
            return None
        if is_constrained(self.job):
            return "constrained output cannot be continued"
        if not is_output_replayable:
            return "that worker's output cannot be continued"
        return None
