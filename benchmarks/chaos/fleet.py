"""The processes and wires that faults happen to.

safe worker ────────────── safe server     never harmed
veteran ──── two wires ─── two servers     never killed, so that leaks add up
mortals ────────────────── one or two servers each

All workers but the safe one reach the coordinator through a wire. With Redis, the wires lead to a
second coordinator while it lives, and the first is never harmed. Clients use both.
"""

import asyncio
from dataclasses import dataclass

from benchmarks.balancer import Balancer
from benchmarks.chaos.wire import Wire
from benchmarks.process import Process
from benchmarks.rig import joined

TIMEOUT = 2  # After this long, silence counts as a failure everywhere.
SLOTS = 8

_IMPATIENT = {
    "MAX_PARALLEL_REQUESTS": SLOTS,
    "HEARTBEAT_TIMEOUT": TIMEOUT,
    "FIRST_TOKEN_TIMEOUT": TIMEOUT,
    "TOKEN_TIMEOUT": TIMEOUT,
    "DRAIN_TIMEOUT": 0.3,  # Some answers finish in time, and some have to be handed over.
}


@dataclass(frozen=True)
class WiredWorker:
    name: str
    process: Process
    link: Wire


@dataclass(frozen=True)
class Fleet:
    redis: Process | None
    coordinators: list[Process]
    balancer: Balancer
    veteran: WiredWorker
    mortals: list[WiredWorker]
    servers: list[Process]
    server_wires: list[Wire]

    @property
    def workers(self):
        return [self.veteran, *self.mortals]


async def assemble(rig, workers, with_redis):
    """`workers` counts the safe one and the veteran too."""
    redis = await rig.redis() if with_redis else None
    async with asyncio.TaskGroup() as tasks:
        starts = [
            tasks.create_task(rig.service(redis, COORDINATOR_HEARTBEAT_TIMEOUT=TIMEOUT)),
            tasks.create_task(rig.server("safe-server")),
            *(tasks.create_task(rig.server(name, name)) for name in ("tgi", "llamacpp", "vllm")),
        ]
    coordinators, safe_server, *servers = (start.result() for start in starts)

    async def wire(name, *peers):
        return await rig.enter_async_context(Wire(name, peers))

    async def worker(name, replicas):
        link = await wire(f"{name}'s link", *reversed(coordinators))
        return WiredWorker(name, await rig.worker([link], replicas, name, **_IMPATIENT), link)

    wires = [await wire(f"the wire to {server.name}", server) for server in servers[:2]]
    choices = [servers[2:], servers[:2]]  # With one server, a worker has none to fail over to.
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(
            rig.worker(coordinators[:1], [safe_server], "safe-worker", MAX_PARALLEL_REQUESTS=SLOTS)
        )
        starts = [tasks.create_task(worker("veteran", wires))]
        for number in range(workers - 2):
            starts.append(tasks.create_task(worker(f"mortal-{number}", choices[number % 2])))
    veteran, *mortals = (start.result() for start in starts)
    await joined(coordinators, workers)
    return Fleet(redis, coordinators, Balancer(coordinators), veteran, mortals, servers, wires)
