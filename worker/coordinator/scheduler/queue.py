"""One model's queue, in memory.

Between calls, no ticket waits while a worker that may take it has room. So a newcomer that finds a
worker overtakes nobody.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Iterable

from worker.coordinator.scheduler.pending_job import PendingJob, Setback
from worker.coordinator.service import ModelStatus, ServiceError
from worker.coordinator.workers.connected_worker import Ability
from worker.coordinator.workers.pace import median_ms
from worker.coordinator.workers.pool import WorkerPool
from worker.protocol.job import Job

FULL = "Too many requests are waiting for this model."


class Queue:
    def __init__(self, model: str, size: int, timeout: float) -> None:
        self.model = model
        self.created = int(time.time())
        self.pool = WorkerPool(self._dispatch, self._take_back)
        self._size = size
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._waiting: OrderedDict[PendingJob, asyncio.TimerHandle] = OrderedDict()

    def status(self) -> ModelStatus:
        """Of this coordinator's own clients and workers."""
        members = self.pool.members
        delays = [delay for member in members for delay in member.pace.first_token_delays]
        workers = [member.status() for member in members]
        return ModelStatus(self.model, len(self._waiting), median_ms(delays), workers)

    async def submit(self, ticket: PendingJob) -> None:
        """Raises ServiceError. The caller owes a `withdraw`, however this or the ticket ends."""
        _require_ability(self._abilities(), ticket.job)
        ticket.deadline = self._loop.time() + self._timeout
        await self._admit(ticket)

    def withdraw(self, ticket: PendingJob, reason: str) -> None:
        """Stop all work on the ticket. `reason` is its error, unless it has ended already."""
        ticket.end(ServiceError("unavailable", reason))
        self._stop_waiting(ticket)
        self.pool.release(ticket)

    def _abilities(self) -> Iterable[Ability]:
        return (member.ability for member in self.pool.members)

    async def _admit(self, ticket: PendingJob) -> None:
        if not self.pool.place(ticket):
            if len(self._waiting) >= self._size:
                raise ServiceError("queue_full", FULL)
            self._wait(ticket)

    def _dispatch(self) -> None:
        for ticket in list(self._waiting):
            if self.pool.place(ticket):
                self._stop_waiting(ticket)
            elif not self.pool.has_room:
                return

    def _take_back(self, ticket: PendingJob, setback: Setback) -> None:
        self._stop_waiting(ticket)
        ticket.suffer(setback)
        if ticket.is_over:
            return
        if setback.kind != "returned":
            ticket.deadline = self._loop.time() + self._timeout
        if self._loop.time() >= ticket.deadline:
            self._expire(ticket)
        else:
            self._wait_at_the_front(ticket)

    def _wait_at_the_front(self, ticket: PendingJob) -> None:
        """Even of a full queue: this ticket was admitted once."""
        self._wait(ticket)
        self._waiting.move_to_end(ticket, last=False)

    def _wait(self, ticket: PendingJob) -> None:
        self._waiting[ticket] = self._loop.call_at(ticket.deadline, self._expire, ticket)

    def _stop_waiting(self, ticket: PendingJob) -> None:
        if timer := self._waiting.pop(ticket, None):
            timer.cancel()

    def _expire(self, ticket: PendingJob) -> None:
        self.withdraw(ticket, f"No worker took the request within {self._timeout:g} s.")


def _require_ability(abilities: Iterable[Ability], job: Job) -> None:
    param = None
    for ability in abilities:
        if not (param := ability.cannot_honour(job)):
            return
    if param:
        problem = f"cannot honour `{param}` as given"
        if param == "truncate":
            problem = "may truncate a prompt of this length. Allow that with `truncate: true`"
        message = f"This model has only plain protocol-1 workers, which {problem}."
        raise ServiceError("invalid_request", message, param)
