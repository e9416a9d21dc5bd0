"""Fast streams, as from a small model on a large GPU, through a coordinator and a worker."""

import asyncio

from benchmarks.bench.figures import stream_figures
from benchmarks.load_client import LoadClient
from benchmarks.orders import Order
from benchmarks.rig import joined

_RATE = 200  # Tokens a second, per stream.
_QUIET_STREAMS = 4


async def measure(rig, options):
    tokens = _RATE * options.seconds
    server = await rig.server()
    coordinators = await rig.service(await rig.redis() if options.redis else None)
    limits = {"MAX_PARALLEL_REQUESTS": max(_QUIET_STREAMS, *options.streams)}
    worker = await rig.worker(coordinators[-1:], [server], MAX_TOTAL_LENGTH=1000 + tokens, **limits)
    await joined(coordinators)
    client = await rig.enter_async_context(LoadClient())
    url, messages = coordinators[0].url, Order(interval=1 / _RATE).messages
    await client.chat(url, messages, max_tokens=2)  # Warms up.

    def cpu_seconds():
        return worker.cpu_seconds, sum(each.cpu_seconds for each in coordinators)

    rows = []
    for streams in sorted({_QUIET_STREAMS, *options.streams}):
        before = cpu_seconds()
        asks = (client.chat(url, messages, max_tokens=tokens) for _ in range(streams))
        replies = await asyncio.gather(*asks)
        figures, total = stream_figures(replies), streams * tokens
        costs = [
            1e6 * (now - then) / total for then, now in zip(before, cpu_seconds(), strict=True)
        ]
        rows.append(
            {
                "streams": streams,
                "worker µs/token": costs[0],
                "coordinator µs/token": costs[1],
                "tokens per chunk": total / sum(len(reply.arrivals) for reply in replies),
                **figures,
            }
        )
    return {f"At {_RATE} tokens/s per stream": rows}
