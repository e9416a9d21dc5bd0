"""Writes to Redis, in order, without making the writer wait."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import ResponseError

from worker.coordinator.redis.messages import Batch, Message, key
from worker.protocol import codec

BATCH_SECONDS = 0.002  # The pause after a write, in which the next batch gathers.

Command = tuple[str | bytes | int, ...]
OnReplies = Callable[[list[Any]], None]


class RedisWriter:
    def __init__(self, redis: Redis, sender: str) -> None:
        self._redis = redis
        self._sender = sender
        self._writes: list[tuple[tuple[Command, ...], OnReplies | None]] = []
        self._mail: dict[str, list[Message]] = defaultdict(list)
        self._has_work = asyncio.Event()

    def write(self, *commands: Command, then: OnReplies | None = None) -> None:
        """All that is written in one turn of the event loop takes effect together."""
        self._writes.append((commands, then))
        self._has_work.set()

    async def ask(self, *commands: Command) -> list[Any]:
        """Never returns if Redis fails, so call it only in a task that the failure cancels."""
        replies: asyncio.Queue[list[Any]] = asyncio.Queue()
        self.write(*commands, then=replies.put_nowait)
        return await replies.get()

    def send(self, coordinator: str, message: Message) -> None:
        self._mail[coordinator].append(message)
        self._has_work.set()

    async def run(self) -> None:
        """Raises RedisError."""
        while True:
            await self._has_work.wait()
            await self._flush()
            await asyncio.sleep(BATCH_SECONDS)

    async def _flush(self) -> None:
        for coordinator, messages in self._mail.items():
            inbox, batch = key("inbox", coordinator), codec.encode(Batch(self._sender, messages))
            # Only its owner makes an inbox, so that it can tell when Redis has lost one.
            self.write(("XADD", inbox, "NOMKSTREAM", "*", "json", batch))
        writes, self._writes = self._writes, []
        self._mail.clear()
        self._has_work.clear()

        transaction = self._redis.pipeline()
        for commands, _ in writes:
            for command in commands:
                transaction.execute_command(*command)
        replies = await transaction.execute(raise_on_error=False)
        for reply in replies:
            # There is no way to create a consumer group only if it is missing.
            if isinstance(reply, ResponseError) and "BUSYGROUP" not in str(reply):
                raise reply
        in_order = iter(replies)
        for commands, then in writes:
            own = [next(in_order) for _ in commands]
            if then:
                then(own)
