"""The whole path through a real coordinator, against calling the scripted server directly."""

import asyncio

from benchmarks.bench.figures import INTERVAL, RATE, percentile_ms, stream_figures
from benchmarks.bench.setups import behind_coordinator
from benchmarks.orders import Order

_ORDER = Order(interval=INTERVAL)
_SUSTAINED_SHARE = 0.98
_SUSTAINED_DELAY_MS = 150


async def measure(rig, options):
    server = await rig.server()
    client, url = await behind_coordinator(
        rig,
        server,
        await rig.redis() if options.redis else None,
        MAX_PARALLEL_REQUESTS=max(options.streams),
        MAX_TOTAL_LENGTH=1000 + RATE * options.seconds,
    )
    paths = {
        "direct": lambda tokens: client.generate(server.url, _ORDER, tokens),
        "relayed": lambda tokens: client.chat(url, _ORDER.messages, max_tokens=tokens),
    }
    first_tokens = await _first_tokens(paths, 20 * options.repeats)
    bursts = [
        {"path": name} | await _burst(ask, streams, RATE * options.seconds)
        for streams in sorted(options.streams)
        for name, ask in paths.items()
    ]
    return {
        "The first token of one stream": first_tokens,
        f"Sustained: {_SUSTAINED_SHARE:.0%} of {RATE} tokens/s per stream, "
        f"with a p99 delay under {_SUSTAINED_DELAY_MS} ms": bursts,
    }


async def _first_tokens(paths, count):
    seconds = {name: [] for name in paths}
    for _ in range(count):
        for name, ask in paths.items():
            seconds[name].append((await ask(2)).checked().first_token_seconds)
    medians = {name: percentile_ms(samples, 50) for name, samples in seconds.items()}
    medians["added"] = medians["relayed"] - medians["direct"]
    return [{"path": name, "p50 ms": median} for name, median in medians.items()]


async def _burst(ask, streams, tokens):
    figures = stream_figures(await asyncio.gather(*(ask(tokens) for _ in range(streams))))
    is_sustained = (
        figures["tokens/s"] >= _SUSTAINED_SHARE * streams * RATE
        and figures["delay p99 ms"] < _SUSTAINED_DELAY_MS
    )
    return {"streams": streams, **figures, "sustained": is_sustained}
