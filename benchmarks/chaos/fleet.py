"""The processes and wires that faults happen to.

safe worker ────────────── safe server     harmed only by poison
veteran ──── two wires ─── two servers     never killed, so that leaks add up
mortals ────────────────── one or two servers each
supervisor ─────────────── its own server  which it starts and restarts
newcomer ───────────────── spare server    runs only to start beside the wrong model
two machines ───────────── one server each with other models, and room for one

The workers are unlike: the first mortal has a small context, the second has the longest and asks a
safety server, and TGI takes no presence penalty.

All workers but the safe one and the machines reach the coordinator through a wire. With Redis,
the wires lead to a second coordinator while it lives, and the first is never harmed. Clients use
both. Without Redis, a twin shares the one coordinator's store, as a successor does. It has a worker
of its own, serves only background clients, and is killed.
"""

import asyncio
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.balancer import Balancer
from benchmarks.chaos.wire import Wire
from benchmarks.process import Process
from benchmarks.rig import joined
from benchmarks.stories import SMALL_CONTEXT

TIMEOUT = 2  # After this long, silence counts as a failure everywhere.
SLOTS = 8
MACHINE_MODELS = ("owl", "fox", "elk")
IMMORTALS_CONTEXT = 4 * SMALL_CONTEXT  # A longer prompt has to go to a mortal.

_IMPATIENT = {
    "MAX_PARALLEL_REQUESTS": SLOTS,
    "HEARTBEAT_TIMEOUT": TIMEOUT,
    "FIRST_TOKEN_TIMEOUT": TIMEOUT,
    "TOKEN_TIMEOUT": TIMEOUT,
    "DRAIN_TIMEOUT": 0.3,  # Some answers finish in time, and some have to be handed over.
}
_IMMORTAL = {"MAX_TOTAL_LENGTH": IMMORTALS_CONTEXT}


@dataclass(frozen=True)
class WiredWorker:
    name: str
    process: Process
    link: Wire


@dataclass(frozen=True)
class Fleet:
    redis: Process | None
    coordinators: list[Process]
    twins: list[Process]
    balancer: Balancer
    veteran: WiredWorker
    mortals: list[WiredWorker]
    supervisor: WiredWorker
    safe_server: Process
    safety_server: Process
    servers: list[Process]
    server_wires: list[Wire]
    spare_server: Process
    start_newcomer: Callable
    machines: list[Process]
    machine_servers: list[Process]
    # A worker keeps to the model that it first meets, so no mortal starts during a swap.
    models_are_right: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def workers(self):
        return [self.veteran, *self.mortals]


async def assemble(rig, workers, with_redis):
    """`workers` counts the safe one and the veteran too, but not the supervisor."""
    redis = await rig.redis(is_persistent=True) if with_redis else None
    async with asyncio.TaskGroup() as tasks:
        starts = [
            tasks.create_task(rig.service(redis, COORDINATOR_HEARTBEAT_TIMEOUT=TIMEOUT)),
            tasks.create_task(rig.server("safe-server", "vllm")),
            tasks.create_task(rig.server("safety-server")),
            tasks.create_task(rig.server("spare-server", "vllm")),
            *(tasks.create_task(rig.server(name, name)) for name in ("tgi", "llamacpp", "vllm")),
        ]
    coordinators, safe_server, safety_server, spare_server, *servers = (s.result() for s in starts)

    twins = []
    if not redis:
        store = rig.folder / "coordinator.data"
        twins.append(await rig.coordinator("twin", COORDINATOR_DATA_DIR=store))

    async def wire(name, *peers):
        return await rig.enter_async_context(Wire(name, peers))

    async def worker(name, replicas, **settings):
        link = await wire(f"{name}'s link", *reversed(coordinators))
        process = await rig.worker([link], replicas, name, **_IMPATIENT | settings)
        return WiredWorker(name, process, link)

    wires = [await wire(f"the wire to {server.name}", server) for server in servers[:2]]
    kinds = [  # With one server, a worker has none to fail over to.
        (servers[2:], {"MAX_TOTAL_LENGTH": SMALL_CONTEXT}),
        (servers[:2], {"ENABLE_SAFETY": "true", "SAFETY_SERVER_URL": safety_server.url}),
    ]
    async with asyncio.TaskGroup() as tasks:
        roomy = _IMMORTAL | {"MAX_PARALLEL_REQUESTS": 2 * SLOTS}
        tasks.create_task(rig.worker(coordinators[:1], [safe_server], "safe-worker", **roomy))
        if twins:
            tasks.create_task(rig.worker(twins, [safe_server], "twins-worker", **roomy))
        own_server = rig.settings_to_run_server("own-server") | {"SERVER_DOWN_TIMEOUT": TIMEOUT}
        supervisor = tasks.create_task(worker("supervisor", [], **_IMMORTAL | own_server))
        starts = [tasks.create_task(worker("veteran", wires, **_IMMORTAL))]
        for number in range(workers - 2):
            replicas, settings = kinds[number % 2]
            starts.append(tasks.create_task(worker(f"mortal-{number}", replicas, **settings)))
    veteran, *mortals = (start.result() for start in starts)
    await joined(coordinators, 1 + workers)
    machine_servers = [
        await rig.swapping_server(f"swapping-server-{number}", MACHINE_MODELS, 0.2, 0.05)
        for number in range(2)
    ]
    told_no_model = _IMPATIENT | {"MODEL_ID": ""}
    machines = [
        await rig.worker(coordinators[:1], [server], f"machine-{number}", **told_no_model)
        for number, server in enumerate(machine_servers)
    ]
    await joined(coordinators, 1 + workers + len(machines) * len(MACHINE_MODELS))
    balancer = Balancer(coordinators)
    link = await wire("newcomer's link", *reversed(coordinators))
    start_newcomer = functools.partial(
        rig.worker, [link], [spare_server], "newcomer", **_IMPATIENT | _IMMORTAL
    )
    return Fleet(
        redis,
        coordinators,
        twins,
        balancer,
        veteran,
        mortals,
        supervisor.result(),
        safe_server,
        safety_server,
        servers,
        wires,
        spare_server,
        start_newcomer,
        machines,
        machine_servers,
    )
