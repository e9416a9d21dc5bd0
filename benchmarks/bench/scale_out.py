"""The throughput of 8 real workers against one, each with a server of a fixed speed."""

import asyncio
import time
from collections import Counter

from benchmarks.balancer import Balancer
from benchmarks.bench.figures import INTERVAL, RATE
from benchmarks.load_client import LoadClient
from benchmarks.orders import Order
from benchmarks.rig import joined

_WORKERS = 8
_SLOTS = 4
_CLIENTS_PER_SLOT = 2  # So that a request always waits for a slot that becomes free.
_ANSWER_TOKENS = 50


async def measure(rig, options):
    coordinators = await rig.service(await rig.redis() if options.redis else None)
    balancer = Balancer(coordinators)
    client = await rig.enter_async_context(LoadClient())

    async def add_worker(number):
        server = await rig.server(f"server-{number}", slots=_SLOTS)
        # With two coordinators, the second has half the clients but a quarter of the workers.
        coordinator = coordinators[-1 if number % 4 == 3 else 0]
        await rig.worker([coordinator], [server], f"worker-{number}", MAX_PARALLEL_REQUESTS=_SLOTS)

    rows, running = [], 0
    for count in (1, _WORKERS):
        await asyncio.gather(*map(add_worker, range(running, count)))
        await joined(coordinators, running := count)
        speed, answers = await _saturate(client, balancer, count, options.seconds)
        least = min(answers[f"worker-{number}"] for number in range(count))
        rows.append(
            {
                "workers": count,
                "tokens/s": speed,
                "times one worker": speed / rows[0]["tokens/s"] if rows else 1.0,
                "least share, % of even": 100 * least * count / answers.total(),
            }
        )
    return {f"Each server runs {_SLOTS} streams at {RATE} tokens/s": rows}


async def _saturate(client, balancer, workers, seconds):
    """Tokens a second, and answers by worker."""
    answers, arrivals = Counter(), []
    begins_at = time.monotonic() + 1
    ends_at = begins_at + seconds

    async def keep_asking(number):
        while time.monotonic() < ends_at:
            messages = Order(interval=INTERVAL).messages
            fields = {"max_tokens": _ANSWER_TOKENS, "chat_id": f"chat-{number}"}
            reply = (await client.chat(balancer.pick().url, messages, **fields)).checked()
            answers[reply.worker] += 1
            arrivals.extend(reply.arrivals)

    await asyncio.gather(*map(keep_asking, range(workers * _SLOTS * _CLIENTS_PER_SLOT)))
    tokens = sum(len(text.split()) for at, text in arrivals if begins_at <= at < ends_at)
    return tokens / seconds, answers
