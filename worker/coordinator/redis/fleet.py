"""The service of a coordinator that shares its clients and workers with others."""

import asyncio
import math
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from loguru import logger
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from worker.coordinator.redis.messages import Offer, Share
from worker.coordinator.redis.queue import NO_REDIS, SharedQueue
from worker.coordinator.redis.registry import LEASE_SECONDS
from worker.coordinator.redis.session import RedisSession
from worker.coordinator.scheduler.fleet import Fleet
from worker.coordinator.scheduler.queue import Queue
from worker.coordinator.service import FleetStatus, Model, ModelStatus, ServiceError
from worker.coordinator.settings import CoordinatorSettings
from worker.runtime.backoff import backoff
from worker.runtime.exits import ConfigError
from worker.runtime.logs import log_bug

REDIS_TIMEOUT = 3
OUTAGE_SECONDS = 5  # Requests that are under way wait this long for Redis to return.
_MAX_CONNECTIONS = 10_000  # It takes two, and one for each model that has a free slot here.


class SharedFleet(Fleet):
    def __init__(self, settings: CoordinatorSettings, redis_url: str) -> None:
        """Raises ConfigError."""
        super().__init__(settings)
        self._redis = _client(redis_url)
        # Longer than a host waits for its worker, so that this is only the last resort.
        self._stall_timeout = settings.coordinator_stall_timeout + LEASE_SECONDS
        self._shared: dict[str, SharedQueue] = {}
        self._session: RedisSession | None = None
        self._has_tried = asyncio.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        contact = asyncio.create_task(self._keep_contact())
        await self._has_tried.wait()
        try:
            yield
            if self._session:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._session.registry.leave(), REDIS_TIMEOUT)
        finally:
            contact.cancel()
            await asyncio.wait([contact], timeout=REDIS_TIMEOUT)

    async def is_ready(self) -> bool:
        return self._session is not None and await super().is_ready()

    async def models(self) -> list[Model]:
        self._require_session()
        return await super().models()

    async def status(self) -> FleetStatus:
        peers = self._session.registry.peers.values() if self._session else ()
        parts = [*self.share(), *(share.status for shares in peers for share in shares)]
        models = [_sum([part for part in parts if part.name == name]) for name in self._shared]
        return FleetStatus(await self.is_ready(), models)

    async def drain(self) -> None:
        """Our workers serve everyone until our own clients are done."""
        await super().drain()
        for queue in self._shared.values():
            queue.stop_hosting()
        if self._session:
            await self._session.guests.send_away()

    def _new_queue(self, model: str) -> Queue:
        queue = self._shared[model] = SharedQueue(model, self._queue_size, self._queue_timeout)
        if self._session:
            queue.attach(self._session)
        return queue

    async def _look_for(self, model: str) -> None:
        await self._require_session().registry.look()
        self._require_session()
        await super()._look_for(model)

    def _require_session(self) -> RedisSession:
        if self._session is None:
            raise ServiceError("unavailable", NO_REDIS)
        return self._session

    async def _keep_contact(self) -> None:
        former: RedisSession | None = None
        last_problem, delays = None, backoff(0.1, 1)
        lost_at, has_given_up = -math.inf, True
        while True:
            tried_at = time.monotonic()
            session = RedisSession(self._redis, self._report)
            session.spawn(session.outbox.run())
            session.spawn(self._take_part(session, former))
            try:
                error = await session.until_failure()
                if self._session:
                    former, last_problem = session, None
                    # Brief contact ends no outage: the waiting requests may be what breaks it.
                    if has_given_up or time.monotonic() - tried_at > OUTAGE_SECONDS:
                        lost_at, has_given_up, delays = time.monotonic(), False, backoff(0.1, 1)
            finally:
                await self._carry_on_alone(session)
            if not isinstance(error, RedisError | OSError):
                log_bug("The contact with other coordinators failed", error)
            elif (problem := _describe(error)) != last_problem:
                last_problem = problem
                logger.warning("No contact with REDIS_URL, so requests get 503: {}", problem)
            if time.monotonic() - lost_at > OUTAGE_SECONDS:
                has_given_up = True
                for queue in self._shared.values():
                    queue.fail_waiting(NO_REDIS)
            await asyncio.sleep(next(delays))

    async def _take_part(self, session: RedisSession, former: RedisSession | None) -> None:
        if former:
            await former.sweep()
        await session.join()
        self._start_grace()  # Peers may rejoin a moment after us.
        session.spawn(session.read_inbox(self._take))
        self._session = session
        for queue in self._shared.values():
            queue.attach(session)
        logger.info("Reached Redis. Other coordinators: {}", len(session.registry.peers))
        while True:
            self._follow(session)
            self._has_tried.set()
            await session.registry.until_due()
            await session.beat(self._stall_timeout)

    async def _carry_on_alone(self, session: RedisSession) -> None:
        self._session = None
        self._has_tried.set()
        for queue in self._shared.values():
            queue.detach()
        await session.close()
        with suppress(RedisError, OSError):
            await self._redis.connection_pool.disconnect()

    def _report(self) -> list[Share]:
        return [queue.report() for queue in self._shared.values()]

    def _follow(self, session: RedisSession) -> None:
        by_model: dict[str, dict[str, Share]] = {}
        for peer, shares in session.registry.peers.items():
            for share in shares:
                by_model.setdefault(share.status.name, {})[peer] = share
                if share.has_had_workers:
                    self._queue(share.status.name)
        for model, queue in self._shared.items():
            queue.follow(by_model.get(model, {}), session.registry.redis_time_ms)

    def _take(self, offer: Offer) -> None:
        self._shared[offer.model].take(offer)


def _client(url: str) -> Redis:
    try:
        client: Redis = Redis.from_url(
            url,
            protocol=2,
            socket_timeout=REDIS_TIMEOUT,
            socket_connect_timeout=REDIS_TIMEOUT,
            retry=Retry(NoBackoff(), retries=0),
            max_connections=_MAX_CONNECTIONS,
        )
        # Checks the URL's options, without connecting.
        client.connection_pool.make_connection()  # type: ignore[no-untyped-call]
    except (ValueError, TypeError):  # Their messages may quote the password.
        raise ConfigError(
            "Bad setting. REDIS_URL: expected a URL such as redis://host:6379/0"
        ) from None
    return client


def _describe(error: Exception) -> str:
    """Without the command that redis-py quotes, which holds a new id and maybe a client's text."""
    return str(error).rpartition("of pipeline caused error: ")[2]


def _sum(parts: list[ModelStatus]) -> ModelStatus:
    delays = [part.first_token_ms for part in parts if part.first_token_ms is not None]
    return ModelStatus(
        parts[0].name,
        queued=sum(part.queued for part in parts),
        first_token_ms=round(statistics.median(delays), 1) if delays else None,
        workers=[worker for part in parts for worker in part.workers],
    )
