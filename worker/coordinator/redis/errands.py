"""At a ticket's home: the tries at having it run elsewhere."""

import asyncio
import time
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from loguru import logger

from worker.coordinator.redis.board import Board, Entry
from worker.coordinator.redis.messages import Cancel, News, Offer
from worker.coordinator.redis.outbox import RedisWriter
from worker.coordinator.scheduler.pending_job import PendingJob, Setback
from worker.coordinator.service import ServiceError


@dataclass(eq=False)
class Errand:
    ticket: PendingJob
    model: str
    on_taken: Callable[[PendingJob], None]
    on_setback: Callable[[PendingJob, Setback], None]
    # An id per try, so that no late news can pass for part of a later one.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    host: str | None = None
    posting: tuple[Board, Entry] | None = None
    position: int = 0  # In the queue, when it was posted.
    has_position: asyncio.Event = field(default_factory=asyncio.Event)  # Or never will.
    has_left_the_queue: asyncio.Event = field(default_factory=asyncio.Event)
    news_count: int = 0
    heard_at: float = field(default_factory=time.monotonic)
    is_output_replayable: bool = True


class Errands:
    """A ticket has one errand at most."""

    def __init__(self, outbox: RedisWriter, home: str) -> None:
        self.by_id: dict[str, Errand] = {}
        self._by_ticket: dict[PendingJob, Errand] = {}
        self._being_removed: set[Entry] = set()
        self._outbox = outbox
        self._home = home

    def post(self, errand: Errand, board: Board, at_the_front: bool) -> None:
        def posted(entry: Entry, position: int) -> None:
            errand.posting, errand.position = (board, entry), position
            errand.has_position.set()
            if errand.id not in self.by_id:
                self._remove(board, entry)

        board.post(self._open(errand), at_the_front, then=posted)

    def send(self, errand: Errand, host: str) -> None:
        errand.host = host
        self._outbox.send(host, self._open(errand))

    def call_off(self, ticket: PendingJob) -> None:
        if errand := self._by_ticket.get(ticket):
            self._close(errand)
            if errand.host:
                self._outbox.send(errand.host, Cancel(errand.id))
            elif errand.posting:
                self._remove(*errand.posting)

    def hear(self, host: str, news: News) -> None:
        errand = self.by_id.get(news.errand)
        if errand is None or errand.host not in (None, host):
            if not news.is_last:
                self._outbox.send(host, Cancel(news.errand))
            return
        errand.host, errand.heard_at = host, time.monotonic()
        errand.has_left_the_queue.set()
        if news.number != errand.news_count:
            self._interrupt(errand, "part of it was lost in Redis")
            return
        errand.news_count += 1
        if news.is_last:
            self._close(errand)
        _apply(errand, news)
        if errand.ticket.is_over:
            self.call_off(errand.ticket)

    def hosts(self) -> set[str]:
        return {errand.host for errand in self.by_id.values() if errand.host}

    def entries(self) -> list[Entry]:
        """Those of ours that may still be on a board."""
        posted = (errand.posting[1] for errand in self.by_id.values() if errand.posting)
        return [*posted, *self._being_removed]

    def give_up_on(self, dead_hosts: Collection[str], silent_since: float) -> None:
        for errand in list(self.by_id.values()):
            if errand.host in dead_hosts or (errand.host and errand.heard_at < silent_since):
                self._interrupt(errand, "its worker's coordinator was lost")

    def abandon(self) -> None:
        """Redis is gone. The tickets that were only waiting go on waiting."""
        for errand in list(self.by_id.values()):
            if errand.host:
                self._interrupt(errand, "the connection to Redis was lost")
            else:
                self._close(errand)

    def _open(self, errand: Errand) -> Offer:
        ticket, now = errand.ticket, time.monotonic()
        self.by_id[errand.id] = self._by_ticket[ticket] = errand
        return Offer(
            errand.id,
            self._home,
            errand.model,
            ticket.job,
            ticket.conversation,
            age=now - ticket.arrived_at,
            given_up_ago={worker: now - then for worker, then in ticket.given_up_at.items()},
        )

    def _remove(self, board: Board, entry: Entry) -> None:
        self._being_removed.add(entry)
        board.remove(entry, then=lambda _: self._being_removed.discard(entry))

    def _close(self, errand: Errand) -> None:
        del self.by_id[errand.id], self._by_ticket[errand.ticket]
        errand.has_position.set()
        errand.has_left_the_queue.set()

    def _interrupt(self, errand: Errand, reason: str) -> None:
        logger.info("An answer was interrupted: {}", reason)
        self.call_off(errand.ticket)
        setback = Setback("interrupted", reason, is_output_replayable=errand.is_output_replayable)
        errand.on_setback(errand.ticket, setback)


def _apply(errand: Errand, news: News) -> None:
    ticket = errand.ticket
    if news.token:
        ticket.add(news.token)
    elif news.taken:
        errand.is_output_replayable = news.taken.is_output_replayable
        errand.on_taken(ticket)
    elif news.begun:
        ticket.begin(news.begun)
    elif news.finished:
        ticket.end(news.finished)
    elif failure := news.failure:
        ticket.end(ServiceError(failure.code, failure.message, failure.param))
    elif news.setback:
        errand.on_setback(ticket, news.setback)
