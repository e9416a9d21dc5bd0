"""The replicas of the generation server: which may take work, and how much each may carry.

A replica is either *out*, with a `problem`, or *healthy*. It starts out.

    out      ─ its health route answers, it is the model that it was, and it passes the trial
               and the entry test ─▶ healthy
    healthy  ─ it refuses connections, its health route fails, it is another model,
               or it fails a trial ─▶ out

A healthy replica gets a trial only when there is cause: after a fatal error, after three failures
in a row, or when a job that got nothing from it is about to move on.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Protocol

import gevent
from gevent.event import Event
from gevent.lock import Semaphore
from loguru import logger

from worker.engine.failures import Kind, ServerError
from worker.engine.server import Server
from worker.protocol.limits import Limit
from worker.runtime.logs import log_bug

FAILURES_BEFORE_TRIAL = 3
SLOW_TRIAL_SECONDS = 5  # Past this, a replica is out until it passes one.
_HEALTHY_POLL_SECONDS = 2
_UNHEALTHY_POLL_SECONDS = 0.5
_LEASE_SECONDS = 600
_SUCCESSES_PER_STEP = 4


class Replica:
    """One generation server, with its health and its slots."""

    def __init__(self, server: Server, slots: int) -> None:
        self.server = server
        self.problem: str | None = "not checked yet"
        self.outages = 0  # How often it went from healthy to out.
        self.has_served = False  # It has been healthy.
        self.failures = 0  # In a row, with no output between them.
        self.is_trial_due = False

        self.slots = slots  # From the settings or the probe.
        self.busy = 0
        self.starting = 0  # Of the busy slots, those that wait for their first token.
        self.is_reserved = False  # For one suspect, until its first token.
        self.reported_limit: Limit | None = None  # When it last passed a check.
        self.probed_limit: Limit | None = None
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
        self.failures = 0
        self._successes += 1
        if self._successes >= max(self._throttle, _SUCCESSES_PER_STEP):
            higher = self._throttle + max(1, self._throttle // 4)
            self._throttle = higher if higher < self.max_slots else math.inf
            self._successes = 0

    def count_failure(self, error: ServerError) -> None:
        self.failures += 1
        if error.kind is Kind.FATAL or self.failures >= FAILURES_BEFORE_TRIAL:
            self.is_trial_due = True


class Admission(Protocol):
    """The tests that need the model. Each raises ServerError, whose summary becomes the problem."""

    def require_same_model(self, replica: Replica) -> None: ...

    def run_trial(self, replica: Replica) -> None:
        """Have it generate one token."""

    def run_entry_test(self, replica: Replica) -> None:
        """The last step from out to healthy."""


class Lease:
    """One slot on a replica, for one attempt."""

    def __init__(self, replica: Replica, is_suspect: bool, announce: Callable[[], None]) -> None:
        self.replica = replica
        self._is_suspect = is_suspect
        self._announce = announce
        self._is_starting = True
        replica.busy += 1
        replica.starting += 1
        replica.is_reserved = is_suspect

    def note_output(self) -> None:
        """The server has begun to answer, so it works, and this prompt did not kill it."""
        self.replica.failures = 0
        is_awaited = self.replica.is_reserved
        self._stop_starting()
        if is_awaited:
            self._announce()

    def release(self) -> None:
        self._stop_starting()
        self.replica.busy -= 1
        self._announce()

    def _stop_starting(self) -> None:
        if self._is_starting:
            self._is_starting = False
            self.replica.starting -= 1
            self.replica.is_reserved &= not self._is_suspect


class ReplicaPool:
    """Watches the replicas' health, and lends out their slots, one for each attempt."""

    def __init__(self, servers: Sequence[Server], slots: int) -> None:
        self.replicas = [Replica(server, slots) for server in servers]
        self.on_change: Callable[[], None] = lambda: None  # Of health or of free slots.
        self.on_check: Callable[[], None] = lambda: None  # A server may describe itself anew.
        self._admission: Admission | None = None
        self._changed = Event()
        self._check_locks = {replica: Semaphore() for replica in self.replicas}
        self._next_checks: dict[Replica, gevent.Greenlet[..., None]] = {}

    @property
    def healthy(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.is_healthy]

    @property
    def servers(self) -> list[Server]:
        """Those that say what the worker can do: the healthy ones, else those that have been."""
        known = self.healthy or [replica for replica in self.replicas if replica.has_served]
        return [replica.server for replica in known]

    @property
    def problem(self) -> str:
        """Why replicas are out."""
        out = (replica for replica in self.replicas if replica.problem)
        return "; ".join(dict.fromkeys(str(replica.problem) for replica in out))

    @property
    def capacity(self) -> int:
        """How many requests the healthy replicas take at once, just now."""
        return sum(replica.usable_slots for replica in self.healthy)

    @property
    def limits(self) -> list[Limit]:
        """Every replica's, because an answer may have to move to any of them."""
        known = ((replica.reported_limit, replica.probed_limit) for replica in self.replicas)
        return [limit for pair in known for limit in pair if limit]

    def only(self, replica: Replica) -> "ReplicaPool":
        """For testing one replica: nothing fails over, and it counts as healthy there alone."""
        pool = ReplicaPool([replica.server], replica.slots)
        (twin,) = pool.replicas
        twin.problem, twin.has_served = None, True
        twin.reported_limit, twin.probed_limit = replica.server.info.limit, replica.probed_limit
        return pool

    # Health

    def watch(self) -> None:
        """Keep checking every replica, in the background."""
        for replica in self.replicas:
            gevent.spawn(self._watch, replica)

    def admit_by(self, admission: Admission) -> None:
        """Until now, a health route was enough. Every replica has to come in anew."""
        self._admission = admission
        for replica in self.replicas:
            replica.problem, replica.has_served = replica.problem or "not tried yet", False
        gevent.joinall([self.start_check(r) for r in self.replicas], SLOW_TRIAL_SECONDS)

    def wait_until_healthy(self, seconds: float | None = None) -> bool:
        self._wait_for(lambda: self.healthy, seconds)
        return bool(self.healthy)

    def check(self, replica: Replica) -> None:
        self.start_check(replica).join()

    def start_check(self, replica: Replica) -> "gevent.Greenlet[..., None]":
        """A check that begins after this call. All who ask before it begins share it."""
        if replica not in self._next_checks:
            self._next_checks[replica] = gevent.spawn(self._check, replica)
        return self._next_checks[replica]

    def confirm(self, replica: Replica) -> bool:
        """Whether a replica is still healthy, by a new check. Ends early if it is found out."""
        check = self.start_check(replica)
        while replica.is_healthy and not check.dead:
            check.join(0.1)
        return replica.is_healthy

    def _watch(self, replica: Replica) -> None:
        while True:
            self.check(replica)
            gevent.sleep(_UNHEALTHY_POLL_SECONDS)
            if replica.is_healthy:
                gevent.sleep(_HEALTHY_POLL_SECONDS - _UNHEALTHY_POLL_SECONDS)

    def _check(self, replica: Replica) -> None:
        with self._check_locks[replica]:
            del self._next_checks[replica]
            try:
                if replica.is_healthy:
                    self._check_healthy(replica)
                else:
                    self._let_in(replica)
            except ServerError as error:
                logger.debug("The check of {} failed: {}", replica.server.url, error)
                self._take_out(replica, error.summary)
            except Exception as error:  # Or nothing would ever check this replica again.
                log_bug("A health check failed unexpectedly", error)
                self._take_out(replica, f"its check failed with {type(error).__name__}")
        self.on_check()

    def _check_healthy(self, replica: Replica) -> None:
        replica.server.identify()  # A restart can be so quick that no check sees it down.
        if self._admission:
            self._admission.require_same_model(replica)
            if replica.is_trial_due:
                self._try_while_serving(replica, self._admission)
        replica.reported_limit = replica.server.info.limit

    def _try_while_serving(self, replica: Replica, admission: Admission) -> None:
        problem = f"it did not answer a one-token trial in {SLOW_TRIAL_SECONDS} s"
        alarm = gevent.spawn_later(SLOW_TRIAL_SECONDS, self._take_out, replica, problem)
        try:
            admission.run_trial(replica)
        except ServerError as error:
            is_only_full = replica.busy and error.kind in (Kind.OVERLOAD, Kind.OUT_OF_MEMORY)
            if not is_only_full:
                raise
        finally:
            alarm.kill()
        replica.failures, replica.is_trial_due = 0, False

    def _let_in(self, replica: Replica) -> None:
        server = replica.server
        server.identify()
        if self._admission:
            self._admission.require_same_model(replica)
            self._admission.run_trial(replica)
            self._admission.run_entry_test(replica)
        replica.problem, replica.has_served, replica.reported_limit = None, True, server.info.limit
        replica.failures, replica.is_trial_due = 0, False
        state = "is healthy" if self._admission else "is up"
        logger.info("The generation server {} {} ({})", server.url, state, server.dialect.name)
        self.on_check()  # First, so that no work is asked for under the old features.
        self._announce()

    def _take_out(self, replica: Replica, problem: str) -> None:
        if problem != replica.problem:
            replica.outages += replica.is_healthy
            replica.problem = problem
            logger.warning("Waiting for the generation server {}: {}", replica.server.url, problem)
            self._announce()

    # Slots

    @contextlib.contextmanager
    def lease(
        self,
        avoid: Collection[Replica] = (),
        fits: Callable[[Server], bool] = lambda server: True,
        is_suspect: bool = False,
    ) -> Iterator[Lease]:
        """Take a slot on the least busy healthy replica. Raises ServerError if there is none.

        A suspect is a job under which a server has died. It waits for its first token alone: were
        another prompt being read beside it, the next death would count against both.
        """
        replica = self._wait_for_slot(avoid, fits)
        lease = Lease(replica, is_suspect, self._announce)
        try:
            if is_suspect:
                self._wait_until_alone(replica)
            yield lease
            replica.count_success()
        except ServerError as error:
            replica.count_failure(error)
            if error.kind is Kind.UNREACHABLE and replica.is_healthy:
                self._take_out(replica, error.summary)
            raise
        finally:
            lease.release()

    def _wait_for_slot(self, avoid: Collection[Replica], fits: Callable[[Server], bool]) -> Replica:
        def candidates() -> list[Replica]:
            """A replica that has not failed this request is worth waiting for."""
            able = [replica for replica in self.healthy if fits(replica.server)]
            return [replica for replica in able if replica not in avoid] or able

        def pick() -> Replica | None:
            free = (r for r in candidates() if r.busy < r.usable_slots and not r.is_reserved)
            return min(free, key=lambda replica: replica.busy, default=None)

        if replica := pick():
            return replica
        self._wait_for(lambda: pick() or not candidates(), _LEASE_SECONDS)
        if replica := pick():
            return replica
        problem = "every slot stayed busy" if candidates() else self.problem or "none can do it"
        raise ServerError(Kind.UNREACHABLE, f"no server is available: {problem}")

    def _wait_until_alone(self, replica: Replica) -> None:
        self._wait_for(lambda: replica.starting == 1 or replica.problem, _LEASE_SECONDS)
        if replica.problem:
            raise ServerError(Kind.UNREACHABLE, replica.problem)

    def _wait_for(self, condition: Callable[[], object], seconds: float | None) -> None:
        with gevent.Timeout(seconds, False):  # type: ignore[arg-type]
            while not condition():
                self._changed.wait()

    def _announce(self) -> None:
        changed, self._changed = self._changed, Event()
        changed.set()
        self.on_change()
