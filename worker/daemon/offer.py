"""One model on offer: starts its worker, and keeps it linked until it is asked to stop."""

import contextlib
import functools
import random
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic
from typing import TypeVar

import gevent
from gevent.pool import Group
from gevent.util import wrap_errors
from loguru import logger

from worker.daemon.link import AlreadyLinkedError, Link, LinkError, RefusedError, WrongKeyError
from worker.daemon.metrics import WorkerMetrics
from worker.daemon.probe import sizing
from worker.daemon.seat import Seat
from worker.daemon.session import Session
from worker.daemon.settings import Settings
from worker.daemon.shutdown import Shutdown
from worker.daemon.worker import Worker, lanes_to_probe, make_pool, problem_of, start
from worker.runtime import systemd
from worker.runtime.backoff import backoff
from worker.runtime.exits import ExitError
from worker.runtime.logs import without_credentials

T = TypeVar("T")

_STABLE_LINK_SECONDS = 5
_POLL_SECONDS = 0.1


class _Stopped(BaseException):
    """Not an Exception, so that whatever it interrupts lets it through."""


class Offer:
    """It builds one Worker, and keeps its sessions supplied with links."""

    def __init__(
        self,
        settings: Settings,
        shutdown: Shutdown,
        metrics: WorkerMetrics,
        held_bytes: Callable[[], int],
        seat: Seat | None = None,
    ) -> None:
        self.shutdown = shutdown
        self.pool = seat.pool if seat else make_pool(settings)
        self.worker: Worker | None = None
        self.sessions: list[Session] = []  # All but the last are with coordinators that drain.
        self._settings, self._metrics, self._seat = settings, metrics, seat
        self._held_bytes = held_bytes
        self._activity = "Starting"

    def run(self) -> None:
        """Returns after a clean stop. Raises ExitError."""
        with contextlib.suppress(_Stopped):
            if self._settings.perform_oom_test:
                self._unless_stopped(self._only_probe)
            else:
                self.worker = self._unless_stopped(self._start)
                self._stay_linked(self.worker)

    def _start(self) -> Worker:
        return start(
            self._settings, self.pool, self._metrics, self._report, self._stand_by, self._seat
        )

    def _only_probe(self) -> None:
        settings = self._settings
        lanes = lanes_to_probe(settings, self.pool, self._report)
        self._report("Probing the generation server")
        sizing.probe_all(settings, lanes, afresh=True)

    def _stand_by(self, idle: Worker) -> None:
        """Links without taking work, so that the coordinator's status page shows the problem."""

        def show_problem() -> None:
            with contextlib.suppress(ExitError, _Stopped):  # A real link would meet them again.
                self._stay_linked(idle)

        linked = gevent.spawn(show_problem)
        try:
            self.pool.wait_until_healthy()
        finally:
            linked.kill()

    def _stay_linked(self, worker: Worker) -> None:
        """When a coordinator drains, its session goes on beside a new one. They share the slots."""
        urls = deque(random.sample(self._settings.backend_url, len(self._settings.backend_url)))
        keepers, keep = Group(), wrap_errors((Exception, _Stopped), self._keep_session)
        try:
            while True:
                session = Session(worker, self.shutdown, self._held_bytes)
                keeper = keepers.spawn(keep, worker, session, urls)
                gevent.wait([keeper, session.leaving], count=1)  # type: ignore[type-var]
                if not session.leaving.is_set():
                    break
                logger.info("The coordinator at {} drains, so looking for the next", urls[0])
                if not session.has_successor:
                    urls.rotate()
            keepers.join()
        finally:
            keepers.kill()
        if keeper.value:
            raise keeper.value

    def _keep_session(self, worker: Worker, session: Session, urls: deque[str]) -> None:
        self.sessions.append(session)
        try:
            self._supply_links(worker, session, urls)
        finally:
            self.sessions.remove(session)

    def _supply_links(self, worker: Worker, session: Session, urls: deque[str]) -> None:
        after_failure, after_loss = _delays()
        url = urls[0]
        while True:
            linked_at = None
            try:
                connect = functools.partial(self._connect, url, worker, session)
                link = self._unless_stopped(connect, session)
                linked_at, name = monotonic(), self._settings.worker_name
                if worker.admission:
                    model, slots = worker.model.id, worker.slots
                    self._report(f"{name} is serving {model} to {url}, {slots} at once")
                session.serve(link)
                return
            except AlreadyLinkedError:  # It may soon be restarted, or one of many at that address.
                after_failure, delay = _delays()[0], random.uniform(0.5, 1)
            except LinkError as error:
                if self._may_stop(session):
                    return
                if not self._settings.retry_on_error:
                    raise ExitError(f"No link to {url}: {error}") from None
                # A key may allow only one of a machine's many models.
                is_unwanted = self._seat and isinstance(error, RefusedError)
                if is_unwanted or isinstance(error, WrongKeyError):
                    delay = random.uniform(20, 40)
                elif linked_at is None:
                    delay = next(after_failure)
                else:
                    after_failure, fresh = _delays()
                    if monotonic() - linked_at > _STABLE_LINK_SECONDS:
                        after_loss = fresh
                    delay = next(after_loss)
                self._report(f"No link to {url}: {error}. Trying again in {delay:.1f} s", "WARNING")
            is_awaited = session.leaving.is_set() or (linked_at and session.has_work_to_deliver)
            if not is_awaited:
                urls.rotate()
                url = urls[0]
            self._unless_stopped(functools.partial(gevent.sleep, delay), session)
            self._metrics.reconnects.inc()

    def _connect(self, url: str, worker: Worker, session: Session) -> Link:
        while worker.problem and not session.can_pause:  # One that can is told, and shows it.
            gevent.sleep(_POLL_SECONDS)
        key, timeout = self._settings.api_key.get_secret_value(), self._settings.heartbeat_timeout
        others = [each.id for each in self.sessions if each.id and each is not session]
        return Link(url, key, timeout, session.outbox, others)

    def _may_stop(self, session: Session | None) -> bool:
        """A drain, ours or the coordinator's, needs another link only for work under way."""
        has_work = session and session.has_work_to_deliver
        if self.shutdown.is_requested:
            return not (has_work and self.shutdown.seconds_left > 0)
        return bool(session and session.leaving.is_set() and not has_work)

    def _unless_stopped(self, work: Callable[[], T], session: Session | None = None) -> T:
        """For waits without a link."""
        main = gevent.getcurrent()

        def interrupt() -> None:
            self.shutdown.requested.wait()
            while not self._may_stop(session):
                gevent.sleep(_POLL_SECONDS)
            gevent.kill(main, _Stopped)

        if self._may_stop(session):
            raise _Stopped
        watcher = gevent.spawn(interrupt)
        try:
            return work()
        finally:
            watcher.kill()

    def _report(self, activity: str, level: str = "INFO") -> None:
        self._activity = activity
        logger.log(level, "{}", activity)
        systemd.notify(STATUS=without_credentials(activity))

    def why_not_ready(self) -> str | None:
        if self.shutdown.is_requested:
            return "Draining"
        if problem := (self.worker.problem if self.worker else problem_of(self.pool)):
            return problem
        if self.worker and (linked := [each for each in self.sessions if each.link]):
            return linked[-1].problem
        return without_credentials(self._activity)


def _delays() -> tuple[Iterator[float], Iterator[float]]:
    """For a coordinator that is away, and for one that takes the link and then drops it."""
    return backoff(0.25, 10), backoff(0.25, 0.9)
