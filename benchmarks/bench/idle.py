"""One coordinator with many idle workers, which all reconnect at once after it is killed."""

import asyncio
import resource
import time

from benchmarks.bench.simulated import simulated_workers
from benchmarks.load_client import LoadClient
from benchmarks.orders import Order
from benchmarks.process import until


async def measure(rig, options):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    coordinators = await rig.service(await rig.redis() if options.redis else None)
    front, back = coordinators[0], coordinators[-1]
    empty_megabytes = back.megabytes
    async with (
        LoadClient() as client,
        simulated_workers(back.url, options.idle, slots=8) as workers,
    ):

        async def seconds_until_serving():
            began_at = time.monotonic()
            await until(lambda: all(worker.is_linked for worker in workers), "all links")
            (await client.chat(front.url, Order().messages, max_tokens=2)).checked()
            return time.monotonic() - began_at

        await seconds_until_serving()
        cpu_before = back.cpu_seconds
        await asyncio.sleep(options.seconds)
        row = {
            "workers": len(workers),
            "linked": await client.gauge(back.url, "coordinator_workers"),
            "CPU %": 100 * (back.cpu_seconds - cpu_before) / options.seconds,
            "memory MB": back.megabytes,
            "without workers": empty_megabytes,
        }
        back.kill()
        await until(lambda: not any(worker.is_linked for worker in workers), "the links to end")
        await back.start()
        row["seconds to serve again"] = await seconds_until_serving()
        row["linked again"] = await client.gauge(back.url, "coordinator_workers")
    return {"Idle workers on one coordinator": [row]}
