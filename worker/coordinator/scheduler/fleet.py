"""The service of one coordinator on its own: a queue per model, and the drain."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from worker.coordinator.scheduler.pending_job import PendingJob
from worker.coordinator.scheduler.queue import Queue
from worker.coordinator.service import (
    Conversation,
    Event,
    FleetStatus,
    Model,
    ModelStatus,
    ServiceError,
)
from worker.coordinator.settings import CoordinatorSettings
from worker.coordinator.workers.pool import WorkerPool
from worker.protocol.job import Job

_SHUTTING_DOWN = "The coordinator is shutting down."


class Fleet:
    def __init__(self, settings: CoordinatorSettings) -> None:
        self._queue_size = settings.coordinator_queue_size
        self._queue_timeout = settings.coordinator_queue_timeout
        self._queues: dict[str, Queue] = {}  # They outlive their workers: a restart costs a wait.
        self._open: dict[PendingJob, Queue] = {}
        self._is_draining = False
        self._drained = asyncio.Event()
        self._grace = settings.coordinator_startup_grace
        self._early_arrivals: set[asyncio.Event] = set()
        self._start_grace()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Serve, and close the workers' links, inside this."""
        yield

    def pool(self, model: str) -> WorkerPool:
        """For a worker to join. This makes the model known."""
        return self._queue(model).pool

    async def is_ready(self) -> bool:
        return not self._is_draining

    async def models(self) -> list[Model]:
        served = (model.name for model in (await self.status()).models if model.workers)
        return [Model(name, self._queues[name].created) for name in served]

    def knows(self, model: str) -> bool:
        return model in self._queues

    def share(self) -> list[ModelStatus]:
        return [queue.status() for queue in self._queues.values()]

    async def status(self) -> FleetStatus:
        return FleetStatus(await self.is_ready(), self.share())

    @asynccontextmanager
    async def run(
        self, model: str, job: Job, conversation: Conversation
    ) -> AsyncIterator[AsyncIterator[Event]]:
        if not self.knows(model):
            await self._look_for(model)
        if self._is_draining:
            raise ServiceError("unavailable", _SHUTTING_DOWN)
        if (queue := self._queues.get(model)) is None:
            known = ", ".join(self._queues) or "none, as no worker has connected"
            message = f"The model {model[:200]!r} is unknown. Known models: {known}."
            raise ServiceError("model_not_found", message, "model")
        ticket = PendingJob(job, conversation)
        self._open[ticket] = queue
        try:
            await queue.submit(ticket)
            yield ticket
        finally:
            queue.withdraw(ticket, "The client left.")
            del self._open[ticket]
            if self._is_draining and not self._open:
                self._drained.set()

    async def drain(self) -> None:
        """Refuse new jobs and wait for the rest. Cancelling it fails them."""
        self._is_draining = True
        self._wake_early_arrivals()
        try:
            if self._open:
                await self._drained.wait()
        finally:
            for ticket, queue in self._open.items():
                queue.withdraw(ticket, _SHUTTING_DOWN)

    def _queue(self, model: str) -> Queue:
        if model not in self._queues:
            self._queues[model] = self._new_queue(model)
            self._wake_early_arrivals()
        return self._queues[model]

    def _new_queue(self, model: str) -> Queue:
        return Queue(model, self._queue_size, self._queue_timeout)

    def _start_grace(self) -> None:
        self._grace_ends_at = time.monotonic() + self._grace

    async def _look_for(self, model: str) -> None:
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
