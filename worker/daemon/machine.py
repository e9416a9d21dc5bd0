"""A worker that was told no model keeps one offer for each model that its servers list."""

import fnmatch
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gevent
from gevent.event import AsyncResult
from loguru import logger

from worker.daemon.offer import Offer
from worker.daemon.seat import Seat
from worker.daemon.settings import Settings
from worker.daemon.shutdown import Shutdown
from worker.daemon.worker import make_shared_servers
from worker.engine.failures import ServerError
from worker.engine.servers.shared import SharedServer
from worker.runtime.exits import ConfigError, ExitError
from worker.runtime.logs import without_credentials

_POLL_SECONDS = 2
_EAGER_POLL_SECONDS = 0.5  # While a server has nothing on offer.


@dataclass
class _Listed:
    seat: Seat
    weights: str | None
    offer: Offer


class Machine:
    def __init__(
        self, settings: Settings, shutdown: Shutdown, make_offer: Callable[[Seat], Offer]
    ) -> None:
        self.servers = make_shared_servers(settings)
        self.offers: dict[Offer, gevent.Greenlet[..., None]] = {}  # Also those that drain.
        self._settings, self._shutdown, self._make_offer = settings, shutdown, make_offer
        self._problems: dict[SharedServer, str] = {}  # Of those with nothing to offer.
        self._failure: AsyncResult[None] = AsyncResult()

    @property
    def problem(self) -> str:
        """Why nothing is on offer."""
        problems = "; ".join(dict.fromkeys(self._problems.values())) or "not checked yet"
        return without_credentials(f"No generation server is healthy: {problems}")

    def run(self) -> None:
        """Returns after a clean stop. Raises ExitError."""
        followers = [self._spawn(partial(self._follow, each)) for each in self.servers]
        gevent.wait([self._shutdown.requested, self._failure], count=1)
        gevent.killall(followers)
        for offer in self.offers:
            offer.shutdown.request(None)
        gevent.joinall(list(self.offers.values()))
        if self._failure.ready():
            self._failure.get()

    def _spawn(self, work: Callable[[], None]) -> "gevent.Greenlet[..., None]":
        def run() -> None:
            try:
                work()
            except Exception as error:
                self._failure.set_exception(error)

        return gevent.spawn(run)

    def _follow(self, server: SharedServer) -> None:
        listed: dict[str, _Listed] = {}
        while True:
            try:
                models = models_to_offer(self._settings, server)
            except ServerError as error:  # Its models stay, paused, as they do in any outage.
                self._note_problem(server, None if listed else error.summary)
            else:
                self._note_problem(server, None if models else why_none(server))
                self._update(server, listed, models)
            gevent.sleep(_POLL_SECONDS if listed else _EAGER_POLL_SECONDS)

    def _note_problem(self, server: SharedServer, problem: str | None) -> None:
        before = self._problems.pop(server, None)
        if problem:
            self._problems[server] = problem
        if problem and problem != before:
            logger.warning("Waiting for the generation server {}: {}", server.process.url, problem)

    def _update(
        self, server: SharedServer, listed: dict[str, _Listed], models: dict[str, str | None]
    ) -> None:
        for name, entry in list(listed.items()):
            entry.seat.follow_catalog()
            if name not in models or models[name] != entry.weights:
                news = "has changed" if name in models else "is gone"
                listed.pop(name).offer.shutdown.request(f"{name} {news} on {server.process.url}")
        for name in [name for name in models if name not in listed]:
            offer = self._make_offer(seat := Seat(server, name))
            listed[name] = _Listed(seat, models[name], offer)
            self.offers[offer] = self._spawn(partial(self._keep, offer, listed))

    def _keep(self, offer: Offer, listed: dict[str, _Listed]) -> None:
        try:
            offer.run()
        except ExitError as error:
            if offer.worker or len(self.offers) == 1:  # Otherwise it is that one model's trouble.
                raise
            logger.error("{}", error)
        else:
            if any(entry.offer is offer for entry in listed.values()):
                self._shutdown.request(None)  # The order was for the whole worker.
        finally:
            del self.offers[offer]
            offer.pool.close()


def models_to_offer(settings: Settings, server: SharedServer) -> dict[str, str | None]:
    """Raises ServerError, or ConfigError for a server that will never tell."""
    server.refresh()
    models = server.catalog.models
    if not models and server.lister.dialect.name == "tgi" and not server.process.is_resting:
        raise ConfigError("The generation server does not name its model: set MODEL_ID")
    return {name: models[name] for name in models if _matches(name, settings.offer_models)}


def why_none(server: SharedServer) -> str:
    if names := ", ".join(server.catalog.models):
        return f"OFFER_MODELS matches none of its models ({names[:500]})"
    return "it lists no model yet: load one, or set MODEL_ID"


def _matches(name: str, patterns: list[str]) -> bool:
    spellings = name, name.removesuffix(":latest")
    return any(fnmatch.fnmatchcase(each, pattern) for each in spellings for pattern in patterns)
