"""What a token and a request cost the coordinators and Redis, with simulated workers."""

import asyncio

from benchmarks.bench.figures import INTERVAL, RATE, stream_figures
from benchmarks.bench.simulated import simulated_workers
from benchmarks.load_client import LoadClient
from benchmarks.orders import Order
from benchmarks.rig import joined

_SLOTS = 32
_REQUEST_STREAMS, _REQUESTS_EACH = 8, 250
_BACKGROUND = [{"role": "system", "content": "word " * 800}]  # 4 kB, like a real prompt.


async def measure(rig, options):
    redis = await rig.redis() if options.redis else None
    coordinators = await rig.service(redis)
    front, back = coordinators[0], coordinators[-1]
    processes = {"coordinator": front}
    if redis:
        processes = {"client's coordinator": front, "worker's": back, "Redis": redis}

    async def cost(units, askers):
        before = {name: process.cpu_seconds for name, process in processes.items()}
        results = await asyncio.gather(*askers)
        spent = {name: process.cpu_seconds - before[name] for name, process in processes.items()}
        return {name: 1e6 * seconds / units for name, seconds in spent.items()}, results

    async def tokens(streams):
        length, messages = RATE * options.seconds, Order(interval=INTERVAL).messages
        askers = (client.chat(front.url, messages, max_tokens=length) for _ in range(streams))
        costs, replies = await cost(streams * length, askers)
        return {"streams": streams, **costs, **stream_figures(replies), "MB": front.megabytes}

    async def ask_in_turn():
        for _ in range(_REQUESTS_EACH):
            (await client.chat(front.url, _BACKGROUND + Order().messages, max_tokens=1)).checked()

    workers = max(options.streams) // _SLOTS + 1
    async with LoadClient() as client, simulated_workers(back.url, workers, _SLOTS):
        await joined([back], workers)
        requests = _REQUEST_STREAMS * _REQUESTS_EACH
        costs, _ = await cost(requests, (ask_in_turn() for _ in range(_REQUEST_STREAMS)))
        return {
            "CPU µs per request of 4 kB, with a one-token answer": [{"requests": requests} | costs],
            f"CPU µs per token, at {RATE} tokens/s per stream": [
                await tokens(streams) for streams in sorted(options.streams)
            ],
        }
