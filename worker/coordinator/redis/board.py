"""One model's queue in Redis: two streams of offers, which all coordinators read as one group."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from redis.asyncio import Redis
from redis.exceptions import RedisError

from worker.coordinator.redis.messages import KEY_SECONDS, Offer, key
from worker.coordinator.redis.outbox import OnReplies, RedisWriter
from worker.coordinator.redis.registry import LEASE_SECONDS
from worker.protocol import codec

BLOCK_MS = 1000

_GROUP = "coordinators"
_CONSUMER = "any"  # One name for all, or Redis would keep a consumer for each that ever lived.
# Redis may evict a stream, and a peer make it anew before we miss it. To tell the two apart, each
# has a second group that nobody reads, at a random position.
_BIRTHMARK = "birthmark"
_OFFER = msgspec.json.Decoder(Offer)


class Entry(NamedTuple):
    stream: str
    id: bytes


class Board:
    """An entry is removed once its home has been told who claimed it."""

    def __init__(self, redis: Redis, outbox: RedisWriter, model: str) -> None:
        self._redis = redis
        self._outbox = outbox
        self._streams = (key("front", model), key("queue", model))
        self._seen: dict[Any, Any] = dict.fromkeys(self._streams, b"0")
        self._birthmarks: dict[str, bytes] = {}
        for stream in self._streams:
            outbox.write(
                ("XGROUP", "CREATE", stream, _GROUP, 0, "MKSTREAM"),
                ("XGROUP", "CREATE", stream, _BIRTHMARK, random.getrandbits(60)),
            )
            self._renew(stream)

    def post(self, offer: Offer, at_the_front: bool, then: Callable[[Entry, int], None]) -> None:
        """`then` also gets the number of offers that wait, this one included."""
        stream = self._streams[not at_the_front]

        def posted(replies: list[Any]) -> None:
            entry_id, front, back, *claimed = replies
            then(Entry(stream, entry_id), front + back - sum(each["pending"] for each in claimed))

        self._outbox.write(
            ("XADD", stream, "NOMKSTREAM", "*", "json", codec.encode(offer)),
            *(("XLEN", each) for each in self._streams),
            *(("XPENDING", each, _GROUP) for each in self._streams),
            then=posted,
        )

    def remove(self, entry: Entry, then: OnReplies | None = None) -> None:
        self._outbox.write(("XACK", entry.stream, _GROUP, entry.id), ("XDEL", *entry), then=then)

    async def claim(self, count: int) -> list[tuple[Entry, Offer]]:
        """The oldest offers that nobody else has, up to `count`."""
        claimed: list[tuple[Entry, Offer]] = []
        for stream in self._streams:
            if wanted := count - len(claimed):
                reply: Any = await self._redis.xreadgroup(_GROUP, _CONSUMER, {stream: ">"}, wanted)
                claimed += _offers(stream, reply[0][1] if reply else [])
        return claimed

    async def reclaim(self, count: int) -> list[tuple[Entry, Offer]]:
        """Offers whose claimer died before it told their homes."""
        claimed = []
        for stream in self._streams:
            reply = await self._redis.xautoclaim(
                stream, _GROUP, _CONSUMER, 1000 * LEASE_SECONDS, count=count
            )
            claimed += _offers(stream, reply[1])
        return claimed

    async def until_posted(self) -> None:
        """Or for BLOCK_MS. This claims nothing, since the room may be gone by then."""
        reply: Any = await self._redis.xread(self._seen, count=1, block=BLOCK_MS)
        for stream, [(entry_id, _)] in reply:
            self._seen[stream.decode()] = entry_id

    def keep(self, since_ms: int) -> None:
        """Renew the streams, without offers so old that only a dead home can have left them."""
        for stream in self._streams:
            self._outbox.write(("XTRIM", stream, "MINID", max(since_ms, 0)))
            self._renew(stream)

    def _renew(self, stream: str) -> None:
        def check(replies: list[Any]) -> None:
            positions = {group["name"].decode(): group["last-delivered-id"] for group in replies[0]}
            if self._birthmarks.setdefault(stream, positions[_BIRTHMARK]) != positions[_BIRTHMARK]:
                raise RedisError("a queue was lost")

        self._outbox.write(("XINFO GROUPS", stream), ("EXPIRE", stream, KEY_SECONDS), then=check)


def _offers(stream: str, entries: Any) -> list[tuple[Entry, Offer]]:
    return [
        (Entry(stream, entry_id), _OFFER.decode(fields[b"json"])) for entry_id, fields in entries
    ]
