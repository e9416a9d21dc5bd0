"""Takes one model's offers off the board, as long as this coordinator's workers have room."""

import asyncio
import time
from collections.abc import Callable

from worker.coordinator.redis.board import Board, Entry
from worker.coordinator.redis.messages import Offer
from worker.coordinator.redis.session import RedisSession
from worker.coordinator.workers.pool import WorkerPool

_MAX_CLAIM = 32
_RECLAIM_SECONDS = 1


class Consumer:
    def __init__(
        self,
        session: RedisSession,
        board: Board,
        pool: WorkerPool,
        on_offer: Callable[[Offer], None],
    ) -> None:
        self._session = session
        self._board = board
        self._pool = pool
        self._on_offer = on_offer
        self._may_have_room = asyncio.Event()
        self._is_caught_up = False
        self._claiming = 0
        self._is_stopped = False
        session.spawn(self._run())

    @property
    def has_spare_room(self) -> bool:
        """Whether a newcomer can have a worker of ours without overtaking anybody."""
        return self._is_caught_up and self._room() > self._claiming

    def wake(self) -> None:
        self._may_have_room.set()

    def stop(self) -> None:
        """What is being claimed just now is still passed on."""
        self._is_stopped = True

    def _room(self) -> int:
        return 0 if self._is_stopped else sum(member.room for member in self._pool.members)

    async def _run(self) -> None:
        await self._session.outbox.ask(("PING",))  # By then, the board's group exists.
        reclaim_at = 0.0
        while True:
            while not (room := self._room()):
                self._is_caught_up = False
                self._may_have_room.clear()
                await self._may_have_room.wait()
            # Half is left for newcomers, so that they need not go through Redis meanwhile.
            self._claiming = min((room + 1) // 2, _MAX_CLAIM)
            claimed = await self._board.claim(self._claiming)
            self._is_caught_up = len(claimed) < self._claiming
            await self._take(claimed)
            self._claiming = 0
            if self._is_caught_up:
                await self._board.until_posted()
            if time.monotonic() > reclaim_at and self._room():
                reclaim_at = time.monotonic() + _RECLAIM_SECONDS
                await self._take(await self._board.reclaim(_MAX_CLAIM))

    async def _take(self, claimed: list[tuple[Entry, Offer]]) -> None:
        if not all(self._is_alive(offer.home) for _, offer in claimed):
            await self._session.registry.look()  # It may only be new.
        for entry, offer in claimed:
            self._board.remove(entry)
            if self._is_alive(offer.home):
                self._on_offer(offer)

    def _is_alive(self, home: str) -> bool:
        return home == self._session.id or home in self._session.registry.peers
