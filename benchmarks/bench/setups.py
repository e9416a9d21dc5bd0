"""The two ways to put a real worker in front of a generation server."""

from benchmarks.bench.hub import Hub
from benchmarks.load_client import LoadClient
from benchmarks.rig import joined


async def behind_hub(rig, server, **settings):
    """A scripted coordinator, and its worker."""
    hub = await rig.enter_async_context(Hub())
    worker = await rig.worker([hub], [server], "hub-worker", **settings)
    await hub.linked()
    return hub, worker


async def behind_coordinator(rig, server, redis=None, **settings):
    """A client, and the URL of a real coordinator. With `redis`, the worker is on another."""
    coordinators = await rig.service(redis)
    await rig.worker(coordinators[-1:], [server], **settings)
    await joined(coordinators)
    return await rig.enter_async_context(LoadClient()), coordinators[0].url
