"""What slow machines beside a fast one do to the mean answer, and to a long queue."""

import asyncio
import random
import statistics
import time

from benchmarks.load_client import LoadClient
from benchmarks.orders import Order
from benchmarks.rig import Rig, joined

_SLOTS, _SLOW_SERVERS = 8, 3
_LOADS = [(12, 15), (128, 3)]  # Clients, and the answers that each asks for.
_ORDER = Order(interval=0.005)


async def measure(rig, options):
    rows = []
    for clients, answers in _LOADS:
        alone = await _mean_ms(0, clients, answers, options.redis)
        mixed = await _mean_ms(_SLOW_SERVERS, clients, answers, options.redis)
        rows.append(
            {"clients": clients, "alone, ms": alone, "mixed, ms": mixed, "ratio": mixed / alone}
        )
    return {f"A fast server, alone and beside {_SLOW_SERVERS} that are ten times slower": rows}


async def _mean_ms(slow_servers, clients, answers, with_redis):
    async with Rig() as rig, LoadClient() as client:  # Each fleet starts with nothing measured.
        coordinators = await rig.service(await rig.redis() if with_redis else None)
        for number in range(1 + slow_servers):
            if number:
                (rig.folder / f"server-{number}.slow").touch()
            await rig.worker(
                [coordinators[number % len(coordinators)]],
                [await rig.server(f"server-{number}", "vllm")],
                f"worker-{number}",
                MAX_PARALLEL_REQUESTS=_SLOTS,
            )
        await joined(coordinators, 1 + slow_servers)
        rng, seconds = random.Random(4), []

        async def keep_asking(url):
            for _ in range(answers):
                began_at = time.monotonic()
                (await client.chat(url, _ORDER.messages, max_tokens=rng.randint(30, 90))).checked()
                seconds.append(time.monotonic() - began_at)

        urls = [coordinators[number % len(coordinators)].url for number in range(clients)]
        await asyncio.gather(*map(keep_asking, urls))
    return 1000 * statistics.mean(seconds)
