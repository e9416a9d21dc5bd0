"""Two coordinators that run jobs on each other's workers. No I/O."""

import time
import uuid
from collections.abc import Callable
from typing import Any

from loguru import logger

from worker.coordinator.redis.batches import (
    CancelJob,
    JobEvent,
    JobPlaced,
    PeerBatch,
    PeerMessage,
    ProceedJob,
    StartJob,
    WorkerReport,
    pack,
    unpack,
)
from worker.coordinator.scheduler.model_queue import ModelQueue
from worker.coordinator.scheduler.scheduler import Scheduler
from worker.coordinator.service import Finished, ServiceError, WorkerStatus
from worker.coordinator.workers.connected_worker import ConnectedWorker
from worker.coordinator.workers.executor import JobHandle, Opening, Setback
from worker.protocol.to_coordinator import Progress, Retry, Token


class RemoteWorker:
    """At a job's home: the executor that stands for one of a peer's workers."""

    is_remote = True

    def __init__(self, worker_id: str, report: WorkerReport, peer: "Peer") -> None:
        assert report.kind
        self.id = worker_id
        self.name = report.status.name
        self.kind = report.kind
        self.in_transit = 0  # Jobs that the host's reports do not count yet.
        self._peer = peer
        self._job_ids: dict[JobHandle, str] = {}
        self.follow(report)

    def follow(self, report: WorkerReport) -> None:
        self._report, self.slots = report, report.status.slots
        self.kind, self.joined_at = report.kind or self.kind, report.joined_at

    @property
    def running(self) -> int:
        return self._report.status.running + self.in_transit

    @property
    def has_suspect(self) -> bool:
        return self._report.has_suspect or any(
            handle.dispatch.deaths and job_id in self._peer.in_transit
            for handle, job_id in self._job_ids.items()
        )

    def status(self) -> WorkerStatus:
        return self._report.status

    def start(self, handle: JobHandle) -> None:
        job_id = self._job_ids[handle] = uuid.uuid4().hex
        self.in_transit += 1
        self._peer.in_transit[job_id] = self
        self._peer.sent_jobs[job_id] = self, handle
        age = time.monotonic() - handle.arrived_at
        self._peer.send(StartJob(job_id, self.id, handle.job, handle.dispatch, age))

    def proceed(self, handle: JobHandle) -> None:
        self._peer.send(ProceedJob(self._job_ids[handle]))

    def cancel(self, handle: JobHandle) -> None:
        if handle in self._job_ids:
            self._peer.send(CancelJob(self._forget(handle)))

    def receive(self, event: JobEvent, handle: JobHandle) -> None:
        if event.token:
            handle.add(event.token)
        elif event.packed_token:
            handle.add(unpack(event.packed_token))
        elif event.opening:
            handle.begin(event.opening)
        elif event.report:
            handle.note(event.report)
        elif event.setback:
            self._forget(handle)
            handle.give_back(event.setback)
        elif event.finished:
            self._forget(handle)
            handle.end(event.finished)
        elif event.error:
            self._forget(handle)
            code, message, param, cause = event.error
            handle.end(ServiceError(code, message, param, cause=cause))

    def _forget(self, handle: JobHandle) -> str:
        job_id = self._job_ids.pop(handle)
        del self._peer.sent_jobs[job_id]
        return job_id


class ForwardedJob:
    """At a host: the handle of a peer's job. It sends every event home, and keeps nothing."""

    def __init__(self, start: StartJob, worker: ConnectedWorker, peer: "Peer") -> None:
        self.job = start.job
        self.dispatch = start.dispatch
        self.arrived_at = time.monotonic() - start.age
        self.is_over = False
        self.can_move = worker.kind.can_continue(start.job) and not start.job.is_constrained
        self.is_advancing = False  # The server that has it now has begun to answer.
        self._id = start.id
        self._worker = worker
        self._peer = peer

    def begin(self, opening: Opening) -> None:
        self.can_move &= opening.can_continue
        self._tell(opening=opening)

    def add(self, token: Token) -> None:
        self.is_advancing |= token.tokens > 0
        if token.logprobs:
            self._tell(packed_token=pack(token))
        else:
            self._tell(token=token)

    def note(self, report: Progress | Retry) -> None:
        self.is_advancing = isinstance(report, Progress)
        self._tell(report=report)

    def end(self, outcome: Finished | ServiceError) -> None:
        if isinstance(outcome, Finished):
            self._tell(finished=outcome)
        else:
            self._tell(error=(outcome.code, str(outcome), outcome.param, outcome.cause))
        self.close()

    def give_back(self, setback: Setback) -> None:
        self._tell(setback=setback)
        self.close()

    def proceed(self) -> None:
        self._worker.proceed(self)

    def close(self) -> None:
        """Cancel it, if it still runs."""
        if not self.is_over:
            self.is_over = True
            del self._peer.hosted_jobs[self._id]
            self._worker.cancel(self)

    def _tell(self, **event: Any) -> None:
        if not self.is_over:
            self._peer.send(JobEvent(self._id, **event))


