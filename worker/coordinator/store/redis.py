"""The store in Redis, for all coordinators that share it. redis.lua does the work."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from importlib import resources
from typing import Any

from msgspec import json, msgpack
from redis.asyncio import Redis
from redis.exceptions import RedisError

from worker.coordinator.store.store import (
    EVENTS_PER_READ,
    EXPIRIES_PER_CALL,
    FORMAT,
    LEASE_SECONDS,
    TALLY_PERIODS,
    Limits,
    Step,
    StoredResponse,
    StoreError,
    StoreFullError,
    Tally,
    Turn,
    UsageRow,
    later_format,
)

_CONNECTIONS = 16
_REWRITE_SECONDS = 3600  # At least, between rewrites of the append-only file: each forks Redis.
_COUNTS = ("requests", "prompt_tokens", "completion_tokens")


class RedisStore:
    def __init__(self, client: Redis, limits: Limits) -> None:
        self._client = client
        self._limits = limits
        self._connections = asyncio.Semaphore(_CONNECTIONS)
        source = (resources.files(__package__) / "redis.lua").read_text()
        self._script = client.register_script(source)
        self._has_deleted, self._rewrite_at = False, 0.0

    async def put(self, response: StoredResponse, first: Step | None = None) -> None:
        size = response.size + (_size_of(first) if first else 0)
        job = (first.runner, LEASE_SECONDS, first.entry, _packed(first.events)) if first else ()
        self._require_room(await self._call("put", *self._limits, size, *response, *job))

    async def get(self, response_id: str) -> StoredResponse | None:
        owner, created_at, previous_id, *data = await self._call("get", response_id)
        if owner is None:
            return None
        facts = owner.decode(), float(created_at), previous_id.decode()
        return StoredResponse(response_id, *facts, *data)

    async def chain(self, response_id: str) -> list[Turn] | None:
        if (turns := await self._call("chain", response_id)) is None:
            return None
        return [Turn(float(created_at), *items) for _, created_at, *items in reversed(turns)]

    async def delete(self, response_id: str) -> None:
        await self._call("delete", response_id)
        self._has_deleted = True

    async def expire(self, before: float) -> int:
        count = int(await self._call("expire", before, EXPIRIES_PER_CALL))
        self._has_deleted |= count > 0
        if self._has_deleted and count < EXPIRIES_PER_CALL and time.monotonic() >= self._rewrite_at:
            await self._rewrite_file()
        return count

    async def claim(self, runner: str) -> list[str]:
        return [each.decode() for each in await self._call("claim", runner, LEASE_SECONDS)]

    async def seize(self, response_id: str, runner: str) -> None:
        await self._call("seize", response_id, runner, LEASE_SECONDS)

    async def release(self, runner: str) -> None:
        await self._call("release", runner)

    async def journal(self, response_id: str) -> list[bytes]:
        return list(await self._call("journal", response_id))

    async def append(self, response_id: str, step: Step) -> bool:
        space = self._limits.bytes_per_key, self._limits.bytes_in_all, _size_of(step)
        data = step.entry, _packed(step.events), step.body, step.output
        reply = await self._call("append", *space, response_id, step.runner, step.position, *data)
        self._require_room(reply)
        return bool(reply)

    async def events(self, response_id: str, start: int) -> list[bytes] | None:
        events = await self._call("events", response_id, start, start + EVENTS_PER_READ - 1)
        return None if events is None else list(events)

    async def add_usage(self, rows: Sequence[UsageRow]) -> None:
        counts = [
            (str(row.hour), _field(row, name), str(getattr(row, name)))
            for row in rows
            for name in _COUNTS
        ]
        await self._call("add_usage", msgpack.encode(counts))

    async def usage(self, since: float, until: float) -> list[UsageRow]:
        rows: dict[tuple[int, str, str], dict[str, int]] = defaultdict(dict)
        for hour, fields in await self._call("usage", since, until):
            for field, count in zip(fields[::2], fields[1::2], strict=True):
                key, model, name = json.decode(field)
                rows[int(hour), key, model][name] = int(count)
        return sorted(
            UsageRow(*group, *(counts[name] for name in _COUNTS)) for group, counts in rows.items()
        )

    async def add_tallies(self, tallies: Sequence[Tally]) -> None:
        amounts = [
            (step, start, json.encode((measure, subject)).decode(), str(amount))
            for step, start, measure, subject, amount in tallies
        ]
        await self._call("add_tallies", msgpack.encode(amounts), TALLY_PERIODS)

    async def tallies(self, step: int, first: int, last: int) -> list[Tally]:
        tallies = []
        for start, fields in await self._call("tallies", step, first, last):
            for field, amount in zip(fields[::2], fields[1::2], strict=True):
                measure, subject = json.decode(field)
                tallies.append(Tally(step, start, measure, subject, int(amount)))
        return tallies

    async def set_drained(self, worker_name: str, is_drained: bool) -> None:
        await self._call("set_drained", worker_name, int(is_drained))

    async def drained(self) -> set[str]:
        return {each.decode() for each in await self._call("drained")}

    async def close(self) -> None:
        await self._client.aclose()

    async def _call(self, operation: str, *arguments: Any) -> Any:
        try:
            async with self._connections:
                later, *reply = await self._script(args=[FORMAT, operation, *arguments])
        except (RedisError, OSError) as error:
            raise StoreError(f"The store in Redis failed with {type(error).__name__}") from None
        if later:
            raise later_format(later)
        return reply[0]

    async def _rewrite_file(self) -> None:
        """The append-only file keeps deleted text, and Redis rewrites it only once it is large."""
        self._has_deleted, self._rewrite_at = False, time.monotonic() + _REWRITE_SECONDS
        with suppress(RedisError, OSError):  # A hosted Redis may not allow it.
            if (await self._client.info("persistence")).get("aof_enabled"):
                await self._client.bgrewriteaof()

    def _require_room(self, reply: object) -> None:
        if reply == b"memory":
            raise StoreFullError("Redis has used half of its maxmemory")
        if isinstance(reply, bytes):
            raise self._limits.refusal(reply.decode())


def _size_of(step: Step) -> int:
    return sum(map(len, [step.entry, *step.events, step.body, step.output]))


def _packed(events: Sequence[bytes]) -> bytes:
    """Lua takes only so many arguments, and its MessagePack has strings but no bytes."""
    return msgpack.encode([event.decode() for event in events])


def _field(row: UsageRow, count: str) -> str:
    return json.encode((row.key, row.model, count)).decode()
