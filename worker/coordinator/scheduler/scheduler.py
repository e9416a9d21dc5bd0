"""The service behind the API: admits jobs to a queue per model, and drains."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from typing import Protocol

from worker.coordinator.scheduler.model_queue import ModelQueue
from worker.coordinator.scheduler.pending_job import PendingJob
from worker.coordinator.service import (
    AffinityKey,
    Event,
    FailedRequest,
    FleetStatus,
    JobOptions,
    ModelStatus,
    ServedModel,
    ServiceError,
)
from worker.coordinator.settings import CoordinatorSettings
from worker.coordinator.workers.connected_worker import ConnectedWorker
from worker.protocol.job import Job

_SHUTTING_DOWN = "The coordinator is shutting down."


class Peers(Protocol):
    """The other coordinators. They put their workers and backlogs into the scheduler's queues."""

    outage: str | None  # Why they cannot be reached.

    def joined(self, scheduler: "Scheduler") -> AbstractAsyncContextManager[None]:
        """Serve, and close the workers' links, inside this."""

    def now(self) -> float:
        """By a clock that all of them share."""

    def notice(self, queue: ModelQueue, worker: ConnectedWorker | None) -> None:
        """Tell them of the queue's backlog, and of the worker."""

    def count_in_transit(self, model: str) -> int:
        """Jobs on their way to a peer, which may yet return them."""

    async def catch_up(self) -> None:
        """Let news that is on its way arrive, before a request is refused."""

    async def stop_hosting(self) -> None:
        """Return once none of their jobs runs here."""


class NoPeers:
    """For a coordinator on its own."""

    outage: str | None = None

    def joined(self, scheduler: "Scheduler") -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def now(self) -> float:
        return time.monotonic()

    def notice(self, queue: ModelQueue, worker: ConnectedWorker | None) -> None:
        pass

    def count_in_transit(self, model: str) -> int:
        return 0

    async def catch_up(self) -> None:
        pass

    async def stop_hosting(self) -> None:
        pass


class Scheduler:
    """The one implementation of `Service`, with or without peers."""

    def __init__(self, settings: CoordinatorSettings, peers: Peers) -> None:
        self.queues: dict[str, ModelQueue] = {}  # They outlive their workers, which may restart.
        self._settings = settings
        self._peers = peers
        self._open: dict[PendingJob, ModelQueue] = {}
        self._is_draining = False
        self._drained = asyncio.Event()
        self._early_arrivals: set[asyncio.Event] = set()
        self._failures: list[FailedRequest] = []
        self.start_grace()

    def start_grace(self) -> None:
        """For a while, an unknown model's workers may still be on their way."""
        self._grace_ends_at = time.monotonic() + self._settings.coordinator_startup_grace

    def queue(self, model: str) -> ModelQueue:
        """This makes the model known."""
        if model not in self.queues:
            timeout = self._settings.coordinator_queue_timeout
            self.queues[model] = ModelQueue(model, timeout, self._peers.notice)
            self._wake_early_arrivals()
        return self.queues[model]

    async def is_ready(self) -> bool:
        return not (self._is_draining or self._peers.outage)

    async def models(self) -> list[ServedModel]:
        self._require_peers()
        served = (
            each for each in self.queues.values() if each.local_workers or each.remote_workers
        )
        return [ServedModel(queue.model, queue.created) for queue in served]

    def knows(self, model: str) -> bool:
        return model in self.queues

    def declare(self, models: Iterable[str]) -> None:
        for model in models:
            self.queue(model)

    def report_failure(self, failure: FailedRequest) -> None:
        self._failures = [failure, *self._failures[:49]]

    async def set_drained(self, worker_name: str, is_drained: bool) -> bool:
        raise ServiceError("unavailable", "Workers cannot be drained yet.")

    def share(self) -> list[ModelStatus]:
        return [queue.local_status() for queue in self.queues.values()]

    async def status(self) -> FleetStatus:
        models = [each.status() for each in self.queues.values()]
        return FleetStatus(await self.is_ready(), models, failures=self._failures)

    @asynccontextmanager
    async def run(
        self, model: str, job: Job, options: JobOptions | AffinityKey
    ) -> AsyncIterator[AsyncIterator[Event]]:
        affinity = options if isinstance(options, AffinityKey) else options.affinity
        queue = await self._find_queue(model)
        pending = PendingJob(job, affinity, self._peers.now(), queue.requeue)
        self._open[pending] = queue
        try:
            queue.submit(pending)
            if self._is_past_the_bound(pending, queue):
                await self._peers.catch_up()
                if self._is_past_the_bound(pending, queue):
                    message = "Too many requests are waiting for this model."
                    raise ServiceError("queue_full", message)
            yield pending
        finally:
            queue.withdraw(pending, "The client left.")
            del self._open[pending]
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
            for pending, queue in self._open.items():
                queue.withdraw(pending, _SHUTTING_DOWN)
        await self._peers.stop_hosting()  # Until now, our workers have served everyone.

    def _require_peers(self) -> None:
        if self._peers.outage:
            raise ServiceError("unavailable", self._peers.outage)

    def _is_past_the_bound(self, pending: PendingJob, queue: ModelQueue) -> bool:
        if pending not in queue.waiting:
            return False
        ahead = queue.count_ahead(pending) + self._peers.count_in_transit(queue.model)
        return ahead >= self._settings.coordinator_queue_size

    async def _find_queue(self, model: str) -> ModelQueue:
        if not (self.knows(model) or self._peers.outage):
            await self._peers.catch_up()
            await self._wait_out_the_grace(model)
        if self._is_draining:
            raise ServiceError("unavailable", _SHUTTING_DOWN)
        self._require_peers()
        if not self.knows(model):
            known = ", ".join(self.queues) or "none, as no worker has connected"
            message = f"The model {model[:200]!r} is unknown. Known models: {known}."
            raise ServiceError("model_not_found", message, "model")
        return self.queues[model]

    async def _wait_out_the_grace(self, model: str) -> None:
        while not (self.knows(model) or self._is_draining):
            if (patience := self._grace_ends_at - time.monotonic()) <= 0:
                return
            if len(self._early_arrivals) >= self._settings.coordinator_queue_size:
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