class Peer:
    """Another coordinator. Its workers and backlogs are in our queues until it is lost."""

    def __init__(
        self,
        peer_id: str,
        first_batch: PeerBatch,
        scheduler: Scheduler,
        find_worker: Callable[[str], ConnectedWorker | None],
        on_mail: Callable[[], None],
    ) -> None:
        self.id = peer_id
        self.unsent = first_batch
        self.batches_read = 0
        self.workers: dict[str, RemoteWorker] = {}
        self.sent_jobs: dict[str, tuple[RemoteWorker, JobHandle]] = {}  # Ours, running there.
        self.in_transit: dict[str, RemoteWorker] = {}  # Those that it has not answered yet.
        self.hosted_jobs: dict[str, ForwardedJob] = {}  # Its own, running here.
        self._scheduler = scheduler
        self._find_worker = find_worker
        self._on_mail = on_mail

    def send(self, message: PeerMessage) -> None:
        self.unsent.messages.append(message)
        self._on_mail()

    def take_batch(self) -> PeerBatch:
        batch, self.unsent = self.unsent, PeerBatch(self.unsent.sender, self.unsent.number + 1)
        return batch

    def receive(self, batch: PeerBatch) -> None:
        """The reports come first, so that a job which is given back is placed by the latest."""
        self.batches_read += 1
        for worker_id, report in batch.workers.items():
            self._follow(worker_id, report)
        for model, backlog in batch.backlogs.items():
            queue = self._scheduler.queue(model)
            queue.follow_backlog(self.id, backlog)
            queue.is_offered |= backlog.has_had_workers
        has_news = bool(batch.workers or batch.backlogs)
        for message in batch.messages:
            match message:
                case JobEvent():
                    if worker := self.in_transit.pop(message.id, None):
                        worker.in_transit -= 1
                        self._queue_of(worker).refresh(worker)
                        has_news = True
                    if sent := self.sent_jobs.get(message.id):
                        sent[0].receive(message, sent[1])
                case StartJob():
                    self._host(message)
                case CancelJob() if hosted := self.hosted_jobs.get(message.id):
                    hosted.close()
                case ProceedJob() if hosted := self.hosted_jobs.get(message.id):
                    hosted.proceed()
                case JobPlaced() if self._scheduler.knows(message.model):
                    self._scheduler.queue(message.model).router.remember(message.placement)
        if batch.news:
            self._scheduler.hear(batch.news)
        if has_news:
            self._dispatch()

    def withdraw_workers(self) -> None:
        for worker_id in list(self.workers):
            self._follow(worker_id, None)
        for queue in self._scheduler.queues.values():
            queue.follow_backlog(self.id, None)

    def give_up_jobs(self, reason: str) -> None:
        for hosted in list(self.hosted_jobs.values()):
            hosted.close()
        for job_id, (worker, handle) in list(self.sent_jobs.items()):
            worker.cancel(handle)
            if job_id in self.in_transit:
                handle.give_back(Setback("unplaced"))
            else:
                logger.info("An answer was interrupted: {}", reason)
                handle.give_back(Setback("cut_off", reason))
        self._dispatch()

    def _follow(self, worker_id: str, report: WorkerReport | None) -> None:
        worker = self.workers.get(worker_id)
        if worker and report:
            worker.follow(report)
            self._queue_of(worker).refresh(worker)
        elif worker:
            self._queue_of(worker).leave(self.workers.pop(worker_id))
        elif report:
            worker = self.workers[worker_id] = RemoteWorker(worker_id, report, self)
            self._queue_of(worker).join(worker)

    def _queue_of(self, worker: RemoteWorker | ConnectedWorker) -> ModelQueue:
        return self._scheduler.queue(worker.kind.config.model_id)

    def _host(self, start: StartJob) -> None:
        worker = self._find_worker(start.worker_id)
        if worker is None or worker.running >= worker.slots:  # Another job was quicker.
            self.send(JobEvent(start.id, setback=Setback("unplaced")))
            return
        self.send(JobEvent(start.id))
        self.hosted_jobs[start.id] = ForwardedJob(start, worker, self)
        worker.start(self.hosted_jobs[start.id])
        self._queue_of(worker).refresh(worker)  # No dispatch yet: the batch may claim more slots.

    def _dispatch(self) -> None:
        for queue in self._scheduler.queues.values():
            queue.dispatch()
