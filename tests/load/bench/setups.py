"""The two ways to put a real worker in front of a generation server."""

from tests.load.bench.hub import Hub
from tests.load.client import Client
from tests.load.rig import joined


async def behind_hub(rig, server, **settings):
    """A scripted coordinator, and its worker."""
    hub = await rig.enter_async_context(Hub())
    worker = await rig.worker([hub], [server], "hub-worker", **settings)
    await hub.linked()
    return hub, worker


async def behind_coordinator(rig, server, **settings):
    """A client, and the URL of a real coordinator."""
    coordinator = await rig.coordinator()
    await rig.worker([coordinator], [server], **settings)
    await joined(coordinator)
    return await rig.enter_async_context(Client()), coordinator.url
