"""An order's jobs, run side by side, as one sequence of events."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from worker.coordinator.frontends.completions.order import Order
from worker.coordinator.service import Begun, Event, Service


class Choices:
    def __init__(self, streams: list[AsyncIterator[Event]]) -> None:
        self._streams = streams
        # Short, so that a slow client's backlog stays with the service, which bounds it.
        self._merged: asyncio.Queue[tuple[int, Event] | Exception] = asyncio.Queue(len(streams))
        self._pumps: list[asyncio.Task[None]] = []

    async def begin(self) -> Begun:
        """The first choice's first event. Call it once, before `next`."""
        begun = await anext(self._streams[0])
        assert isinstance(begun, Begun)
        if len(self._streams) > 1:  # A single choice is spared the detour.
            self._pumps = [asyncio.create_task(self._pump(i)) for i in range(len(self._streams))]
        return begun

    async def next(self) -> tuple[int, Event]:
        """Any choice's index and next event, or its error. Cancelling the wait loses nothing."""
        if not self._pumps:
            return 0, await anext(self._streams[0])
        item = await self._merged.get()
        if isinstance(item, Exception):
            raise item
        return item

    def close(self) -> None:
        for pump in self._pumps:
            pump.cancel()

    async def _pump(self, index: int) -> None:
        try:
            async for event in self._streams[index]:
                await self._merged.put((index, event))
        except Exception as error:
            await self._merged.put(error)


@asynccontextmanager
async def run_choices(service: Service, order: Order) -> AsyncIterator[Choices]:
    """Raises ServiceError. Leaving cancels every job that still runs."""
    async with AsyncExitStack() as stack:
        runs = (service.run(order.request.model, job, order.conversation) for job in order.jobs)
        choices = Choices([await stack.enter_async_context(run) for run in runs])
        stack.callback(choices.close)
        yield choices
