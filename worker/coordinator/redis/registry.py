"""Which coordinators are alive, and what each serves: one expiring key for each."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import msgspec
from redis.exceptions import RedisError

from worker.coordinator.redis.messages import KEY_SECONDS, Share, key
from worker.coordinator.redis.outbox import Command, RedisWriter
from worker.protocol import codec

LEASE_SECONDS = 5  # A coordinator that is silent for this long counts as dead.
_BEAT_SECONDS = 0.5
_MIN_BEAT_SECONDS = 0.05

_INDEX = key("coordinators")
_SHARES = msgspec.json.Decoder(list[Share])


class Registry:
    def __init__(self, outbox: RedisWriter, own_id: str, report: Callable[[], list[Share]]) -> None:
        self.peers: dict[str, list[Share]] = {}
        self.redis_time_ms = 0
        self._outbox = outbox
        self._id = own_id
        self._report = report
        self._is_wanted = asyncio.Event()
        self._next_beat = asyncio.Event()

    async def join(self) -> None:
        self._outbox.write(self._publish(self._report(), "NX"), ("SADD", _INDEX, self._id))
        await self.beat()

    async def leave(self) -> None:
        """The lease is left to expire, so that peers read our last messages before they miss us."""
        self._report = list
        await self._outbox.ask(self._publish([], "XX"))

    async def beat(self) -> None:
        """Renew our lease, and read everyone's. Raises RedisError."""
        done, self._next_beat = self._next_beat, asyncio.Event()
        self._is_wanted.clear()
        try:
            await self._renew_and_read()
        finally:
            done.set()

    async def until_due(self) -> None:
        await asyncio.sleep(_MIN_BEAT_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(_BEAT_SECONDS):
                await self._is_wanted.wait()

    def announce(self) -> None:
        """Tell peers what we serve, without waiting for the next beat."""
        self._outbox.write(self._publish(self._report(), "XX"))

    def hurry(self) -> None:
        self._is_wanted.set()

    async def look(self) -> None:
        """Until `peers` is newer than this call, or the registry is closed."""
        self.hurry()
        await self._next_beat.wait()

    def close(self) -> None:
        self._next_beat.set()

    async def _renew_and_read(self) -> None:
        was_alive, was_unlisted, _, members, (seconds, _) = await self._outbox.ask(
            self._publish(self._report(), "XX"),
            ("SADD", _INDEX, self._id),
            ("EXPIRE", _INDEX, KEY_SECONDS),
            ("SMEMBERS", _INDEX),
            ("TIME",),
        )
        if was_unlisted or not was_alive:  # Either way, peers may have counted us as dead.
            raise RedisError("this coordinator's registration was lost")
        self.redis_time_ms = 1000 * seconds
        ids = sorted(member.decode() for member in members)
        [reports] = await self._outbox.ask(("MGET", *map(lease, ids)))
        self.peers = {}
        for coordinator, report in zip(ids, reports, strict=True):
            if report is None:
                self._outbox.write(("SREM", _INDEX, coordinator))
            elif coordinator != self._id:
                self.peers[coordinator] = _SHARES.decode(report)

    def _publish(self, shares: list[Share], condition: str) -> Command:
        return "SET", lease(self._id), codec.encode(shares), "EX", LEASE_SECONDS, condition


def lease(coordinator: str) -> str:
    return key("coordinator", coordinator)
