"""One model's workers and its queue.

Between calls, no ticket waits while a worker that may take it has room. So a newcomer that finds a
worker overtakes nobody.
"""

import asyncio
import math
import time
from collections import OrderedDict

from loguru import logger

from worker.coordinator.fleet.affinity import Affinity
from worker.coordinator.fleet.member import Member
from worker.coordinator.fleet.pace import median_ms
from worker.coordinator.fleet.ticket import Ticket
from worker.coordinator.service import Conversation, ModelStatus, ServiceError
from worker.protocol.job import Job
from worker.protocol.to_coordinator import Capacity, Error, GeneratedText, Pong, Response

SECOND_OFFER_DELAY = 0.5  # Before a worker is offered a ticket that it gave up.


class Pool:
    def __init__(self, model: str, queue_size: int, queue_timeout: float) -> None:
        self.model = model
        self.created = int(time.time())
        self.members: list[Member] = []
        self._queue_size = queue_size
        self._queue_timeout = queue_timeout
        self._loop = asyncio.get_running_loop()
        self._waiting: OrderedDict[Ticket, asyncio.TimerHandle] = OrderedDict()
        self._holders: dict[Ticket, Member] = {}
        self._affinity = Affinity()

    def status(self) -> ModelStatus:
        delays = [delay for member in self.members for delay in member.pace.first_token_delays]
        workers = [member.status() for member in self.members]
        return ModelStatus(self.model, len(self._waiting), median_ms(delays), workers)

    def submit(self, job: Job, conversation: Conversation) -> Ticket:
        """Raises ServiceError. The caller owes a `withdraw`, however the ticket ends."""
        self._require_able_worker(job)
        ticket = Ticket(job, conversation, deadline=self._loop.time() + self._queue_timeout)
        if not self._place(ticket):
            if len(self._waiting) >= self._queue_size:
                raise ServiceError("queue_full", "Too many requests are waiting for this model.")
            self._enqueue(ticket)
        return ticket

    def withdraw(self, ticket: Ticket, reason: str) -> None:
        """Stop all work on the ticket. `reason` is its error, unless it has ended already."""
        ticket.end(ServiceError("unavailable", reason))
        if timer := self._waiting.pop(ticket, None):
            timer.cancel()
        if holder := self._holders.pop(ticket, None):
            holder.cancel(ticket)

    def join(self, member: Member) -> None:
        self.members.append(member)
        self._dispatch()

    def leave(self, member: Member) -> None:
        self.members.remove(member)
        for attempt in reversed(member.attempts.values()):  # Leaves the oldest at the front.
            self._hand_over(attempt.ticket, member, "the link to its worker was lost")
        self._dispatch()

    def receive(self, member: Member, frame: Response) -> None:
        match frame:
            case Pong():
                return
            case Capacity():
                member.slots, member.is_draining = frame.slots, frame.draining
            case _ if frame.request_id not in member.attempts:
                logger.warning("Worker {} answered a request that it does not hold", member.name)
                return
            case GeneratedText():
                member.finish(frame)
            case Error(code="unavailable" | "returned"):
                self._take_back(member, frame)
            case Error():
                member.fail(frame)
            case _:
                member.progress(frame)
                return
        self._dispatch()

    def _require_able_worker(self, job: Job) -> None:
        param = None
        for member in self.members:
            if not (param := member.cannot_honour(job)):
                return
        if param:
            problem = f"cannot honour `{param}` as given"
            if param == "truncate":
                problem = "may truncate a prompt of this length. Allow that with `truncate: true`"
            message = f"This model has only plain protocol-1 workers, which {problem}."
            raise ServiceError("invalid_request", message, param)

    def _dispatch(self) -> None:
        for ticket in list(self._waiting):
            if self._place(ticket):
                self._waiting.pop(ticket).cancel()
            elif not any(member.has_room for member in self.members):
                return

    def _place(self, ticket: Ticket) -> bool:
        long_ago = self._loop.time() - SECOND_OFFER_DELAY
        able = [
            member
            for member in self.members
            if member.has_room
            and ticket.given_up_at.get(member.id, -math.inf) < long_ago
            and not member.cannot_honour(ticket.job)
        ]
        if not able:
            return False
        head_starts = self._affinity.head_starts(ticket.conversation)

        def reluctance(member: Member) -> tuple[bool, float, float]:
            load = len(member.attempts) / member.slots - head_starts.get(member.id, 0)
            return member.id in ticket.given_up_at, load, member.last_started_at

        chosen = self._holders[ticket] = min(able, key=reluctance)
        self._affinity.remember(ticket.conversation, chosen.id)
        chosen.start(ticket)
        return True

    def _take_back(self, member: Member, frame: Error) -> None:
        attempt = member.attempts.pop(frame.request_id)
        ticket = attempt.ticket
        ticket.given_up_at[member.id] = self._loop.time()
        self._loop.call_later(SECOND_OFFER_DELAY * 1.1, self._dispatch)
        if frame.code == "unavailable" or attempt.texts:
            self._hand_over(ticket, member, frame.error)
        elif self._loop.time() >= ticket.deadline:
            self._expire(ticket)
        else:
            self._requeue(ticket)

    def _hand_over(self, ticket: Ticket, member: Member, reason: str) -> None:
        if not ticket.is_over:
            logger.info("An answer was interrupted on worker {}", member.name)
            ticket.hand_over(reason, is_output_replayable=member.can_resume)
            ticket.deadline = self._loop.time() + self._queue_timeout
            self._requeue(ticket)

    def _requeue(self, ticket: Ticket) -> None:
        """At the front, and even into a full queue: this ticket was admitted once."""
        if not ticket.is_over:
            del self._holders[ticket]
            self._enqueue(ticket)
            self._waiting.move_to_end(ticket, last=False)

    def _enqueue(self, ticket: Ticket) -> None:
        self._waiting[ticket] = self._loop.call_at(ticket.deadline, self._expire, ticket)

    def _expire(self, ticket: Ticket) -> None:
        self.withdraw(ticket, f"No worker took the request within {self._queue_timeout:g} s.")
