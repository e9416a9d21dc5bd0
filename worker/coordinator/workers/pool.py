"""One model's workers on this coordinator: who gets a ticket, and what becomes of it."""

import asyncio
import math
import time
from collections.abc import Callable

from loguru import logger

from worker.coordinator.scheduler.affinity import Affinity
from worker.coordinator.scheduler.pending_job import PendingJob, Setback
from worker.coordinator.workers.connected_worker import ConnectedWorker
from worker.protocol.to_coordinator import Capacity, Error, GeneratedText, Pong, Response

SECOND_OFFER_DELAY = 0.5  # Before a worker is offered a ticket that it gave up.


class WorkerPool:
    def __init__(
        self, on_change: Callable[[], None], on_setback: Callable[[PendingJob, Setback], None]
    ) -> None:
        """`on_change` is called whenever the workers, or the room that they have, may differ."""
        self.members: list[ConnectedWorker] = []
        self._on_change = on_change
        self._on_setback = on_setback
        self._holders: dict[PendingJob, ConnectedWorker] = {}
        self._affinity = Affinity()

    @property
    def has_room(self) -> bool:
        return any(member.room for member in self.members)

    def place(self, ticket: PendingJob) -> ConnectedWorker | None:
        """Start the ticket on the best worker that may take it now. The caller owes a `release`."""
        long_ago = time.monotonic() - SECOND_OFFER_DELAY
        able = [
            member
            for member in self.members
            if member.room
            and ticket.given_up_at.get(member.id, -math.inf) < long_ago
            and not member.ability.cannot_honour(ticket.job)
        ]
        if not able:
            return None
        head_starts = self._affinity.head_starts(ticket.conversation)

        def reluctance(member: ConnectedWorker) -> tuple[bool, float, float]:
            load = len(member.attempts) / member.slots - head_starts.get(member.id, 0)
            return member.id in ticket.given_up_at, load, member.last_started_at

        chosen = self._holders[ticket] = min(able, key=reluctance)
        self._affinity.remember(ticket.conversation, chosen.id)
        chosen.start(ticket)
        return chosen

    def release(self, ticket: PendingJob) -> None:
        """Forget a ticket that is over, and cancel it if it still runs."""
        if holder := self._holders.pop(ticket, None):
            holder.cancel(ticket)

    def join(self, member: ConnectedWorker) -> None:
        self.members.append(member)
        self._on_change()

    def leave(self, member: ConnectedWorker) -> None:
        self.members.remove(member)
        for attempt in reversed(member.attempts.values()):  # Leaves the oldest at the front.
            self._give_up(attempt.ticket, member, "the link to its worker was lost")
        self._on_change()

    def receive(self, member: ConnectedWorker, frame: Response) -> None:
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
                attempt = member.attempts.pop(frame.request_id)
                is_untouched = frame.code == "returned" and not attempt.texts
                self._give_up(attempt.ticket, member, frame.error, is_untouched)
                asyncio.get_running_loop().call_later(SECOND_OFFER_DELAY * 1.1, self._on_change)
            case Error():
                member.fail(frame)
            case _:
                member.progress(frame)
                return
        self._on_change()

    def _give_up(
        self, ticket: PendingJob, member: ConnectedWorker, reason: str, is_untouched: bool = False
    ) -> None:
        if ticket.is_over:
            return
        del self._holders[ticket]
        if is_untouched:
            setback = Setback("returned", worker_id=member.id)
        else:
            logger.info("An answer was interrupted on worker {}", member.name)
            setback = Setback("interrupted", reason, member.id, member.ability.can_resume)
        self._on_setback(ticket, setback)
