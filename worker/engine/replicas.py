"""The replicas of the generation server: which may take work, and which one a job gets.

A replica is either *out*, with a `problem`, or *healthy*. It starts out.

    out      ─ its health route answers, it is the right model, and it passes the trial
               and the entry test ─▶ healthy
    healthy  ─ it refuses connections, its health route fails, it is another model,
               or it fails a trial ─▶ out

A healthy replica is checked every 2 s, after a failure, and when it hangs up. It gets a trial only
when there is cause: after a fatal error, after three failures in a row, or to learn whether a job
has killed it.

A replica has *died* when it goes out. A restart can be too quick for any check to see, so it has
also died when it says so, or when it cuts several attempts at once and spares none.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Protocol

import gevent
from gevent.event import Event
from gevent.lock import Semaphore
from loguru import logger

from worker.engine.failures import CutError, Kind, ServerError
from worker.engine.server import Server
from worker.protocol.limits import Limit
from worker.protocol.prefixes import PrefixIndex
from worker.runtime.logs import log_bug

FAILURES_BEFORE_TRIAL = 3
SLOW_TRIAL_SECONDS = 5  # Past this, a replica is out until it passes one.
DYING_SECONDS = 2  # A server can report an error first, and die so much later.
AT_ONCE_SECONDS = 0.5  # Cuts that lie so close together have one cause.
_HEALTHY_POLL_SECONDS = 2
_UNHEALTHY_POLL_SECONDS = 0.5
_OVERDUE_SHARE = 0.2  # Of the time after which a health route has failed.
_LEASE_SECONDS = 600
_SUCCESSES_PER_STEP = 4
CACHE_WORTH = 6  # In running requests: so much busier may a replica be that has a long prompt.


@dataclass
class Claim:
    """What one job asks of the replica for its next attempt."""

    fits: Callable[[Server], bool] = lambda server: True
    prefixes: list[int] = field(default_factory=list)  # Of its prompt.
    failed_on: set["Replica"] = field(default_factory=set)
    is_resumed: bool = False  # It has output already, which only the same model may continue.
    is_suspect: bool = False  # A server has died under it since it last advanced.


class Lease:
    """One slot on a replica, for one attempt."""

    def __init__(self, replica: "Replica") -> None:
        self.replica = replica
        self.is_sent = False  # Until then, it waits for a check or to be alone.
        self.has_output = False
        self.is_bystander = False  # It had output when the replica died reading another prompt.
        self.saw_death = False  # The replica died during the attempt, or just after it failed.


class Replica:
    """One generation server: its health, its slots, and what its attempts have shown of it."""

    def __init__(self, server: Server, slots: int) -> None:
        self.server = server
        self.problem: str | None = "not checked yet"
        self.has_served = False  # It has been healthy.
        self.is_trial_due = False
        self.may_have_restarted = False  # It takes no work until it has been checked.
        self.has_hung_up = False  # The same, on weaker evidence: its golden test is not due.
        self.hung_up_at = -math.inf
        self.check_overdue_at = math.inf  # A check that hangs could hide a restart, too.
        self.failures = 0  # In a row, with no output between them.
        self.reported_limit: Limit | None = None  # When it last passed a check.
        self.probed_limit: Limit | None = None

        self.slots = slots  # From the settings or the probe.
        self.leases: set[Lease] = set()
        self.starting: set[Lease] = set()  # Those that wait for their first token.
        self.reserved_for: Lease | None = None  # A suspect's, until its first token.
        self.leased_at = -math.inf
        self._throttle = math.inf
        self._successes = 0

        self._failed_at: dict[Lease, float] = {}  # Attempts that may yet turn out to be fatal.
        self._first_cut_at = -math.inf
        self._spared: set[Lease] = set()  # Attempts that ran at the first cut, and are not cut yet.

    @property
    def is_healthy(self) -> bool:
        return self.problem is None

    @property
    def max_slots(self) -> int:
        return min(self.slots, self.server.info.slots or self.slots)

    @property
    def usable_slots(self) -> int:
        return int(min(self.max_slots, self._throttle))

    @property
    def is_in_doubt(self) -> bool:
        """Only a check can tell whether it is still the same model."""
        return self.may_have_restarted or self.has_hung_up or monotonic() > self.check_overdue_at

    @property
    def has_room(self) -> bool:
        is_closed = self.reserved_for or self.is_in_doubt
        return not is_closed and len(self.leases) < self.usable_slots

    def back_off(self) -> None:
        """Carry fewer requests at once. A request that fails alone says nothing about that."""
        running = len(self.leases)
        lower = max(running - 1, self.usable_slots // 2)
        if running > 1 and lower < self.usable_slots:
            self._throttle, self._successes = lower, 0
            logger.warning("{} is overloaded; lowering its slots to {}", self.server.url, lower)

    def note_success(self) -> None:
        self.failures = 0
        self._successes += 1
        if self._successes >= max(self._throttle, _SUCCESSES_PER_STEP):
            higher = self._throttle + max(1, self._throttle // 4)
            self._throttle = higher if higher < self.max_slots else math.inf
            self._successes = 0

    def note_failure(self, lease: Lease, error: ServerError) -> None:
        self.failures += 1
        if error.kind is Kind.FATAL or self.failures >= FAILURES_BEFORE_TRIAL:
            self.is_trial_due = True
        if error.may_be_death:
            self._failed_at[lease] = monotonic()
        if error.admits_death:
            self.note_death()
        elif isinstance(error, CutError):
            self._note_cut(lease)

    def note_death(self) -> None:
        """A prompt that was being read is a likelier cause than an answer that was under way."""
        present = [lease for lease in (*self.leases, *self._failed_at) if lease.is_sent]
        was_reading = not all(lease.has_output for lease in present)
        for lease in present:
            lease.is_bystander |= was_reading and lease.has_output
            lease.saw_death |= not lease.is_bystander
        self._failed_at.clear()

    def note_passed_check(self, began_at: float) -> None:
        """Attempts that failed well before the check did not kill it."""
        since = began_at - DYING_SECONDS
        self._failed_at = {lease: at for lease, at in self._failed_at.items() if at > since}
        self.reported_limit = self.server.info.limit

    def _note_cut(self, lease: Lease) -> None:
        is_first = lease not in self._spared or monotonic() > self._first_cut_at + AT_ONCE_SECONDS
        if is_first:
            self._first_cut_at = monotonic()
            self._spared = {other for other in self.leases if other.is_sent}
        self._spared.discard(lease)
        if not self._spared:
            self.may_have_restarted = True
            if not is_first:  # One cut alone could be the network's doing.
                self.note_death()


class Admission(Protocol):
    """The tests that need the model. Each raises ServerError, whose summary becomes the problem."""

    def require_same_model(self, replica: Replica) -> None: ...

    def run_trial(self, replica: Replica) -> None:
        """Have it generate one token."""

    def run_entry_test(self, replica: Replica) -> None:
        """The last step for one that is out, or that may have restarted."""


class ReplicaPool:
    """Watches the replicas' health, and lends out their slots, one for each attempt."""

    def __init__(self, servers: Sequence[Server], slots: int) -> None:
        self.replicas = [Replica(server, slots) for server in servers]
        self.on_change: Callable[[], None] = lambda: None  # Of health or of free slots.
        self.on_check: Callable[[], None] = lambda: None  # A server may describe itself anew.
        self._objection: Callable[[Server], str | None] = lambda server: None
        self._admission: Admission | None = None
        self._changed = Event()
        self._sent_prefixes: PrefixIndex[Replica] = PrefixIndex()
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
            replica.server.on_hang_up = partial(self._note_hang_up, replica)
            gevent.spawn(self._watch, replica)

    def keep_out(self, objection: Callable[[Server], str | None]) -> None:
        """From now on, a replica is out while there is an objection to its model."""
        self._objection = objection
        for replica in self.healthy:
            if problem := objection(replica.server):
                self._take_out(replica, problem)

    def admit_by(self, admission: Admission) -> None:
        """Until now, a health route was enough. Every replica has to come in anew."""
        self._admission = admission
        for replica in self.replicas:
            replica.problem = replica.problem or "not tried yet"
            replica.has_served, replica.reported_limit = False, None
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

    def _note_hang_up(self, replica: Replica) -> None:
        """Mostly a connection that was idle for too long, but another model may be on its way."""
        if replica.is_healthy and monotonic() > replica.hung_up_at + _UNHEALTHY_POLL_SECONDS:
            replica.has_hung_up, replica.hung_up_at = True, monotonic()
            self.start_check(replica)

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

    def _identify(self, server: Server) -> None:
        server.identify()
        if objection := self._objection(server):
            raise ServerError(Kind.FATAL, objection)

    def _check_healthy(self, replica: Replica) -> None:
        began_at, may_have_restarted = monotonic(), replica.may_have_restarted
        overdue_at = began_at + _OVERDUE_SHARE * replica.server.dialect.health_seconds
        replica.check_overdue_at = overdue_at
        try:
            self._identify(replica.server)  # A restart can be so quick that no check sees it down.
        finally:
            replica.check_overdue_at = math.inf
        was_closed = may_have_restarted or replica.has_hung_up or monotonic() > overdue_at
        if self._admission:
            self._admission.require_same_model(replica)
            if replica.is_trial_due:
                self._try_while_serving(replica, self._admission)
            if may_have_restarted:
                self._admission.run_entry_test(replica)
        replica.note_passed_check(began_at)
        if may_have_restarted:
            replica.may_have_restarted = False
        if replica.has_hung_up and replica.hung_up_at <= began_at:
            # The pause starts now, or a slow server that keeps no connection would never get one.
            replica.has_hung_up, replica.hung_up_at = False, monotonic()
        if was_closed:
            self._announce()

    def _try_while_serving(self, replica: Replica, admission: Admission) -> None:
        problem = f"it did not answer a one-token trial in {SLOW_TRIAL_SECONDS} s"
        replica.is_trial_due = False  # What fails from now on needs a trial of its own.
        alarm = gevent.spawn_later(SLOW_TRIAL_SECONDS, self._take_out, replica, problem)
        try:
            admission.run_trial(replica)
        except ServerError as error:
            is_full = error.kind in (Kind.OVERLOAD, Kind.OUT_OF_MEMORY)
            if not (is_full and any(lease.is_sent for lease in replica.leases)):
                raise
        finally:
            alarm.kill()
        replica.failures = 0

    def _let_in(self, replica: Replica) -> None:
        server = replica.server
        self._identify(server)
        if self._admission:
            self._admission.require_same_model(replica)
            self._admission.run_trial(replica)
            self._admission.run_entry_test(replica)
        replica.problem, replica.has_served, replica.reported_limit = None, True, server.info.limit
        replica.failures, replica.is_trial_due = 0, False
        replica.may_have_restarted = replica.has_hung_up = False
        replica.hung_up_at = -math.inf  # Only a false alarm earns a pause.
        state = "is healthy" if self._admission else "is up"
        logger.info("The generation server {} {} ({})", server.url, state, server.dialect.name)
        self.on_check()  # First, so that no work is asked for under the old features.
        self._announce()

    def _take_out(self, replica: Replica, problem: str) -> None:
        if problem != replica.problem:
            if replica.is_healthy:
                replica.note_death()
            replica.problem = problem
            logger.warning("Waiting for the generation server {}: {}", replica.server.url, problem)
            self._announce()

    # Slots

    @contextlib.contextmanager
    def lease(self, claim: Claim) -> Iterator[Lease]:
        """Hold a slot for one attempt, and learn from how it ends. Raises ServerError."""
        replica = self._wait_for_slot(claim)
        lease = Lease(replica)
        replica.leases.add(lease)
        replica.starting.add(lease)
        replica.leased_at = monotonic()
        self._sent_prefixes.add(claim.prefixes, replica)
        try:
            self._clear_the_way(lease, claim)
            lease.is_sent = True
            yield lease
            replica.note_success()
        except ServerError as error:
            if lease.is_sent:
                self._note_failure(lease, error)
            raise
        finally:
            self._end_start(lease)
            replica.leases.remove(lease)
            self._announce()

    @contextlib.contextmanager
    def postpone(self, lease: Lease) -> Iterator[None]:
        """For a wait before the attempt, in which its replica may die. Raises ServerError."""
        replica, lease.is_sent = lease.replica, False
        yield
        if replica.is_in_doubt:
            self.confirm(replica)
        if replica.problem:
            raise ServerError(Kind.UNREACHABLE, replica.problem)
        lease.is_sent = True

    def note_output(self, lease: Lease) -> None:
        """The server has begun to answer, so it works, and this prompt did not kill it."""
        lease.has_output, lease.replica.failures = True, 0
        is_awaited = lease.replica.reserved_for is not None
        self._end_start(lease)
        if is_awaited:
            self._announce()

    def _wait_for_slot(self, claim: Claim) -> Replica:
        def candidates() -> list[Replica]:
            """A replica that has not failed this request is worth waiting for."""
            able = [replica for replica in self.healthy if claim.fits(replica.server)]
            return [replica for replica in able if replica not in claim.failed_on] or able

        def free() -> list[Replica]:
            return [replica for replica in candidates() if replica.has_room]

        if not (choices := free()):
            self._wait_for(lambda: free() or not candidates(), _LEASE_SECONDS)
            choices = free()
        if not choices:
            problem = "every slot stayed busy" if candidates() else self.problem or "none can do it"
            raise ServerError(Kind.UNREACHABLE, f"no server is available: {problem}")
        return self._choose(choices, claim.prefixes)

    def _choose(self, choices: list[Replica], prefixes: list[int]) -> Replica:
        """The least busy, unless a somewhat busier one probably has the prompt in its cache."""
        savings = self._sent_prefixes.savings(prefixes, among=choices)

        def cost(replica: Replica) -> tuple[float, float]:
            return len(replica.leases) - CACHE_WORTH * savings.get(replica, 0), replica.leased_at

        return min(choices, key=cost)

    def _clear_the_way(self, lease: Lease, claim: Claim) -> None:
        """Returns at once for a job to which nothing has happened. Raises ServerError."""
        replica = lease.replica
        if claim.is_suspect:
            # The next death has to be its own doing. So no other prompt is read beside it, and the
            # server shows that it was alive before.
            replica.reserved_for = lease
            self._wait_for(lambda: len(replica.starting) == 1 or replica.problem, _LEASE_SECONDS)
            replica.is_trial_due = True
        if claim.is_suspect or claim.is_resumed or claim.failed_on:
            self.confirm(replica)  # What failed before may have restarted it with another model.
        if replica.problem:
            raise ServerError(Kind.UNREACHABLE, replica.problem)

    def _note_failure(self, lease: Lease, error: ServerError) -> None:
        replica = lease.replica
        logger.warning("The generation server {} failed: {}", replica.server.url, error.summary)
        replica.note_failure(lease, error)
        if error.kind is Kind.TIMEOUT:  # A network that lost one connection may have lost them all.
            replica.server.drop_idle_connections()
        if error.kind is Kind.UNREACHABLE and replica.is_healthy:
            self._take_out(replica, error.summary)
        elif error.may_be_death:
            self.start_check(replica)

    def _end_start(self, lease: Lease) -> None:
        lease.replica.starting.discard(lease)
        if lease.replica.reserved_for is lease:
            lease.replica.reserved_for = None

    def _wait_for(self, condition: Callable[[], object], seconds: float | None) -> None:
        with gevent.Timeout(seconds, False):  # type: ignore[arg-type]
            while not condition():
                self._changed.wait()

    def _announce(self) -> None:
        changed, self._changed = self._changed, Event()
        changed.set()
        self.on_change()
