"""The replicas of the generation server: which are healthy, and how much each may carry."""

import contextlib
import math
import threading
from collections.abc import Callable, Collection, Iterator, Sequence

import gevent
from loguru import logger

from worker.engine.failures import Kind, ServerError
from worker.engine.server import Server
from worker.protocol.limits import Limit
from worker.runtime.logs import log_bug

_HEALTHY_POLL_SECONDS = 2
_UNHEALTHY_POLL_SECONDS = 0.5
_LEASE_SECONDS = 600
_SUCCESSES_PER_STEP = 4


class Replica:
    """One generation server, with its health and its slots."""

    def __init__(self, server: Server, slots: int) -> None:
        self.server = server
        self.problem: str | None = "not checked yet"
        self.busy = 0
        self.slots = slots  # From the settings or the probe.
        self.probed_limit: Limit | None = None
        # Run when it comes up. It stays unhealthy while this names a problem.
        self.entry_test: Callable[[], str | None] = lambda: None
        self.recheck = threading.Event()
        self._throttle = math.inf
        self._successes = 0

    @property
    def is_healthy(self) -> bool:
        return self.problem is None

    @property
    def max_slots(self) -> int:
        return min(self.slots, self.server.info.slots or self.slots)

    @property
    def usable_slots(self) -> int:
        return int(min(self.max_slots, self._throttle))

    def back_off(self) -> None:
        """Carry fewer requests at once. A request that fails alone says nothing about that."""
        lower = max(self.busy - 1, self.usable_slots // 2)
        if self.busy > 1 and lower < self.usable_slots:
            self._throttle, self._successes = lower, 0
            logger.warning("{} is overloaded; lowering its slots to {}", self.server.url, lower)

    def count_success(self) -> None:
        self._successes += 1
        if self._successes >= max(self._throttle, _SUCCESSES_PER_STEP):
            higher = self._throttle + max(1, self._throttle // 4)
            self._throttle = higher if higher < self.max_slots else math.inf
            self._successes = 0


class ReplicaPool:
    """Watches the replicas' health, and lends out their slots, one for each attempt."""

    def __init__(self, servers: Sequence[Server], slots: int) -> None:
        self.replicas = [Replica(server, slots) for server in servers]
        self.on_change: Callable[[], None] = lambda: None
        self._changed = threading.Condition()

    @property
    def healthy(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.is_healthy]

    @property
    def capacity(self) -> int:
        """How many requests the healthy replicas take at once, just now."""
        return sum(replica.usable_slots for replica in self.healthy)

    @property
    def limits(self) -> list[Limit]:
        """Every replica's, because an answer may have to move to any of them."""
        known = ((replica.server.info.limit, replica.probed_limit) for replica in self.replicas)
        return [limit for pair in known for limit in pair if limit]

    def only(self, replica: Replica) -> "ReplicaPool":
        """For testing one replica: nothing fails over, and it counts as healthy there alone."""
        pool = ReplicaPool([replica.server], replica.slots)
        pool.replicas[0].problem, pool.replicas[0].probed_limit = None, replica.probed_limit
        return pool

    def watch(self) -> None:
        """Keep checking every replica's health, in the background."""
        for replica in self.replicas:
            gevent.spawn(self._watch, replica)

    def wait_until_healthy(self, seconds: float | None = None) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(lambda: self.healthy, seconds))

    def check(self, replica: Replica) -> None:
        try:
            if replica.is_healthy:
                replica.server.check_health()
                return
            replica.server.identify()  # It may have come back as something else.
            problem = replica.entry_test()
        except ServerError as error:
            self._set_problem(replica, error.summary)
        except Exception as error:  # Or nothing would ever check this replica again.
            log_bug("A health check failed unexpectedly", error)
            self._set_problem(replica, f"its check failed with {type(error).__name__}")
        else:
            self._set_problem(replica, problem)

    @contextlib.contextmanager
    def lease(self, avoid: Collection[Replica] = ()) -> Iterator[Replica]:
        """Take a slot on the least busy healthy replica. Raises ServerError if there is none."""
        replica = self._pick(avoid) or self._wait_for_slot(avoid)
        replica.busy += 1
        try:
            yield replica
            replica.count_success()
        except ServerError as error:
            if error.kind is Kind.UNREACHABLE:
                self._set_problem(replica, error.summary)
            elif error.kind is not Kind.REFUSAL:
                replica.recheck.set()
            raise
        finally:
            replica.busy -= 1
            self._announce()

    def _pick(self, avoid: Collection[Replica]) -> Replica | None:
        """A replica that has not failed this request is worth waiting for."""
        healthy = self.healthy
        trusted = [replica for replica in healthy if replica not in avoid] or healthy
        free = (replica for replica in trusted if replica.busy < replica.usable_slots)
        return min(free, key=lambda replica: replica.busy, default=None)

    def _wait_for_slot(self, avoid: Collection[Replica]) -> Replica:
        with self._changed:
            self._changed.wait_for(lambda: self._pick(avoid) or not self.healthy, _LEASE_SECONDS)
        if replica := self._pick(avoid):
            return replica
        problem = "every slot stayed busy" if self.healthy else self.replicas[0].problem
        raise ServerError(Kind.UNREACHABLE, f"no server is available: {problem}")

    def _watch(self, replica: Replica) -> None:
        while True:
            replica.recheck.clear()
            self.check(replica)
            gevent.sleep(_UNHEALTHY_POLL_SECONDS)
            if replica.is_healthy:
                replica.recheck.wait(_HEALTHY_POLL_SECONDS - _UNHEALTHY_POLL_SECONDS)

    def _set_problem(self, replica: Replica, problem: str | None) -> None:
        if problem == replica.problem:
            return
        replica.problem = problem
        replica.recheck.set()
        server = replica.server
        if problem:
            logger.warning("Waiting for the generation server {}: {}", server.url, problem)
        else:
            logger.info("The generation server {} is healthy ({})", server.url, server.dialect.name)
        self._announce()

    def _announce(self) -> None:
        with self._changed:
            self._changed.notify_all()
        self.on_change()
