"""One model's deployments: which may take work, and which one an attempt gets.

Each is checked every 2 s, after a failure, and when its server hangs up. It gets a trial only to
come in, or when there is cause: a health route can answer while the engine behind it is dead.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any, Protocol

import gevent
from gevent.event import Event
from gevent.lock import Semaphore
from gevent.pool import Group
from loguru import logger

from worker.engine.failures import CutError, Kind, ServerError, SilenceError
from worker.engine.servers.health import Deployment, ServerProcess, State
from worker.engine.servers.server import Server
from worker.protocol.job import Dispatch, fault
from worker.protocol.limits import Limit
from worker.protocol.prefixes import PrefixIndex
from worker.runtime.logs import log_bug

FAILURES_BEFORE_TRIAL = 3
SLOW_TRIAL_SECONDS = 5  # Past this, an idle deployment is out until it passes one.
CACHE_WORTH = 6  # In running requests: so much busier may a server be that has a long prompt.
_HEALTHY_POLL_SECONDS = 2
_UNHEALTHY_POLL_SECONDS = 0.5
_OVERDUE_SHARE = 0.2  # Of the time after which a health route has failed.
_LEASE_SECONDS = 600
_LONG_SILENCE_SECONDS = 60
_TOO_FULL = (Kind.OVERLOAD, Kind.OUT_OF_MEMORY)


@dataclass
class Claim:
    """What one job asks of the deployment for its attempt."""

    fits: Callable[[Server], bool] = lambda server: True
    prefixes: list[int] = field(default_factory=list)  # Of its prompt.
    dispatch: Dispatch = field(default_factory=Dispatch)

    def has_failed_on(self, deployment: Deployment) -> bool:
        return self.dispatch.is_retry and self.dispatch.trace_id in deployment.failed_requests


@dataclass
class Lease:
    """One slot on a deployment, for one attempt."""

    deployment: Deployment
    outages: int  # The deployment's, when the attempt began.
    has_output: bool = False
    is_over: bool = False

    @property
    def saw_outage(self) -> bool:
        return self.deployment.health.outages > self.outages


class Admission(Protocol):
    """The tests that need the model. Each raises ServerError, whose summary becomes the problem."""

    def require_same_model(self, deployment: Deployment) -> None: ...

    def run_trial(self, deployment: Deployment) -> None:
        """Have it generate one token."""

    def run_entry_test(self, deployment: Deployment) -> None:
        """The last step for one that is out."""


class DeploymentPool:
    """Watches the deployments' health, and lends out their servers' slots."""

    def __init__(
        self, servers: Sequence[Server], slots: int | None, shared: ServerProcess | None = None
    ) -> None:
        self.deployments = [
            Deployment(each, shared or ServerProcess(each.url, slots)) for each in servers
        ]
        self.on_change: Callable[[], None] = lambda: None  # Of health, or of slots after a failure.
        self.on_check: Callable[[], None] = lambda: None  # A server may describe itself anew.
        self._objection: Callable[[Server], str | None] = lambda server: None
        self.admission: Admission | None = None
        self._changed = Event()
        self._sent_prefixes: PrefixIndex[Deployment] = PrefixIndex()
        self._check_locks = {deployment: Semaphore() for deployment in self.deployments}
        self._next_checks: dict[Deployment, gevent.Greenlet[..., None]] = {}
        self._watchers = Group()

    @property
    def healthy(self) -> list[Deployment]:
        return [deployment for deployment in self.deployments if deployment.is_healthy]

    @property
    def servers(self) -> list[Server]:
        """Those that say what the worker can do: the healthy ones, else those that have been."""
        known = self.healthy or [each for each in self.deployments if each.has_served]
        return [deployment.server for deployment in known]

    @property
    def problem(self) -> str:
        """Why deployments are out."""
        return "; ".join(dict.fromkeys(each.problem for each in self.deployments if each.problem))

    @property
    def capacity(self) -> int:
        """How many requests the healthy deployments take at once, just now."""
        return sum(deployment.process.usable_slots for deployment in self.healthy)

    @property
    def limits(self) -> list[Limit]:
        """Every deployment's, because an answer may have to move to any of them."""
        known = ((each.reported_limit, each.probed_limit) for each in self.deployments)
        return [limit for pair in known for limit in pair if limit]

    def only(self, deployment: Deployment) -> "DeploymentPool":
        """For testing one deployment: it counts as healthy there alone."""
        pool = DeploymentPool([deployment.server], deployment.process.max_slots)
        (twin,) = pool.deployments
        twin.health.meet("passed")
        twin.process.health.meet("passed")
        twin.has_served, twin.reported_limit = True, deployment.server.info.limit
        twin.probed_limit = deployment.probed_limit
        return pool

    # Health

    def watch(self) -> None:
        """Keep checking every deployment, in the background."""
        for deployment in self.deployments:
            deployment.server.on_hang_up = partial(self._note_hang_up, deployment)
            self._watchers.spawn(self._watch, deployment)

    def close(self) -> None:
        """Its model is no longer on offer."""
        self._watchers.kill()
        for deployment in self.deployments:
            deployment.process.deployments.remove(deployment)
            deployment.server.drop_idle_connections()

    def keep_out(self, objection: Callable[[Server], str | None]) -> None:
        """From now on, a deployment is out while there is an objection to its model."""
        self._objection = objection
        for deployment in self.healthy:
            if problem := objection(deployment.server):
                self._take_out(deployment, problem)

    def admit_by(self, admission: Admission) -> None:
        """Until now, a health route was enough. Every deployment has to come in anew."""
        self.admission = admission
        for deployment in self.deployments:
            deployment.health.meet("failed", deployment.problem or "not tried yet")
            deployment.has_served, deployment.reported_limit = False, None
        gevent.joinall([*map(self._start_check, self.deployments)], SLOW_TRIAL_SECONDS)

    def wait_until_healthy(self, seconds: float | None = None) -> bool:
        self._wait_for(lambda: self.healthy, seconds)
        return bool(self.healthy)

    def check(self, deployment: Deployment) -> None:
        self._start_check(deployment).join()

    def confirm(self, deployment: Deployment, by_trial: bool = False) -> None:
        """Check a healthy one anew. Ends early if it is found out."""
        deployment.is_trial_due |= by_trial
        check = self._start_check(deployment)
        while deployment.is_healthy and not check.dead:
            check.join(0.1)

    @contextlib.contextmanager
    def loading(self, deployment: Deployment) -> Iterator[None]:
        """For a trial that may load the model. No check takes that wait for a fault."""
        process, server = deployment.process, deployment.server
        if process.program:
            process.program.wake()
        with self._check_locks[deployment]:
            may_load, server.may_load = server.may_load, True
            process.attempts += 1
            try:
                server.identify()
                if objection := self._objection(server):
                    raise ServerError(Kind.FATAL, objection)
                yield
            except Exception:
                deployment.is_proven = False
                raise
            finally:
                server.may_load = may_load
                process.attempts -= 1
            deployment.is_proven, deployment.reported_limit = True, server.info.limit
            process.has_stopped_working = False
        self.on_check()
        self._announce()

    def _start_check(self, deployment: Deployment) -> "gevent.Greenlet[..., None]":
        """A check that begins after this call. All who ask before it begins share it."""
        if deployment not in self._next_checks:
            self._next_checks[deployment] = gevent.spawn(self._check, deployment)
        return self._next_checks[deployment]

    def _watch(self, deployment: Deployment) -> None:
        while True:
            self.check(deployment)
            gevent.sleep(_UNHEALTHY_POLL_SECONDS)
            if deployment.is_healthy:
                gevent.sleep(_HEALTHY_POLL_SECONDS - _UNHEALTHY_POLL_SECONDS)

    def _note_hang_up(self, deployment: Deployment) -> None:
        """Mostly an idle connection's end. A server that ends each is not asked all the time."""
        is_news = monotonic() > deployment.process.doubted_at + _UNHEALTHY_POLL_SECONDS
        if deployment.is_healthy and is_news and not deployment.process.is_resting:
            self._doubt(deployment)

    def _doubt(self, deployment: Deployment) -> None:
        deployment.process.doubted_at = monotonic()
        deployment.process.health.meet("doubted")
        self._start_check(deployment)

    def _check(self, deployment: Deployment) -> None:
        with self._check_locks[deployment]:
            del self._next_checks[deployment]
            try:
                if not deployment.process.is_resting and self._check_process(deployment):
                    self._check_model(deployment)
            except ServerError as error:
                logger.debug("The check of {} failed: {}", deployment.server.url, error)
                self._take_out(deployment, error.summary)
                # Where a server has many models, an error may be one model's, but silence is not.
                is_broken = error.kind is Kind.TRANSIENT and not deployment.is_on_demand
                if deployment.has_served and (is_broken or error.kind is Kind.TIMEOUT):
                    deployment.process.has_stopped_working = True
            except Exception as error:  # Or nothing would ever check this deployment again.
                log_bug("A health check failed unexpectedly", error)
                self._take_out(deployment, f"its check failed with {type(error).__name__}")
        self.on_check()
        self._announce()

    def _check_process(self, deployment: Deployment) -> bool:
        process, server, began_at = deployment.process, deployment.server, monotonic()
        overdue = _OVERDUE_SHARE * server.dialect.health_seconds  # That could hide a restart too.
        alarm = gevent.spawn_later(overdue, process.health.meet, "doubted")
        try:
            if server.may_load or not deployment.has_served:
                server.identify()
            else:  # Its catalog shows when the model changes.
                server.check_health()
        except ServerError as error:
            if len(process.deployments) > 1 and _is_up(server):
                raise  # The trouble is this model's alone.
            logger.debug("The check of {} failed: {}", server.url, error)
            if not process.is_resting:
                self._take_down(process, error.summary)
            return False
        finally:
            alarm.kill(block=False)
        if process.doubted_at <= began_at:
            if process.health.state is State.IN_DOUBT:
                process.doubted_at = monotonic()  # The pause for hang-ups begins only now.
            process.health.meet("passed")
        return True

    def _check_model(self, deployment: Deployment) -> None:
        server, admission = deployment.server, self.admission
        if objection := self._objection(server):
            raise ServerError(Kind.FATAL, objection)
        if admission:
            admission.require_same_model(deployment)
        if not deployment.is_healthy:
            deployment.is_proven = False
            if admission and not deployment.is_on_demand:
                admission.run_trial(deployment)
                admission.run_entry_test(deployment)
                deployment.is_proven, deployment.process.has_stopped_working = True, False
            deployment.health.meet("passed")
            deployment.has_served, deployment.failures, deployment.is_trial_due = True, 0, False
            state = "is healthy" if admission else "is up"
            level = "DEBUG" if deployment.is_on_demand else "INFO"  # Or once for every model.
            logger.log(
                level, "The generation server {} {} ({})", server.url, state, server.dialect.name
            )
        elif deployment.is_trial_due and deployment.is_on_demand and not deployment.jobs:
            deployment.is_trial_due = deployment.is_proven = False  # The next job brings a trial.
        elif admission and deployment.is_trial_due:
            self._announce()  # Any doubt is lifted, and others need not wait for the trial.
            self._try_while_serving(deployment, admission)
        deployment.reported_limit = server.info.limit

    def _try_while_serving(self, deployment: Deployment, admission: Admission) -> None:
        """Beside other attempts, a trial may wait or find no room. That proves nothing."""
        deployment.is_trial_due = False  # What fails from now on needs a trial of its own.
        process = deployment.process
        was_busy = process.attempts > 0
        try:
            with gevent.Timeout(SLOW_TRIAL_SECONDS, _SlowTrial):
                admission.run_trial(deployment)
        except _SlowTrial:
            if not (was_busy or process.attempts):
                problem = f"it did not answer a one-token trial in {SLOW_TRIAL_SECONDS} s"
                raise ServerError(Kind.TIMEOUT, problem) from None
            if not process.attempts:  # Now it has the server to itself.
                self._try_while_serving(deployment, admission)
        except ServerError as error:
            may_have_waited = error.kind in (*_TOO_FULL, Kind.TIMEOUT)
            if not (may_have_waited and (was_busy or process.attempts)):
                raise
        deployment.failures = 0

    def _take_down(self, process: ServerProcess, problem: str) -> None:
        process.health.meet("failed", problem)
        for deployment in process.deployments:
            self._take_out(deployment, problem)

    def _take_out(self, deployment: Deployment, problem: str) -> None:
        if deployment.health.meet("failed", problem):
            deployment.process.doubted_at = -math.inf  # The next hang-up is news, however soon.
            url = deployment.server.url
            logger.warning("Waiting for the generation server {}: {}", url, problem)
            self._announce()

    # Slots

    @contextlib.contextmanager
    def lease(self, claim: Claim) -> Iterator[Lease]:
        """Hold a slot for one attempt, and learn from how it ends. Raises ServerError."""
        deployment = self._wait_for_slot(claim)
        process, lease, rescue = deployment.process, None, None
        process.leased += 1
        process.leased_at = began_at = monotonic()
        self._sent_prefixes.add(claim.prefixes, deployment)
        try:
            if process.program and process.is_resting:
                process.program.wake()
                self.confirm(deployment)
            # What failed before may have restarted it. A suspect must not inherit a dead engine.
            if claim.dispatch.is_retry:
                self.confirm(deployment, by_trial=claim.dispatch.deaths > 0)
            if deployment.problem:
                raise ServerError(Kind.UNREACHABLE, deployment.problem)
            this_life = claim.dispatch.trace_id, process.health.outages
            if claim.dispatch.is_retry and (cause := deployment.silences.get(this_life)):
                raise fault("silent", cause)  # It may only have seemed dead, behind this prompt.
            process.attempts += 1
            lease, attempt = Lease(deployment, deployment.health.outages), gevent.getcurrent()
            if len(self.deployments) > 1:
                rescue = gevent.spawn_later(_LONG_SILENCE_SECONDS, self._rescue, lease, attempt)
            yield lease
            deployment.failures = 0
            process.note_success()
        except ServerError as error:
            if lease:
                self._note_failure(lease, claim, error)
                if isinstance(error, SilenceError) and claim.dispatch.trace_id:
                    deployment.silences[this_life] = str(error.as_job_error("silent"))
                self.on_change()  # Before the failure is reported, as its slot may be gone.
            raise
        finally:
            if rescue:
                rescue.kill(block=False)
            if lease:
                lease.is_over = True
                process.attempts -= 1
                if not lease.has_output and monotonic() > began_at + _LONG_SILENCE_SECONDS:
                    deployment.is_trial_due = True
            process.leased -= 1
            self._wake_waiters()

    def _rescue(self, lease: Lease, attempt: Any) -> None:
        """Or a frozen server would hold a prompt for FIRST_TOKEN_TIMEOUT, beside a healthy one."""
        self._wait_for(lambda: lease.deployment.problem and self.healthy, None)
        if not (lease.has_output or lease.is_over):
            attempt.throw(ServerError(Kind.TIMEOUT, f"it is down: {lease.deployment.problem}"))

    def untried(self, claim: Claim) -> list[Deployment]:
        """Those that could take the job, and have not failed it."""
        able = (each for each in self.healthy if claim.fits(each.server))
        return [each for each in able if not claim.has_failed_on(each)]

    def _wait_for_slot(self, claim: Claim) -> Deployment:
        def candidates() -> list[Deployment]:
            """One that has not failed this request is worth waiting for."""
            return self.untried(claim) or [each for each in self.healthy if claim.fits(each.server)]

        def free() -> list[Deployment]:
            return [deployment for deployment in candidates() if deployment.process.has_room]

        if not (choices := free()):
            self._wait_for(lambda: free() or not candidates(), _LEASE_SECONDS)
            choices = free()
        if not choices:
            problem = "every slot stayed busy" if candidates() else self.problem or "none can do it"
            raise ServerError(Kind.UNREACHABLE, f"no server is available: {problem}")
        savings = self._sent_prefixes.savings(claim.prefixes, among=choices)

        def cost(each: Deployment) -> tuple[float, float]:
            """The least busy, unless a somewhat busier one probably has the prompt in its cache."""
            return each.process.leased - CACHE_WORTH * savings.get(each, 0), each.process.leased_at

        return min(choices, key=cost)

    def _note_failure(self, lease: Lease, claim: Claim, error: ServerError) -> None:
        deployment = lease.deployment
        logger.warning("The generation server {} failed: {}", deployment.server.url, error.summary)
        if not claim.has_failed_on(deployment):
            deployment.failed_requests.append(claim.dispatch.trace_id)
            if error.kind in _TOO_FULL:  # Only once, or one bad request would throttle all.
                deployment.process.back_off()
        deployment.failures = 0 if lease.has_output else deployment.failures + 1
        if error.kind is Kind.FATAL or deployment.failures >= FAILURES_BEFORE_TRIAL:
            deployment.is_trial_due = True
        # A network that lost one connection may have lost them all, which would look like a death.
        if error.kind is Kind.TIMEOUT or isinstance(error, CutError):
            deployment.server.drop_idle_connections()
        if error.admits_death and deployment.is_on_demand:  # Other models have other runners.
            self._take_out(deployment, error.summary)
            self._start_check(deployment)
        elif error.kind is Kind.UNREACHABLE or error.admits_death:
            self._take_down(deployment.process, error.summary)
            self._start_check(deployment)
        elif isinstance(error, CutError):
            self._doubt(deployment)

    def _wait_for(self, condition: Callable[[], object], seconds: float | None) -> None:
        with gevent.Timeout(seconds, False):  # type: ignore[arg-type]
            while not condition():
                self._changed.wait()

    def _announce(self) -> None:
        self._wake_waiters()
        self.on_change()

    def _wake_waiters(self) -> None:
        changed, self._changed = self._changed, Event()
        changed.set()


def _is_up(server: Server) -> bool:
    try:
        server.check_health()
    except ServerError:
        return False
    return True


class _SlowTrial(BaseException):
    """Not an Exception, so that nothing between the socket and us takes it for its own."""
