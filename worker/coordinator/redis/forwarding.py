"""Two coordinators that run jobs on each other's workers. No I/O."""

import asyncio
import math
import time
import uuid
from collections.abc import Callable

from worker.coordinator.redis.batches import (
    CancelJob,
    JobEvent,
    JobPlaced,
    PeerBatch,
    PeerMessage,
    StartJob,
    WorkerReport,
    pack,
    unpack,
)
from worker.coordinator.scheduler.model_queue import ModelQueue
from worker.coordinator.scheduler.scheduler import Scheduler
from worker.coordinator.service import WorkerStatus
from worker.coordinator.workers.connected_worker import ConnectedWorker
from worker.coordinator.workers.executor import JobHandle, Report
from worker.protocol.job import ErrorCode, takes_slot
from worker.protocol.to_coordinator import Error, GeneratedText, Started, Token


class RemoteWorker:
    """At a job's home: the executor that stands for one of a peer's workers."""

    is_remote = True

    def __init__(self, worker_id: str, report: WorkerReport, peer: "Peer") -> None:
        assert report.kind
        self.id = worker_id
        self.identity = report.identity
        self.name = report.status.name
        self.kind = report.kind
        self.progressed_at = -math.inf
        self.in_transit = 0  # Jobs that the host's reports do not count yet.
        self._peer = peer
        self._report = report
        self._job_ids: dict[JobHandle, str] = {}
        self.follow(report)

    def follow(self, report: WorkerReport) -> None:
        if report.progressed_at != self._report.progressed_at:
            self.progressed_at = asyncio.get_running_loop().time()
        self._report, self.slots, self.warmth = report, report.status.slots, report.status.warmth
        self.kind, self.joined_at = report.kind or self.kind, report.joined_at
        self.speed = report.speed

    @property
    def running(self) -> int:
        return self._report.status.running + self.in_transit

    @property
    def room(self) -> int:
        return self._report.room - self.in_transit

    def status(self) -> WorkerStatus:
        return self._report.status

    def start(self, handle: JobHandle) -> None:
        job_id = self._job_ids[handle] = uuid.uuid4().hex
        self.in_transit += 1
        self._peer.in_transit[job_id] = self
        self._peer.sent_jobs[job_id] = self, handle
        age = time.monotonic() - handle.arrived_at
        self._peer.send(StartJob(job_id, self.id, handle.job, age, handle.unread_tokens))

    def cancel(self, handle: JobHandle) -> None:
        if handle in self._job_ids:
            self._peer.send(CancelJob(self._job_ids[handle]))

    def receive(self, report: Report, handle: JobHandle) -> None:
        if isinstance(report, GeneratedText | Error):
            del self._peer.sent_jobs[self._job_ids.pop(handle)]
        handle.hear(report)


class ForwardedJob:
    """At a host: the handle of a peer's job. It sends every report home, and keeps nothing."""

    def __init__(self, start: StartJob, worker: ConnectedWorker, peer: "Peer") -> None:
        self.job = start.job
        self.arrived_at = time.monotonic() - start.age
        self.unread_tokens = start.unread_tokens
        self._started: Started | None = None
        self._latest: Token | None = None
        self._id = start.id
        self._worker = worker
        self._peer = peer

    def hear(self, report: Report) -> None:
        if self._id not in self._peer.hosted_jobs:
            return
        if isinstance(report, Token):
            self._latest = report if report.tokens else self._latest
            self._peer.send(JobEvent(self._id, pack(report) if report.logprobs else report))
            return
        self._peer.send(JobEvent(self._id, report))
        if isinstance(report, Started):
            self._started = report
        elif isinstance(report, GeneratedText | Error):
            del self._peer.hosted_jobs[self._id]

    def cancel(self) -> None:
        self._worker.cancel(self)

    def hand_back_if_safe(self) -> None:
        """A server that has yet to answer may be dying of the job, and a move would hide that."""
        started, latest = self._started, self._latest
        if not (started and started.can_always_continue and latest):
            return
        if latest.part not in started.fragile_parts:
            self.hear(Error.found("interrupted", "its worker's coordinator stopped"))
            self.cancel()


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
        for worker_id, news in batch.workers.items():
            self._follow(worker_id, news)
        for model, backlog in batch.backlogs.items():
            queue = self._scheduler.queue(model)
            queue.follow_backlog(self.id, backlog)
            queue.is_offered |= backlog.has_had_workers
        for message in batch.messages:
            match message:
                case JobEvent():
                    if worker := self.in_transit.pop(message.id, None):
                        worker.in_transit -= 1
                        self._queue_of(worker).refresh(worker)
                    if (report := message.report) and (sent := self.sent_jobs.get(message.id)):
                        report = unpack(report) if isinstance(report, bytes) else report
                        sent[0].receive(report, sent[1])
                case StartJob():
                    self._host(message)
                case CancelJob() if hosted := self.hosted_jobs.get(message.id):
                    hosted.cancel()
                case JobPlaced() if self._scheduler.knows(message.model):
                    self._scheduler.queue(message.model).router.remember(message.placement)
        if batch.news:
            self._scheduler.hear(batch.news)

    def withdraw_workers(self) -> None:
        for worker_id in list(self.workers):
            self._follow(worker_id, None)
        for queue in self._scheduler.queues.values():
            queue.follow_backlog(self.id, None)

    def give_up_jobs(self, reason: str) -> None:
        while self.hosted_jobs:
            self.hosted_jobs.popitem()[1].cancel()
        for job_id, (worker, handle) in list(self.sent_jobs.items()):
            code: ErrorCode = "returned" if job_id in self.in_transit else "link_lost"
            worker.receive(Error.found(code, reason), handle)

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
        if worker is None or (worker.room if takes_slot(start.job) else worker.slots) <= 0:
            self.send(JobEvent(start.id, Error.found("unplaced", "another job was quicker")))
            return
        self.send(JobEvent(start.id))
        self.hosted_jobs[start.id] = ForwardedJob(start, worker, self)
        worker.start(self.hosted_jobs[start.id])
        self._queue_of(worker).refresh(worker)
