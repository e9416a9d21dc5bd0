"""The service behind the API: admits jobs to a queue per model, and drains."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from worker.coordinator.scheduler import reports
from worker.coordinator.scheduler.fleet_log import DrainOrder, FleetLog, newest_first
from worker.coordinator.scheduler.model_queue import ModelQueue
from worker.coordinator.scheduler.peers import Peers
from worker.coordinator.scheduler.pending_job import PendingJob
from worker.coordinator.scheduler.policy import fit_kinds
from worker.coordinator.service import (
    AbsentWorker,
    FailedRequest,
    FleetStatus,
    JobListener,
    JobOptions,
    ModelStatus,
    ServedModel,
    ServiceError,
    plain_error,
)
from worker.coordinator.settings import CoordinatorSettings
from worker.coordinator.workers.connected_worker import ConnectedWorker, readable_name
from worker.protocol.job import GenerateJob, Job

MAX_MODELS = 256  # That workers can make known.
ABSENCE_SECONDS = 900  # For so long, the status shows a worker that left or was refused.

_SHUTTING_DOWN = "The coordinator is shutting down."


class Scheduler:
    """The fleet as the API sees it, whether one coordinator serves it or many."""

    def __init__(self, settings: CoordinatorSettings, peers: Peers) -> None:
        self.queues: dict[str, ModelQueue] = {}  # They outlive their workers, which may restart.
        self.fleet_log = FleetLog()
        self._settings = settings
        self._peers = peers
        self._open: dict[PendingJob, ModelQueue] = {}
        self._running: Counter[str] = Counter()  # Jobs by key name, over all models and peers.
        self._is_draining = False
        self._drained = asyncio.Event()
        self._early_arrivals: set[asyncio.Event] = set()
        self._declared: set[str] = set()
        self._fallbacks: Mapping[str, Iterable[str]] = {}
        self.start_grace()

    def start_grace(self) -> None:
        """For a while, an unknown model's workers may still be on their way."""
        self._grace_ends_at = time.monotonic() + self._settings.coordinator_startup_grace

    def queue(self, model: str) -> ModelQueue:
        """This makes the model known."""
        if model not in self.queues:
            shared = self._settings, self._peers, self._running
            self.queues[model] = ModelQueue(model, *shared, self._fall_back)
            self._wake_early_arrivals()
        return self.queues[model]

    def make_room_for(self, model: str) -> bool:
        """Whether a worker may offer it. At the limit, a model that nobody uses is forgotten."""
        if model in self.queues or len(self.queues.keys() - self._declared) < MAX_MODELS:
            return True
        if unused := next(filter(self._is_unused, self.queues.values()), None):
            self._forget(unused)
        return unused is not None

    def update(self, worker: ConnectedWorker) -> None:
        queue = self.queues.get(model := worker.kind.config.model_id)
        if not (queue and worker.id in queue.local_workers):
            if worker.is_linked:
                worker.set_drained(self.fleet_log.is_drained(worker.name))
                self.queue(model).join(worker)
        elif worker.is_linked:
            queue.refresh(worker)
        else:
            queue.leave(worker)

    def report_absence(self, absence: AbsentWorker) -> None:
        self._publish(FleetLog(absences={absence.state: [absence]}))

    def hear(self, news: FleetLog) -> None:
        self.fleet_log.merge(news)
        for queue in self.queues.values() if news.drains else ():
            for worker in queue.local_workers.values():
                worker.set_drained(self.fleet_log.is_drained(worker.name))
                queue.refresh(worker)

    async def is_ready(self) -> bool:
        return not (self._is_draining or self._peers.outage)

    async def models(self) -> list[ServedModel]:
        self._require_peers()
        return [reports.describe(queue) for queue in self.queues.values() if queue.is_served]

    def knows(self, model: str) -> bool:
        """Whether it is declared or a worker has offered it, and so no client's invention."""
        return model in self.queues

    def full_name(self, model: str) -> str:
        """As in Ollama, NAME also finds NAME:latest."""
        tagged = f"{model}:latest"
        return tagged if self.knows(tagged) and not self.knows(model) else model

    @property
    def has_offers(self) -> bool:
        """Whether any worker has ever offered a model."""
        return any(queue.is_offered for queue in self.queues.values())

    def declare(self, models: Iterable[str], fallbacks: Mapping[str, Iterable[str]] = {}) -> None:
        """These are known even without a worker. It replaces the last declaration."""
        self._fallbacks = fallbacks
        former, self._declared = self._declared, set(models)
        for model in sorted(self._declared):
            self.queue(model)
        for queue in [self.queues[model] for model in former]:
            if self._is_unused(queue) and not queue.is_offered:
                self._forget(queue)

    def models_for(
        self, model: str, jobs: Iterable[Job], is_allowed: Callable[[str], bool]
    ) -> tuple[str, ...]:
        """For `JobOptions.models`."""
        named = map(self.full_name, self._fallbacks.get(model, ()))
        fallbacks = tuple(filter(is_allowed, named))
        return (model, *fallbacks) if fallbacks and all(map(_may_fall_back, jobs)) else ()

    def share(self) -> list[ModelStatus]:
        """This coordinator's own clients and workers, so that metrics add up over a fleet."""
        return [reports.local_status(queue) for queue in self.queues.values()]

    async def status(self) -> FleetStatus:
        models = [reports.status(queue) for queue in self.queues.values()]
        absent = [
            each
            for each in newest_first(self.fleet_log.absences.values())
            if each.time > time.time() - ABSENCE_SECONDS and not _is_back(each, models)
        ]
        failures = newest_first(self.fleet_log.failures.values())
        return FleetStatus(await self.is_ready(), models, absent, failures)

    def report_failure(self, failure: FailedRequest) -> None:
        failure = replace(failure, model=failure.model[:256], cause=failure.cause[:1000])
        self._publish(FleetLog(failures={failure.key_name: [failure]}))

    async def set_drained(self, worker_name: str, is_drained: bool) -> bool:
        """Returns whether the name is known. Raises ServiceError."""
        self._require_peers()
        worker_name = readable_name(worker_name)
        names = {worker.name for queue in self.queues.values() for worker in queue.workers.values()}
        names.update(each.name for each in self.fleet_log.absences.get("left", ()))
        former = self.fleet_log.drains.get(worker_name)
        if not (former or worker_name in names):
            return False
        now = max(self._peers.now(), former.time + 1e-3 if former else 0)
        self._publish(FleetLog(drains={worker_name: DrainOrder(now, is_drained)}))
        await self._peers.catch_up()
        return True

    def restore_drain(self, worker_name: str, is_drained: bool) -> None:
        """From the store. Any order that is still on its way from a peer counts as later."""
        former = self.fleet_log.drains.get(worker_name)
        order = DrainOrder(former.time + 1e-6 if former else 0, is_drained)
        self.hear(FleetLog(drains={worker_name: order}))

    async def submit(
        self, model: str, job: Job, options: JobOptions, listener: JobListener, is_repeat: bool
    ) -> Callable[[], None]:
        """Start a job, or raise ServiceError. The caller owes one call of the result, to end it.

        The listener hears one Begun, Tokens and one Finished, unless an error ends that early.
        `is_repeat`: it is another choice for the prompt of the last job with these options.
        """
        queue = await self.find_queue(model)
        if options.models:
            queue = self._answering(job, options) or queue
        pending = queue.submit(job, options, listener, is_repeat)
        self._open[pending] = queue
        try:
            if not self._has_room_for(pending):
                await self._peers.catch_up()
                if not self._has_room_for(pending):
                    raise plain_error("queue_full", "Too many requests are waiting for this model.")
        except BaseException:
            self._withdraw(pending)
            raise
        return partial(self._withdraw, pending)

    def fail_waiting_jobs(self, reason: str) -> None:
        for pending in self._open:
            if not pending.assignment:
                pending.end(plain_error("unavailable", reason))

    async def drain(self) -> None:
        """Refuse new jobs and wait for the rest. Cancelling it fails them."""
        self._is_draining = True
        self._wake_early_arrivals()
        try:
            if self._open:
                await self._drained.wait()
        finally:
            for pending in self._open:
                pending.end(plain_error("unavailable", _SHUTTING_DOWN))
        await self._peers.stop_hosting()  # Until now, our workers have served everyone.

    def _answering(self, job: Job, options: JobOptions) -> ModelQueue | None:
        """The queue that has the request's other jobs, or else the first that can serve."""
        queues = [self.queues[model] for model in options.models if model in self.queues]
        begun = (queue for queue in queues if options in queue.requests)
        return next(begun, None) or self._first_to_serve(job, options)

    def _first_to_serve(
        self, job: Job, options: JobOptions, besides: Container[str] = ()
    ) -> ModelQueue | None:
        """A model that is there refuses what it cannot do. A fallback is passed over instead."""
        for index, queue in enumerate(map(self.queues.get, options.models)):
            if queue and queue.model not in besides and queue.can_serve(job if index else None):
                return queue
        return None

    def _fall_back(self, queue: ModelQueue, pending: PendingJob) -> None:
        """With no model left that can do the job, it waits for the one that was asked."""
        options, asked = pending.options, self.queues.get(pending.options.models[0])
        if kinds := queue.roster.serving_kinds():
            cannot_load = pending.last_error and pending.last_error.code == "cannot_load"
            if (queue is asked and not cannot_load) or fit_kinds(pending, kinds, queue.roster):
                return
            pending.unfit_models.add(queue.model)
        other = self._first_to_serve(pending.job, options, pending.unfit_models) or asked
        if other and other is not queue:
            self._open.update(dict.fromkeys(queue.pass_on(options, other), other))

    def _withdraw(self, pending: PendingJob) -> None:
        self._open.pop(pending).withdraw(pending)
        if self._is_draining and not self._open:
            self._drained.set()

    def _publish(self, news: FleetLog) -> None:
        self.hear(news)
        self._peers.announce(news)

    def _is_unused(self, queue: ModelQueue) -> bool:
        return not (queue.workers or queue.model in self._declared or queue.requests)

    def _forget(self, queue: ModelQueue) -> None:
        for peer_id in list(queue.remote_backlogs):
            queue.follow_backlog(peer_id, None)
        del self.queues[queue.model]

    def _require_peers(self) -> None:
        if self._peers.outage:
            raise plain_error("unavailable", self._peers.outage)

    def _has_room_for(self, pending: PendingJob) -> bool:
        queue = self._open[pending]
        in_transit = self._peers.count_in_transit(queue.model)
        return queue.has_room_for(pending, in_transit)

    async def find_queue(self, model: str) -> ModelQueue:
        """Raises ServiceError."""
        if not (self.knows(model) or self._peers.outage):
            await self._peers.catch_up()
            await self._wait_out_the_grace(model)
        if self._is_draining:
            raise plain_error("unavailable", _SHUTTING_DOWN)
        self._require_peers()
        model = self.full_name(model)
        if not self.knows(model):
            if not self.has_offers:
                raise plain_error("unavailable", "No worker has connected yet. Try again shortly.")
            known = ", ".join(self.queues)
            message = f"The model {model[:200]!r} is unknown. Known models: {known}."
            raise ServiceError("model_not_found", message, "model")
        return self.queues[model]

    async def _wait_out_the_grace(self, model: str) -> None:
        while not (self.knows(self.full_name(model)) or self._is_draining):
            if (patience := self._grace_ends_at - time.monotonic()) <= 0:
                return
            if len(self._early_arrivals) >= self._settings.coordinator_queue_size:
                raise plain_error("queue_full", "Too many requests are waiting for a worker.")
            self._early_arrivals.add(news := asyncio.Event())
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), patience)
            finally:
                self._early_arrivals.remove(news)

    def _wake_early_arrivals(self) -> None:
        for news in self._early_arrivals:
            news.set()


def _is_back(absent: AbsentWorker, models: list[ModelStatus]) -> bool:
    """As the same process, or a later one. A namesake that was there all along is neither."""
    workers = (worker for model in models if model.name == absent.model for worker in model.workers)
    return any(
        worker.process == absent.process or worker.connected_at >= absent.time
        for worker in workers
        if worker.name == absent.name
    )


def _may_fall_back(job: Job) -> bool:
    """Vectors, scores, counts and token ids mean something only for their own model."""
    if not isinstance(job, GenerateJob):
        return False
    return not (job.render_only or job.prompt_ids or job.sampling.logit_bias)
