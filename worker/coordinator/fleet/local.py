"""The service of one coordinator on its own, in memory."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from worker.coordinator.fleet.pool import Pool
from worker.coordinator.fleet.ticket import Ticket
from worker.coordinator.service import Conversation, Event, FleetStatus, Model, ServiceError
from worker.protocol.job import Job

_SHUTTING_DOWN = "The coordinator is shutting down."


class LocalFleet:
    def __init__(self, queue_size: int, queue_timeout: float, startup_grace: float) -> None:
        self._queue_size = queue_size
        self._queue_timeout = queue_timeout
        self._pools: dict[str, Pool] = {}  # Outlive their workers, so a restart costs only a wait.
        self._open: dict[Ticket, Pool] = {}
        self._is_draining = False
        self._drained = asyncio.Event()
        self._grace_ends_at = time.monotonic() + startup_grace
        self._early_arrivals: set[asyncio.Event] = set()

    def pool(self, model: str) -> Pool:
        """For a worker to join. This makes the model known."""
        if model not in self._pools:
            self._pools[model] = Pool(model, self._queue_size, self._queue_timeout)
            self._wake_early_arrivals()
        return self._pools[model]

    async def is_ready(self) -> bool:
        return not self._is_draining

    async def models(self) -> list[Model]:
        return [Model(name, pool.created) for name, pool in self._pools.items() if pool.members]

    def knows(self, model: str) -> bool:
        return model in self._pools

    async def status(self) -> FleetStatus:
        return FleetStatus(await self.is_ready(), [pool.status() for pool in self._pools.values()])

    @asynccontextmanager
    async def run(
        self, model: str, job: Job, conversation: Conversation
    ) -> AsyncIterator[AsyncIterator[Event]]:
        await self._allow_for_reconnection(model)
        if self._is_draining:
            raise ServiceError("unavailable", _SHUTTING_DOWN)
        if (pool := self._pools.get(model)) is None:
            known = ", ".join(self._pools) or "none, as no worker has connected"
            message = f"The model {model[:200]!r} is unknown. Known models: {known}."
            raise ServiceError("model_not_found", message, "model")
        ticket = pool.submit(job, conversation)
        self._open[ticket] = pool
        try:
            yield ticket
        finally:
            pool.withdraw(ticket, "The client left.")
            del self._open[ticket]
            if self._is_draining and not self._open:
                self._drained.set()

    async def drain(self, timeout: float) -> None:
        """Refuse new jobs and wait for the rest. At the deadline, or if cancelled, fail them."""
        self._is_draining = True
        self._wake_early_arrivals()
        try:
            if self._open:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._drained.wait(), timeout)
        finally:
            for ticket, pool in self._open.items():
                pool.withdraw(ticket, _SHUTTING_DOWN)

    async def _allow_for_reconnection(self, model: str) -> None:
        """Just after a restart, an unknown model's workers may still be on their way."""
        while not (self.knows(model) or self._is_draining):
            if (patience := self._grace_ends_at - time.monotonic()) <= 0:
                return
            if len(self._early_arrivals) >= self._queue_size:
                raise ServiceError("queue_full", "Too many requests are waiting for a worker.")
            self._early_arrivals.add(news := asyncio.Event())
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), patience)
            finally:
                self._early_arrivals.remove(news)

    def _wake_early_arrivals(self) -> None:
        for news in self._early_arrivals:
            news.set()
