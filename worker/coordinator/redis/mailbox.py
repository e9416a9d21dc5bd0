"""All that is kept in Redis: a lease and an inbox per coordinator, and the set of their ids."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from worker.coordinator.redis.batches import PeerBatch, read_batch
from worker.protocol import codec
from worker.runtime.exits import ConfigError

REDIS_TIMEOUT = 3
LEASE_SECONDS = 5  # A coordinator that is silent for this long counts as dead.
_BATCHES_PER_READ = 8  # A backlog should wait in Redis, not here.
_KEY_SECONDS = 30  # Every key expires at most this long after its last use.

# The number goes up when a batch changes in a way that running coordinators cannot read.
_PREFIX = "inference:4:"
_INDEX, _LEASE, _INBOX = (_PREFIX + name for name in ("coordinators", "coordinator:", "inbox:"))


def redis_client(url: str) -> Redis:
    """Raises ConfigError."""
    try:
        client: Redis = Redis.from_url(
            url,
            protocol=2,
            socket_timeout=REDIS_TIMEOUT,
            socket_connect_timeout=REDIS_TIMEOUT,
            retry=Retry(NoBackoff(), retries=0),
        )
        # Checks the URL's options, without connecting.
        client.connection_pool.make_connection()  # type: ignore[no-untyped-call]
    except (ValueError, TypeError):  # Their messages may quote the password.
        raise ConfigError(
            "Bad setting. REDIS_URL: expected a URL such as redis://host:6379/0"
        ) from None
    if str(client.connection_pool.connection_kwargs["protocol"]) != "2":  # The URL's wins.
        raise ConfigError("Bad setting. REDIS_URL: only protocol=2 works, so leave `protocol` out")
    return client


class Mailbox:
    """A coordinator's presence in Redis, for one unbroken stretch of contact.

    Every method raises RedisError, and no command is retried. After a failure the coordinator opens
    a new mailbox under a new id, and to its peers the old one has died. So there is one way to
    recover, and nothing can arrive twice.
    """

    def __init__(self, redis: Redis) -> None:
        self.id = uuid.uuid4().hex
        self._redis = redis
        self._lease, self._inbox = _LEASE + self.id, _INBOX + self.id
        self._read_up_to = b"0"

    async def open(self) -> float:
        """Return how far Redis's clock is ahead of `time.monotonic`."""
        *_, (seconds, microseconds) = await self._transact(
            ("XADD", self._inbox, "MAXLEN", 0, "*", "json", ""),  # Makes an empty stream.
            ("EXPIRE", self._inbox, _KEY_SECONDS),
            ("SET", self._lease, "", "EX", LEASE_SECONDS),
            ("SADD", _INDEX, self.id),
            ("EXPIRE", _INDEX, _KEY_SECONDS),
            ("TIME",),
        )
        return float(seconds + microseconds / 1e6 - time.monotonic())

    async def renew(self) -> set[str]:
        """Renew the lease, drop what was read, and return the ids of the living peers."""
        had_lease, was_unlisted, had_inbox, listed, *_ = await self._transact(
            ("SET", self._lease, "", "EX", LEASE_SECONDS, "XX"),
            ("SADD", _INDEX, self.id),
            ("EXPIRE", self._inbox, _KEY_SECONDS),
            ("SMEMBERS", _INDEX),
            ("EXPIRE", _INDEX, _KEY_SECONDS),
            ("XTRIM", self._inbox, "MINID", self._read_up_to),
            ("XDEL", self._inbox, self._read_up_to),
        )
        if was_unlisted or not (had_lease and had_inbox):  # Peers may have counted us as dead.
            raise RedisError("this coordinator's registration was lost")
        ids = [each.decode() for each in listed]
        leases = await self._redis.mget([_LEASE + each for each in ids])
        dead = {each for each, lease in zip(ids, leases, strict=True) if lease is None}
        if dead:
            await self._transact(("SREM", _INDEX, *dead))
        return set(ids) - dead - {self.id}

    async def send(self, batches: dict[str, PeerBatch]) -> None:
        # Only its owner makes an inbox, so that it can tell when Redis has lost one.
        await self._transact(
            *(
                ("XADD", _INBOX + peer, "NOMKSTREAM", "*", "json", codec.encode(batch))
                for peer, batch in batches.items()
            )
        )

    async def receive(self) -> AsyncIterator[PeerBatch]:
        while True:
            reply: Any = await self._redis.xread(
                {self._inbox: self._read_up_to}, _BATCHES_PER_READ, block=1000
            )
            for self._read_up_to, fields in reply[0][1] if reply else ():
                yield read_batch(fields[b"json"])

    async def remove(self) -> None:
        """Free the memory, and let peers give up on this id at once. A full Redis allows it."""
        await self._redis.delete(self._lease, self._inbox)

    async def _transact(self, *commands: tuple[str | bytes | int, ...]) -> list[Any]:
        transaction = self._redis.pipeline()
        for command in commands:
            transaction.execute_command(*command)
        return await transaction.execute()
