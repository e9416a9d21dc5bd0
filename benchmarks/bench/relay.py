"""The worker alone, between a scripted server and a scripted coordinator."""

import asyncio

from benchmarks.bench.figures import INTERVAL, RATE, stream_figures, token_times
from benchmarks.bench.setups import behind_hub
from benchmarks.orders import Order

_SHORT_ANSWER = 100
_FAST = Order(interval=0.001)


async def measure(rig, options):
    hub, worker = await behind_hub(
        rig,
        await rig.server(),
        MAX_PARALLEL_REQUESTS=max(options.streams),
        MAX_TOTAL_LENGTH=1000 + max(options.long_answer, RATE * options.seconds),
    )
    await hub.ask(_FAST.messages, _SHORT_ANSWER)  # Warms up.
    return {
        f"The worker, at {RATE} tokens/s per stream": [
            await _burst(hub, worker, streams, RATE * options.seconds)
            for streams in sorted(options.streams)
        ],
        "One stream at 1,000 tokens/s, with each request's own cost": [
            await _in_turn(hub, worker, length, answers=max(1, options.long_answer // length))
            for length in (_SHORT_ANSWER, options.long_answer)
        ],
    }


async def _burst(hub, worker, streams, tokens):
    cpu_before = worker.cpu_seconds
    messages = Order(interval=INTERVAL).messages
    replies = await asyncio.gather(*(hub.ask(messages, tokens) for _ in range(streams)))
    return {
        "streams": streams,
        **_cost(worker.cpu_seconds - cpu_before, replies),
        **stream_figures(replies),
        "memory MB": worker.megabytes,
    }


async def _in_turn(hub, worker, length, answers):
    cpu_before = worker.cpu_seconds
    replies = [await hub.ask(_FAST.messages, length) for _ in range(answers)]
    return {"tokens per answer": length, **_cost(worker.cpu_seconds - cpu_before, replies)}


def _cost(cpu_seconds, replies):
    return {"CPU µs/token": 1e6 * cpu_seconds / len(token_times(replies))}
