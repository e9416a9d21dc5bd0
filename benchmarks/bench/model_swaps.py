"""Model loads for interleaved requests to a server with room for one, directly and through us."""

import asyncio
import time

from benchmarks.load_client import LoadClient
from benchmarks.rig import joined

_MODELS = ("owl", "fox")
_REQUESTS = 24
_MESSAGES = [{"role": "user", "content": "Hi"}]


async def measure(rig, options):
    client = await rig.enter_async_context(LoadClient())
    direct, shared = [
        await rig.swapping_server(name, _MODELS, load_seconds=1) for name in ("direct", "shared")
    ]
    coordinator = await rig.coordinator()
    worker = await rig.worker([coordinator], [shared], MODEL_ID="")
    await joined([coordinator], len(_MODELS))

    async def ask_directly(model):
        body = {"model": model, "messages": _MESSAGES}
        async with client.http.post(f"{direct.url}/api/chat", json=body) as response:
            response.raise_for_status()
            await response.read()

    async def ask_through_us(model):
        (await client.chat(coordinator.url, _MESSAGES, model=model)).checked()

    rows = []
    for path, server, ask in ("direct", direct, ask_directly), ("relayed", shared, ask_through_us):
        began_at = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for number in range(_REQUESTS):
                tasks.create_task(ask(_MODELS[number % len(_MODELS)]))
                await asyncio.sleep(0.01)  # So that they arrive in this order.
        loads = server.log().count("loading ")
        rows.append({"path": path, "loads": loads, "seconds": time.monotonic() - began_at})
    worker.kill()

    many = await rig.swapping_server("many", [f"model-{number}" for number in range(20)], 0)
    worker = await rig.worker([coordinator], [many], "machine", MODEL_ID="")
    await joined([coordinator], len(_MODELS) + 20)
    for number in range(20):
        await ask_through_us(f"model-{number}")
    cpu_seconds = worker.cpu_seconds
    await asyncio.sleep(options.seconds)
    idle_share = (worker.cpu_seconds - cpu_seconds) / options.seconds
    return {
        f"{_REQUESTS} requests for two models in turn; a load takes 1 s": rows,
        "A worker that has served 20 models": [{"MB": worker.megabytes, "idle cores": idle_share}],
    }
