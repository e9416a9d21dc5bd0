"""The process: its signals, its status server, and the models that it offers."""

import contextlib

import gevent
from loguru import logger

from worker.daemon import advice, status
from worker.daemon.machine import Machine
from worker.daemon.metrics import WorkerMetrics
from worker.daemon.offer import Offer
from worker.daemon.request import Slots
from worker.daemon.seat import Seat
from worker.daemon.settings import Settings
from worker.daemon.shutdown import Shutdown
from worker.daemon.supervisor import Supervisor
from worker.runtime import systemd


class Daemon:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._shutdown = Shutdown(settings.drain_timeout)
        self._metrics = WorkerMetrics()
        self._runner: Offer | Machine
        if settings.is_for_one_model:
            self._runner = Offer(settings, self._shutdown, self._metrics, self._held_bytes)
        else:
            self._runner = Machine(settings, self._shutdown, self._make_offer)
        self._add_gauges()

    def run(self) -> None:
        """Returns after a clean stop. Raises ExitError."""
        self._shutdown.listen_for_signals()
        self._shutdown.requested.rawlink(lambda _: systemd.notify(STOPPING=1, STATUS="Draining"))
        if self._settings.status_address:
            status.serve(self._settings.status_address, self._metrics, self._why_not_ready)
        # Ready already: loading a model can take longer than any sensible start timeout.
        systemd.notify(READY=1)
        if interval := systemd.watchdog_interval():
            gevent.spawn(_feed_watchdog, interval)
        for warning in advice.about_settings(self._settings):
            logger.warning("{}", warning)
        with self._supervising():
            self._runner.run()

    def _supervising(self) -> contextlib.AbstractContextManager[None]:
        if not self._settings.inference_server_command:
            return contextlib.nullcontext()
        runner = self._runner
        (only,) = runner.pool.deployments if isinstance(runner, Offer) else runner.servers
        return Supervisor(self._settings, only.process).running(may_rest=self._is_idle)

    def _is_idle(self) -> bool:
        """Every model is known well enough to stay on offer, and none has a job."""
        has_started = bool(self._offers) and all(offer.worker for offer in self._offers)
        return has_started and not any(slots.running for slots in self._slots)

    def _make_offer(self, seat: Seat) -> Offer:
        shutdown = Shutdown(self._settings.drain_timeout)  # A model that is removed drains alone.
        return Offer(self._settings, shutdown, self._metrics, self._held_bytes, seat)

    @property
    def _offers(self) -> list[Offer]:
        return [self._runner] if isinstance(self._runner, Offer) else list(self._runner.offers)

    @property
    def _slots(self) -> list[Slots]:
        return [session.slots for offer in self._offers for session in offer.sessions]

    def _held_bytes(self) -> int:
        return sum(slots.size for slots in self._slots)

    def _why_not_ready(self) -> str | None:
        """It is ready while any of its models is."""
        if self._shutdown.is_requested:
            return "Draining"
        if isinstance(self._runner, Machine) and not self._offers:
            return self._runner.problem
        reasons = [offer.why_not_ready() for offer in self._offers]
        return reasons[0] if all(reasons) else None

    def _count_slots(self, is_usable: bool) -> int:
        """A server's models share its slots, so each server counts once."""
        by_server: dict[str, int] = {}
        for worker in filter(None, (offer.worker for offer in self._offers)):
            url = worker.pool.deployments[0].server.url
            count = worker.capacity if is_usable else worker.slots
            by_server[url] = max(count, by_server.get(url, 0))
        return sum(by_server.values())

    def _count_healthy_servers(self) -> int:
        return len({each.process for offer in self._offers for each in offer.pool.healthy})

    def _add_gauges(self) -> None:
        metrics = self._metrics
        metrics.ready.set_function(lambda: self._why_not_ready() is None)
        metrics.slots_total.set_function(lambda: self._count_slots(is_usable=False))
        metrics.slots_usable.set_function(lambda: self._count_slots(is_usable=True))
        metrics.healthy_servers.set_function(self._count_healthy_servers)
        metrics.slots_used.set_function(lambda: sum(len(each.running) for each in self._slots))
        metrics.requests_held.set_function(lambda: sum(len(each.held) for each in self._slots))


def _feed_watchdog(interval: float) -> None:
    """From the event loop, so that a stuck loop gets the process restarted."""
    while True:
        systemd.notify(WATCHDOG=1)
        gevent.sleep(interval)
