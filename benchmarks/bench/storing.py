"""What storing a response costs, and the time to fetch one among very many."""

import asyncio
import random
import time

import msgspec

from benchmarks.bench.figures import INTERVAL, RATE, percentile_ms, stream_figures
from benchmarks.bench.setups import behind_coordinator
from benchmarks.load_client import TimedReply
from benchmarks.orders import Order
from benchmarks.rig import MODEL
from worker.coordinator.redis.mailbox import redis_client
from worker.coordinator.store.redis import RedisStore
from worker.coordinator.store.sqlite import SqliteStore
from worker.coordinator.store.store import Limits

_MODES = {"not stored": {"store": False}, "stored": {}, "background": {"background": True}}
_ORDER = Order(interval=INTERVAL)


async def measure(rig, options):
    redis, streams = await rig.redis() if options.redis else None, max(options.streams)
    client, url = await behind_coordinator(
        rig,
        await rig.server(),
        redis,
        MAX_PARALLEL_REQUESTS=streams,
        MAX_TOTAL_LENGTH=1000 + RATE * options.seconds,
    )
    url, http, rows = f"{url}/v1/responses", client.http, []
    for mode, fields in _MODES.items():
        short = [await _stream(http, url, 1, fields) for _ in range(20 * options.repeats)]
        many = (_stream(http, url, RATE * options.seconds, fields) for _ in range(streams))
        figures = stream_figures([reply for reply, _, _ in await asyncio.gather(*many)])
        whole = percentile_ms([seconds for _, seconds, _ in short], 50)
        rows.append({"mode": mode, "one-token response p50 ms": whole} | figures)

    if redis:
        store = RedisStore(redis_client(redis.url), Limits())
    else:
        store = SqliteStore(rig.folder / "coordinator.data", Limits())
    sample = await store.get(short[0][2])
    ids = [f"resp_{random.randbytes(12).hex()}" for _ in range(options.stored)]
    for each in ids:
        await store.put(sample._replace(id=each))
    await store.close()
    seconds = [await _fetch(http, f"{url}/{each}") for each in random.choices(ids, k=1000)]
    fetches = {f"p{percent} ms": percentile_ms(seconds, percent) for percent in (50, 99)}
    return {
        f"One short stream at a time, and {streams} at {RATE} tokens/s": rows,
        f"A fetch among {options.stored:,} responses of {sample.size} bytes": [fetches],
    }


async def _stream(http, url, tokens, fields):
    """The reply, the time until its last event, and its id."""
    body = {"model": MODEL, "input": _ORDER.messages, "stream": True, "max_output_tokens": tokens}
    reply = TimedReply()
    async with http.post(url, json=body | fields, raise_for_status=True) as response:
        rest = b""
        async for data in response.content.iter_any():  # The last lines are too long to read alone.
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    event = msgspec.json.decode(line.removeprefix(b"data:"))
                    reply.add_text(event.get("delta"))
    last = event["response"]
    if (last["status"], last["store"]) != ("incomplete", fields.get("store", True)):
        raise RuntimeError(f"A response ended as {last['status']}, with store: {last['store']}")
    return reply, time.monotonic() - reply.asked_at, last["id"]


async def _fetch(http, url):
    began_at = time.monotonic()
    async with http.get(url, raise_for_status=True) as response:
        await response.read()
    return time.monotonic() - began_at
