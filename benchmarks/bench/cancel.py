"""How soon the generation server learns that nobody wants an answer any more."""

import asyncio
import contextlib
import functools
import random
import time

from benchmarks.bench.figures import INTERVAL, percentile_ms
from benchmarks.bench.setups import behind_coordinator, behind_hub
from benchmarks.orders import Order

_PHASES = {"mid-stream": Order(interval=INTERVAL), "during prefill": Order(prefill=60)}
_TOKENS = 1000


async def measure(rig, options):
    server = await rig.server()
    client, url = await behind_coordinator(rig, server)
    hub, _ = await behind_hub(rig, server)
    causes = {
        "a client hangs up": functools.partial(_hang_up_after, client, url),
        "a cancel frame": functools.partial(_cancel_after, hub),
    }
    rows = []
    for cause, request in causes.items():
        for phase, order in _PHASES.items():
            seconds = [await _abort(server, request(order)) for _ in range(4 * options.repeats)]
            figures = {"p50 ms": percentile_ms(seconds, 50), "longest ms": 1000 * max(seconds)}
            rows.append({"cause": f"{cause} {phase}"} | figures)
    return {"Until the generation server sees the abort": rows}


async def _abort(server, request):
    since = server.log_size
    async with request:
        await server.logs("began", since)
        await asyncio.sleep(INTERVAL * random.uniform(2, 3))  # Anywhere between two tokens.
        given_up_at = time.monotonic()
    return float((await server.logs(r"aborted (\S+)\n", since))[1]) - given_up_at


@contextlib.asynccontextmanager
async def _hang_up_after(client, url, order):
    asking = asyncio.create_task(client.chat(url, order.messages, max_tokens=_TOKENS))
    try:
        yield
    finally:
        asking.cancel()


@contextlib.asynccontextmanager
async def _cancel_after(hub, order):
    pending = await hub.send(order.messages, _TOKENS)
    yield
    await hub.cancel(pending)
