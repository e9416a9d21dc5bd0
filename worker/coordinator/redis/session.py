"""One unbroken stretch of contact with Redis, under an id of its own.

No command is ever retried. Any failure ends the session, and to its peers that is the death of a
coordinator. So there is one way to recover, and nothing can arrive twice.
"""

import asyncio
import time
import uuid
from collections.abc import Callable, Coroutine
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import RedisError

from worker.coordinator.redis.board import BLOCK_MS, Entry
from worker.coordinator.redis.errands import Errands
from worker.coordinator.redis.guests import Guests
from worker.coordinator.redis.messages import (
    KEY_SECONDS,
    Cancel,
    News,
    Offer,
    Share,
    key,
    read_batch,
)
from worker.coordinator.redis.outbox import RedisWriter
from worker.coordinator.redis.registry import Registry, lease

_BATCHES_PER_READ = 64


class RedisSession:
    def __init__(self, redis: Redis, report: Callable[[], list[Share]]) -> None:
        self.id = uuid.uuid4().hex
        self.redis = redis
        self.outbox = RedisWriter(redis, self.id)
        self.registry = Registry(self.outbox, self.id, report)
        self.errands = Errands(self.outbox, self.id)
        self.guests = Guests(self.outbox)
        self._inbox = key("inbox", self.id)
        self._read_up_to = b"0"
        self._left_behind: list[Entry] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._failures: asyncio.Queue[Exception] = asyncio.Queue()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Until `close`. If it raises, so does `until_failure`."""

        def report(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self._failures.put_nowait(error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(report)

    async def until_failure(self) -> Exception:
        return await self._failures.get()

    async def join(self) -> None:
        self.outbox.write(
            ("XADD", self._inbox, "MAXLEN", 0, "*", "json", ""),  # Makes an empty stream.
            ("EXPIRE", self._inbox, KEY_SECONDS),
        )
        await self.registry.join()

    async def read_inbox(self, on_offer: Callable[[Offer], None]) -> None:
        while True:
            reply: Any = await self.redis.xread(
                {self._inbox: self._read_up_to}, count=_BATCHES_PER_READ, block=BLOCK_MS
            )
            for self._read_up_to, fields in reply[0][1] if reply else ():
                batch = read_batch(fields[b"json"])
                for message in batch.messages:
                    match message:
                        case News():
                            self.errands.hear(batch.sender, message)
                        case Cancel():
                            self.guests.cancel(message.errand)
                        case Offer():
                            on_offer(message)

    async def beat(self, stall_timeout: float) -> None:
        """Read the registry, and give up on whoever is gone from it."""
        # Only these are sure to have registered before the reading.
        partners = self.errands.hosts() | self.guests.homes()
        await self.registry.beat()
        dead = partners - self.registry.peers.keys()
        self.errands.give_up_on(dead, silent_since=time.monotonic() - stall_timeout)
        self.guests.cancel_those_of(dead)
        self.outbox.write(
            ("XTRIM", self._inbox, "MINID", self._read_up_to),
            ("XDEL", self._inbox, self._read_up_to),
            ("EXPIRE", self._inbox, KEY_SECONDS),
            then=_require_inbox,
        )

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self.registry.close()
        self.guests.cancel_those_of(self.guests.homes())
        self._left_behind = self.errands.entries()
        self.errands.abandon()
        while self._tasks:  # Under Python 3.11, redis-py can swallow a cancellation.
            await asyncio.wait(self._tasks, timeout=0.1)
            for task in self._tasks:
                task.cancel()

    async def sweep(self) -> None:
        """After `close`: free our memory and our places in the queues. Raises RedisError."""
        pipeline = self.redis.pipeline(transaction=False)  # A full Redis refuses transactions.
        pipeline.delete(lease(self.id), self._inbox)
        for entry in self._left_behind:
            pipeline.xdel(*entry)
        await pipeline.execute()


def _require_inbox(replies: list[Any]) -> None:
    if not replies[-1]:
        raise RedisError("this coordinator's inbox was lost")
