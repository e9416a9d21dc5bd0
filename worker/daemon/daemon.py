"""Starts the worker, then keeps it linked to a coordinator until it is asked to stop."""

import contextlib
import functools
import random
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic
from typing import TypeVar

import gevent
from loguru import logger

from worker.daemon import status, systemd
from worker.daemon.link import Link, LinkError, WrongKeyError
from worker.daemon.metrics import WorkerMetrics
from worker.daemon.probe import sizing
from worker.daemon.request import Slots
from worker.daemon.session import Session
from worker.daemon.settings import Settings
from worker.daemon.shutdown import Shutdown
from worker.daemon.worker import Worker, lanes_to_probe, make_pool, problem_of, start
from worker.runtime.backoff import backoff
from worker.runtime.exits import ExitError
from worker.runtime.logs import without_credentials

T = TypeVar("T")

_STABLE_LINK_SECONDS = 5
_POLL_SECONDS = 0.1


class _Stopped(BaseException):
    """Not an Exception, so that whatever it interrupts lets it through."""


class Daemon:
    """The process: it builds one Worker, and keeps its Session supplied with links."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._shutdown = Shutdown(settings.drain_timeout)
        self._metrics = WorkerMetrics()
        self._activity = "Starting"
        self._pool = make_pool(settings)
        self._worker: Worker | None = None
        self._session: Session | None = None

    def run(self) -> None:
        """Returns after a clean stop. Raises ExitError."""
        self._shutdown.listen_for_signals()
        self._shutdown.requested.rawlink(lambda _: systemd.notify(STOPPING=1, STATUS="Draining"))
        if self._settings.status_address:
            status.serve(self._settings.status_address, self._metrics, self._why_not_ready)
        # Ready already: loading a model can take longer than any sensible start timeout.
        systemd.notify(READY=1)
        systemd.feed_watchdog()
        try:
            if self._settings.perform_oom_test:
                self._unless_stopped(self._only_probe)
                return
            self._worker = self._unless_stopped(
                lambda: start(
                    self._settings, self._pool, self._metrics, self._report, self._stand_by
                )
            )
            self._stay_linked(self._worker)
        except _Stopped:
            pass

    def _only_probe(self) -> None:
        settings = self._settings
        lanes = lanes_to_probe(settings, self._pool, self._report)
        self._report("Probing the generation server")
        sizing.probe_all(settings, lanes, afresh=True)

    def _stand_by(self, idle: Worker) -> None:
        """Links without taking work, so that the coordinator's status page shows the problem."""

        def show_problem() -> None:
            with contextlib.suppress(ExitError, _Stopped):  # A real link would meet them again.
                self._stay_linked(idle)

        linked = gevent.spawn(show_problem)
        try:
            self._pool.wait_until_healthy()
        finally:
            linked.kill()

    def _stay_linked(self, worker: Worker) -> None:
        session = self._session = Session(worker, self._shutdown)
        self._add_gauges(worker, session.slots)
        urls = deque(random.sample(self._settings.backend_url, len(self._settings.backend_url)))
        after_failure, after_loss = _delays()
        while True:
            url, linked_at = urls[0], None
            try:
                link = self._unless_stopped(functools.partial(self._connect, url, worker, session))
                linked_at, name = monotonic(), self._settings.worker_name
                if worker.admission:
                    model, slots = worker.model.id, worker.slots
                    self._report(f"{name} is serving {model} to {url}, {slots} at once")
                session.serve(link)
                return
            except LinkError as error:
                if self._may_stop:
                    return
                if not self._settings.retry_on_error:
                    raise ExitError(f"No link to {url}: {error}") from None
                if isinstance(error, WrongKeyError):
                    delay = random.uniform(20, 40)
                elif linked_at is None:
                    delay = next(after_failure)
                else:
                    after_failure, fresh = _delays()
                    if monotonic() - linked_at > _STABLE_LINK_SECONDS:
                        after_loss = fresh
                    delay = next(after_loss)
                self._report(f"No link to {url}: {error}. Trying again in {delay:.1f} s", "WARNING")
            if linked_at is None or not session.has_work_to_deliver:  # Only that one awaits it.
                urls.rotate()
            self._unless_stopped(functools.partial(gevent.sleep, delay))
            self._metrics.reconnects.inc()

    def _connect(self, url: str, worker: Worker, session: Session) -> Link:
        while worker.problem and not session.can_pause:  # One that can is told, and shows it.
            gevent.sleep(_POLL_SECONDS)
        key, timeout = self._settings.api_key.get_secret_value(), self._settings.heartbeat_timeout
        return Link(url, key, timeout, session.outbox)

    @property
    def _may_stop(self) -> bool:
        """A drain that has lost its link needs another."""
        has_work = self._session and self._session.has_work_to_deliver
        return self._shutdown.is_requested and not (has_work and self._shutdown.seconds_left > 0)

    def _unless_stopped(self, work: Callable[[], T]) -> T:
        """For waits without a link."""
        main = gevent.getcurrent()

        def interrupt() -> None:
            self._shutdown.requested.wait()
            while not self._may_stop:
                gevent.sleep(_POLL_SECONDS)
            gevent.kill(main, _Stopped)

        if self._may_stop:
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

    def _why_not_ready(self) -> str | None:
        if self._shutdown.is_requested:
            return "Draining"
        if problem := (self._worker.problem if self._worker else problem_of(self._pool)):
            return problem
        if self._worker and self._session and self._session.link:
            return self._session.problem
        return without_credentials(self._activity)

    def _add_gauges(self, worker: Worker, slots: Slots) -> None:
        metrics = self._metrics
        metrics.ready.set_function(lambda: self._why_not_ready() is None)
        metrics.slots_total.set_function(lambda: worker.slots)
        metrics.slots_usable.set_function(lambda: min(worker.slots, worker.capacity))
        metrics.healthy_servers.set_function(lambda: len(worker.pool.healthy))
        metrics.slots_used.set_function(lambda: len(slots.running))
        metrics.requests_held.set_function(lambda: len(slots.held))


def _delays() -> tuple[Iterator[float], Iterator[float]]:
    """For a coordinator that is away, and for one that takes the link and then drops it."""
    return backoff(0.25, 10), backoff(0.25, 0.9)
