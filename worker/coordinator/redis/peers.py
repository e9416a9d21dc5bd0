"""Keeps contact with the other coordinators, and tells them what changes here."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

from loguru import logger
from msgspec.structs import replace
from redis.exceptions import RedisError

from worker.coordinator.redis.batches import JobPlaced, PeerBatch, WorkerReport
from worker.coordinator.redis.forwarding import ForwardedJob, Peer
from worker.coordinator.redis.mailbox import REDIS_TIMEOUT, Mailbox, redis_client
from worker.coordinator.scheduler.fleet_log import FleetLog
from worker.coordinator.scheduler.model_queue import Backlog, ModelQueue
from worker.coordinator.scheduler.peers import Peers
from worker.coordinator.scheduler.router import Placement
from worker.coordinator.scheduler.scheduler import Scheduler
from worker.coordinator.tasks import cancel_all
from worker.coordinator.workers.connected_worker import ConnectedWorker
from worker.runtime.backoff import backoff
from worker.runtime.logs import log_bug

OUTAGE_SECONDS = 5  # Waiting jobs wait this long for Redis to return.
_BEAT_SECONDS = 0.5
_BATCH_SECONDS = 0.002  # The pause after a write, in which the next batch gathers.
_USUAL_NEWS_SECONDS = 0.05
_NEWS_SECONDS = 0.25  # Ample for a batch to arrive.
_NO_REDIS = "The coordinator cannot reach Redis. Try again shortly."


class RedisPeers(Peers):
    """Whoever has a mailbox in the same Redis."""

    _scheduler: Scheduler

    def __init__(self, url: str) -> None:
        """Raises ConfigError."""
        self.outage: str | None = _NO_REDIS
        self._redis = redis_client(url)
        self._peers: dict[str, Peer] = {}
        self._clock_offset = 0.0
        self._is_hosting = True
        self._has_tried = asyncio.Event()
        self._has_mail = asyncio.Event()
        self._is_sending = asyncio.Lock()
        self._is_beat_due = False
        # What may have changed, and what the peers were last told.
        self._changed_queues: set[ModelQueue] = set()
        self._changed_workers: set[str] = set()
        self._backlogs: dict[str, Backlog] = {}
        self._reports: dict[str, WorkerReport] = {}

    @asynccontextmanager
    async def joined(self, scheduler: Scheduler) -> AsyncIterator[None]:
        self._scheduler = scheduler
        contact = asyncio.create_task(self._keep_contact())
        await self._has_tried.wait()
        try:
            yield
            # The lease is left to expire, so that peers read our last batch before they miss us.
            with suppress(RedisError, OSError):
                await self._flush()
        finally:
            contact.cancel()
            await asyncio.wait([contact], timeout=REDIS_TIMEOUT)

    def now(self) -> float:
        return time.monotonic() + self._clock_offset

    def news_delay(self) -> float:
        return _USUAL_NEWS_SECONDS if self._peers else 0

    def announce(self, news: FleetLog) -> None:
        for peer in self._peers.values():
            peer.unsent.news = peer.unsent.news or FleetLog()
            peer.unsent.news.merge(news)
        self._has_mail.set()

    def notice_placement(self, model: str, placement: Placement) -> None:
        for peer in self._peers.values():
            peer.send(JobPlaced(model, placement))

    def notice(self, queue: ModelQueue, worker: ConnectedWorker | None) -> None:
        self._changed_queues.add(queue)
        if worker and (worker.id in queue.local_workers or worker.id in self._reports):
            self._changed_workers.add(worker.id)
        elif worker:  # It came and went unreported.
            self._changed_workers.discard(worker.id)
        self._has_mail.set()

    def count_in_transit(self, model: str) -> int:
        workers = (worker for peer in self._peers.values() for worker in peer.in_transit.values())
        return sum(worker.kind.config.model_id == model for worker in workers)

    async def catch_up(self) -> None:
        await asyncio.sleep(_NEWS_SECONDS)

    async def stop_hosting(self) -> None:
        """Hand back the answers that can continue elsewhere, and wait for the others."""
        self._is_hosting = False
        self._notice_all()
        while self._hosted_jobs():
            for hosted in self._hosted_jobs():
                hosted.hand_back_if_safe()
            await asyncio.sleep(0.05)

    async def _keep_contact(self) -> None:
        former: Mailbox | None = None
        last_problem, delays = None, backoff(0.1, 1)
        lost_at, has_given_up = -math.inf, True
        while True:
            tried_at = time.monotonic()
            self._mailbox = Mailbox(self._redis)
            try:
                if former:
                    await former.remove()
                former = self._mailbox
                await self._take_part()
            except (RedisError, OSError) as error:
                # Without the command that redis-py quotes, which may hold a client's text.
                problem = str(error).rpartition("of pipeline caused error: ")[2]
                if problem != last_problem or not self.outage:
                    logger.warning("No contact with REDIS_URL, so requests get 503: {}", problem)
                last_problem = problem
            except Exception as error:
                log_bug("The contact with other coordinators failed", error)
            now, had_contact, self.outage = time.monotonic(), not self.outage, _NO_REDIS
            self._has_tried.set()
            self._lose(self._peers, "the connection to Redis was lost")
            with suppress(RedisError, OSError):
                await self._redis.connection_pool.disconnect()
            # Brief contact ends no outage if Redis is still up, as waiting jobs may break it.
            was_brief = not has_given_up and now - tried_at <= OUTAGE_SECONDS
            if had_contact and not (was_brief and await self._is_up()):
                lost_at, has_given_up, delays = now, False, backoff(0.1, 1)
            if now - lost_at > OUTAGE_SECONDS:
                has_given_up = True
                self._scheduler.fail_waiting_jobs(_NO_REDIS)
            await asyncio.sleep(next(delays))

    async def _is_up(self) -> bool:
        with suppress(RedisError, OSError):
            return bool(await self._redis.ping())
        return False

    async def _take_part(self) -> None:
        """Ends only by raising."""
        self._clock_offset = await self._mailbox.open()
        await self._beat()
        self._scheduler.start_grace()  # Peers may rejoin a moment after us.
        self.outage = None
        self._has_tried.set()
        logger.info("Reached Redis. Other coordinators: {}", len(self._peers))
        tasks = [asyncio.create_task(loop()) for loop in (self._read, self._write, self._keep_beat)]
        try:
            await next(asyncio.as_completed(tasks))
        finally:
            await cancel_all(tasks)

    async def _read(self) -> None:
        async for batch in self._mailbox.receive():
            if batch.number == 0:
                self._meet(batch.sender)
            if peer := self._peers.get(batch.sender):  # Or else it already counts as dead.
                if batch.number != peer.batches_read:
                    raise RedisError("part of this coordinator's inbox was lost")
                peer.receive(batch)

    async def _write(self) -> None:
        while True:
            await self._has_mail.wait()
            await self._flush()
            await asyncio.sleep(_BATCH_SECONDS)

    async def _keep_beat(self) -> None:
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            await self._beat()

    async def _beat(self) -> None:
        known = set(self._peers)  # Only these are sure to have registered before the reading.
        living = await self._mailbox.renew()
        self._lose(known - living, "its worker's coordinator was lost")
        for peer_id in living:
            self._meet(peer_id)
        self._is_beat_due = True  # Even an empty batch shows whether the one before it was lost.
        self._notice_all()

    async def _flush(self) -> None:
        async with self._is_sending:
            self._has_mail.clear()
            self._report_changes()
            batches = {
                peer.id: peer.take_batch()
                for peer in self._peers.values()
                if self._is_beat_due or not peer.unsent.is_empty
            }
            self._is_beat_due = False
            if batches:
                await self._mailbox.send(batches)

    def _meet(self, peer_id: str) -> None:
        if peer_id not in self._peers:
            # A model that we only heard of must not stay known for ever through us.
            backlogs = {model: each for model, each in self._backlogs.items() if _is_ours(each)}
            news = FleetLog()
            news.merge(self._scheduler.fleet_log)
            greeting = PeerBatch(self._mailbox.id, 0, [], {**self._reports}, backlogs, news)
            self._peers[peer_id] = Peer(
                peer_id, greeting, self._scheduler, self._find_host, self._has_mail.set
            )
            self._has_mail.set()

    def _lose(self, peer_ids: Iterable[str], reason: str) -> None:
        lost = [self._peers.pop(peer_id) for peer_id in list(peer_ids)]
        for peer in lost:  # First of all of them, so that no job moves from one to the next.
            peer.withdraw_workers()
        for peer in lost:
            peer.give_up_jobs(reason)

    def _notice_all(self) -> None:
        for queue in self._scheduler.queues.values():
            self._changed_workers.update(queue.local_workers)
        self._has_mail.set()

    def _report_changes(self) -> None:
        while self._changed_workers:
            worker_id = self._changed_workers.pop()
            former, report = self._reports.pop(worker_id, None), None
            if worker := self._find_worker(worker_id):
                status, room = worker.status(), worker.room
                if not self._is_hosting:
                    status, room = replace(status, state="draining", slots=0), 0
                times = worker.joined_at, int(max(0, worker.progressed_at))
                report = WorkerReport(
                    worker.kind, status, worker.identity, room, *times, worker.speed
                )
                self._reports[worker_id] = report
            is_same_kind = report and former and report.kind is former.kind
            for peer in self._peers.values() if report != former else ():
                # A kind is long and seldom changes, so it is left out where the peer has it.
                is_brief = is_same_kind and worker_id not in peer.unsent.workers
                peer.unsent.workers[worker_id] = (
                    replace(report, kind=None) if report and is_brief else report
                )
        while self._changed_queues:
            queue = self._changed_queues.pop()
            backlog = queue.backlog()
            if backlog != self._backlogs.get(queue.model, Backlog()):
                self._backlogs[queue.model] = backlog
                for peer in self._peers.values():
                    peer.unsent.backlogs[queue.model] = backlog
        for model in self._backlogs.keys() - self._scheduler.queues.keys():
            del self._backlogs[model]

    def _find_worker(self, worker_id: str) -> ConnectedWorker | None:
        found = (queue.local_workers.get(worker_id) for queue in self._scheduler.queues.values())
        return next(filter(None, found), None)

    def _find_host(self, worker_id: str) -> ConnectedWorker | None:
        return self._find_worker(worker_id) if self._is_hosting else None

    def _hosted_jobs(self) -> list[ForwardedJob]:
        return [hosted for peer in self._peers.values() for hosted in peer.hosted_jobs.values()]


def _is_ours(backlog: Backlog) -> bool:
    is_running = any(share.running for share in backlog.shares.values())
    return bool(backlog.has_had_workers or backlog.places or is_running)
