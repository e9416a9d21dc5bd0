"""At a host: the tickets of other coordinators' clients, on this one's workers."""

import asyncio
import itertools
import time
from collections.abc import Callable, Collection
from typing import Any

from worker.coordinator.redis.messages import Failure, News, Offer, Taken
from worker.coordinator.redis.outbox import RedisWriter
from worker.coordinator.scheduler.pending_job import PendingJob, Setback
from worker.coordinator.service import Begun, Finished, ServiceError
from worker.coordinator.workers.pool import SECOND_OFFER_DELAY, WorkerPool
from worker.protocol.to_coordinator import Token

# An offer that our workers have room for but may not take would otherwise bounce at full speed.
UNFIT_SECONDS = SECOND_OFFER_DELAY / 2


class Guest(PendingJob):
    """Passes on all that happens to it, and keeps nothing: its home has the real ticket."""

    def __init__(
        self, offer: Offer, outbox: RedisWriter, on_over: Callable[["Guest"], None]
    ) -> None:
        super().__init__(offer.job, offer.conversation)
        self.errand, self.home = offer.errand, offer.home
        self.can_move = not self.is_constrained
        now = time.monotonic()
        self.arrived_at = now - offer.age
        self.given_up_at = {worker: now - ago for worker, ago in offer.given_up_ago.items()}
        self._outbox = outbox
        self._on_over = on_over
        self._numbers = itertools.count()

    def announce(self, is_output_replayable: bool) -> None:
        self.can_move &= is_output_replayable
        self._tell(taken=Taken(is_output_replayable))

    def begin(self, begun: Begun) -> None:
        if not self.has_begun:
            self.has_begun = True
            self._tell(begun=begun)

    def add(self, token: Token) -> None:
        self._tell(token=token)

    def end(self, outcome: Finished | ServiceError) -> None:
        if isinstance(outcome, Finished):
            self._tell(finished=outcome)
        else:
            self._tell(failure=Failure(outcome.code, str(outcome), outcome.param))
        self.dismiss()

    def suffer(self, setback: Setback) -> None:
        self._tell(setback=setback)
        self.dismiss()

    def dismiss(self) -> None:
        if not self.is_over:
            self.is_over = True
            self._on_over(self)

    def _tell(self, **event: Any) -> None:
        if not self.is_over:
            self._outbox.send(self.home, News(self.errand, next(self._numbers), **event))


class Guests:
    def __init__(self, outbox: RedisWriter) -> None:
        self._outbox = outbox
        self._by_errand: dict[str, Guest] = {}
        self._has_emptied = asyncio.Event()

    def admit(self, offer: Offer, pool: WorkerPool | None) -> None:
        """Run the offer in the pool, or else return it."""
        if offer.errand in self._by_errand:
            return

        def forget(guest: Guest) -> None:
            del self._by_errand[guest.errand]
            if pool:
                pool.release(guest)
            if not self._by_errand:
                self._has_emptied.set()

        guest = self._by_errand[offer.errand] = Guest(offer, self._outbox, forget)
        if not (pool and pool.has_room):
            guest.suffer(Setback("returned"))
        elif member := pool.place(guest):
            guest.announce(member.ability.can_resume)
        else:
            guest.announce(is_output_replayable=True)
            asyncio.get_running_loop().call_later(UNFIT_SECONDS, guest.suffer, Setback("returned"))

    def cancel(self, errand: str) -> None:
        if guest := self._by_errand.get(errand):
            guest.dismiss()

    def homes(self) -> set[str]:
        return {guest.home for guest in self._by_errand.values()}

    def cancel_those_of(self, homes: Collection[str]) -> None:
        for guest in list(self._by_errand.values()):
            if guest.home in homes:
                guest.dismiss()

    async def send_away(self) -> None:
        """Hand back the answers that can continue elsewhere, and wait for the others."""
        for guest in list(self._by_errand.values()):
            if guest.can_move:
                guest.suffer(Setback("moved"))
        if self._by_errand:
            self._has_emptied.clear()
            await self._has_emptied.wait()
