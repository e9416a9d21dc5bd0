"""One model's queue, shared by all coordinators. While Redis is away, it is the one in memory."""

import asyncio
import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from worker.coordinator.redis.board import Board
from worker.coordinator.redis.consumer import Consumer
from worker.coordinator.redis.errands import Errand
from worker.coordinator.redis.guests import UNFIT_SECONDS
from worker.coordinator.redis.messages import Offer, Share
from worker.coordinator.redis.registry import LEASE_SECONDS
from worker.coordinator.redis.session import RedisSession
from worker.coordinator.scheduler.pending_job import PendingJob, Setback
from worker.coordinator.scheduler.queue import FULL, Queue
from worker.coordinator.service import ServiceError
from worker.coordinator.workers.connected_worker import Ability
from worker.protocol.job import Job

NO_REDIS = "The coordinator cannot reach Redis. Try again shortly."

_HOME_ADVANTAGE = 0.25  # As a share of slots: how much busier ours may be than a peer's workers.
_CLAIM_SECONDS = 0.25  # Past the bound, an offer stays this long, in case a worker is free.


class _Contact(NamedTuple):
    session: RedisSession
    board: Board
    consumer: Consumer


class SharedQueue(Queue):
    def __init__(self, model: str, size: int, timeout: float) -> None:
        super().__init__(model, size, timeout)
        self._contact: _Contact | None = None
        self._is_hosting = True
        self._has_had_workers = False
        self._worker_count = 0
        self._peers: dict[str, Share] = {}
        self._loads: dict[str, float] = {}  # The peers', with what we have sent since they said.

    def attach(self, session: RedisSession) -> None:
        board = Board(session.redis, session.outbox, self.model)
        self._contact = _Contact(session, board, Consumer(session, board, self.pool, self.take))
        if not self._is_hosting:
            self.stop_hosting()
        for ticket in self._waiting:
            session.errands.post(self._errand(ticket), board, at_the_front=True)

    def detach(self) -> None:
        self._contact = None
        self._peers, self._loads = {}, {}

    def stop_hosting(self) -> None:
        self._is_hosting = False
        if self._contact:
            self._contact.consumer.stop()

    def fail_waiting(self, reason: str) -> None:
        self._dispatch()
        for ticket in list(self._waiting):
            self.withdraw(ticket, reason)

    def report(self) -> Share:
        abilities = frozenset(member.ability for member in self.pool.members)
        return Share(self.status(), abilities, self._has_had_workers)

    def follow(self, peers: dict[str, Share], redis_time_ms: int) -> None:
        """Called after each reading of the registry."""
        self._peers = peers
        self._loads = {peer: _load(share) for peer, share in peers.items()}
        if self._contact:
            self._contact.board.keep(redis_time_ms - int(1000 * (self._timeout + LEASE_SECONDS)))

    def take(self, offer: Offer) -> None:
        """Give one of our workers an offer that was claimed or sent to us."""
        assert self._contact
        session = self._contact.session
        if offer.home != session.id:
            session.guests.admit(offer, self.pool if self._is_hosting else None)
        elif (errand := session.errands.by_id.get(offer.errand)) and not errand.host:
            if self.pool.place(errand.ticket):  # Our own, so its tokens skip Redis.
                session.errands.call_off(errand.ticket)
                self._stop_waiting(errand.ticket)
            else:
                self._loop.call_later(UNFIT_SECONDS, self._post_again, session, errand)

    def withdraw(self, ticket: PendingJob, reason: str) -> None:
        super().withdraw(ticket, reason)
        if self._contact:
            self._contact.session.errands.call_off(ticket)

    def _abilities(self) -> Iterable[Ability]:
        theirs = (share.abilities for share in self._peers.values())
        return itertools.chain(super()._abilities(), *theirs)

    async def _admit(self, ticket: PendingJob) -> None:
        if self._contact is None:
            raise ServiceError("unavailable", NO_REDIS)
        session, board, consumer = self._contact
        errand = self._errand(ticket)
        if consumer.has_spare_room:
            if peer := self._far_idler_peer(ticket.job):
                self._wait(ticket)
                session.errands.send(errand, peer)
                return
            if self.pool.place(ticket):
                return
        self._wait(ticket)
        session.errands.post(errand, board, at_the_front=False)
        await errand.has_position.wait()
        if errand.position > self._size:
            with suppress(TimeoutError):
                await asyncio.wait_for(errand.has_left_the_queue.wait(), _CLAIM_SECONDS)
            if not errand.has_left_the_queue.is_set():
                raise ServiceError("queue_full", FULL)

    def _far_idler_peer(self, job: Job) -> str | None:
        able = [
            peer
            for peer, share in self._peers.items()
            if not all(ability.cannot_honour(job) for ability in share.abilities)
        ]
        if not able:
            return None
        members = self.pool.members
        own_load = sum(len(m.attempts) for m in members) / sum(max(m.slots, 0) for m in members)
        peer = min(able, key=self._loads.__getitem__)
        if self._loads[peer] + _HOME_ADVANTAGE >= min(own_load, 1):
            return None
        self._loads[peer] += 1 / sum(_slots(self._peers[peer]))
        return peer

    def _dispatch(self) -> None:
        is_new = not self._has_had_workers and bool(self.pool.members)
        self._has_had_workers |= is_new
        if self._contact is None:
            super()._dispatch()
            return
        if is_new:  # Until peers know, their clients get 404.
            self._contact.session.registry.announce()
        self._contact.consumer.wake()
        if self._worker_count != len(self.pool.members):
            self._worker_count = len(self.pool.members)
            self._contact.session.registry.hurry()

    def _wait_at_the_front(self, ticket: PendingJob) -> None:
        if self.pool.place(ticket):
            return
        super()._wait_at_the_front(ticket)
        if self._contact:
            session, board, _ = self._contact
            session.errands.post(self._errand(ticket), board, at_the_front=True)

    def _post_again(self, session: RedisSession, errand: Errand) -> None:
        if errand.id in session.errands.by_id and not errand.host:
            session.errands.call_off(errand.ticket)
            self._take_back(errand.ticket, Setback("returned"))

    def _errand(self, ticket: PendingJob) -> Errand:
        return Errand(ticket, self.model, self._stop_waiting, self._take_back)


def _slots(share: Share) -> Iterator[int]:
    return (worker.slots for worker in share.status.workers)


def _load(share: Share) -> float:
    slots = sum(_slots(share))
    return sum(worker.running for worker in share.status.workers) / slots if slots else 1
