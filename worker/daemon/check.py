"""`python -m worker check`: tries everything that the daemon needs, without taking work."""

import argparse
import contextlib
from collections.abc import Iterator

import gevent

from worker.daemon import advice
from worker.daemon.admission import ModelAdmission, require_text
from worker.daemon.link import Link, LinkError, WrongKeyError, raise_if_refusal
from worker.daemon.machine import models_to_offer, why_none
from worker.daemon.main import run_with_settings
from worker.daemon.outbox import Outbox
from worker.daemon.seat import Seat
from worker.daemon.settings import Settings
from worker.daemon.supervisor import server_for_a_command
from worker.daemon.worker import (
    guess_lanes,
    load_listed_model,
    load_model,
    make_pool,
    make_safety,
    make_shared_servers,
)
from worker.engine.attempt.pipeline import JobStats, Pipeline
from worker.engine.failures import ServerError
from worker.engine.lanes.choice import Lanes
from worker.engine.servers.health import Deployment
from worker.engine.servers.pool import DeploymentPool
from worker.engine.servers.shared import SharedServer
from worker.engine.servers.stream import Expired
from worker.protocol import to_worker
from worker.protocol.job import JobError
from worker.runtime import golden, logs
from worker.runtime.exits import ConfigError, ExitError

_REFUSAL_SECONDS = 2


def main(args: list[str]) -> int:
    argparse.ArgumentParser(prog="python -m worker check", description=__doc__).parse_args(args)
    return run_with_settings(lambda settings: _Check(settings).run())


class _Check:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._exit_code = 0

    def run(self) -> int:
        settings = self._settings
        if settings.loguru_level == "INFO":
            logs.configure("ERROR", settings.log_format)  # The report says it all.
        _say("ok", "settings")
        with server_for_a_command(settings):
            return self._try_all()

    def _try_all(self) -> int:
        settings = self._settings
        warnings = advice.about_settings(settings)
        lanes = None
        if settings.is_for_one_model:
            lanes = self._try_pool(make_pool(settings), warnings)
        else:
            for server in make_shared_servers(settings):
                self._try_shared_server(server, warnings)
        if settings.enable_safety:
            with self._step("safety server", "Check that it runs, and SAFETY_SERVER_URL"):
                make_safety(settings).run_trial()
        if settings.golden_file:
            with self._step("golden file"):
                golden.read_recorded(settings.golden_file)
                if lanes:
                    require_text(lanes)
        for url in settings.backend_url:
            with self._step(f"coordinator {url}", "Check that it runs, BACKEND_URL and API_KEY"):
                _try_coordinator(url, settings)
        for warning in warnings:
            _say("warning", warning)
        return self._exit_code

    def _try_shared_server(self, server: SharedServer, warnings: list[str]) -> None:
        """Like the daemon, it loads no model that has others beside it."""
        url, seats = server.process.url, []
        hint = "Check that it runs, INFERENCE_SERVER_URL and its key"
        with self._step(f"generation server {url}", hint, says_ok=False):
            seats = [Seat(server, name) for name in models_to_offer(self._settings, server)]
            if not seats:
                raise ExitError(why_none(server))
        for seat in seats:
            if not seat.deployment.is_on_demand:
                self._try_pool(seat.pool, warnings, seat)
                continue
            state = "loaded" if seat.warmth == "loaded" else "not loaded"
            with self._step(f"{seat.name} on {url} ({state}; it is tried on its first use)"):
                seat.deployment.server.identify()

    def _try_pool(
        self, pool: DeploymentPool, warnings: list[str], seat: Seat | None = None
    ) -> Lanes | None:
        settings, lanes = self._settings, None
        for deployment in pool.deployments:
            pool.check(deployment)
        with self._step("tokenizer", says_ok=False):
            if not (pool.healthy or settings.model_id or settings.model_config_name):
                raise ExitError("no server names a model: set MODEL_ID")
            model = load_listed_model(settings, seat) if seat else load_model(settings, pool)
            lanes = guess_lanes(settings, model, pool)
        admission = ModelAdmission(settings, lanes) if lanes else None
        if lanes:
            warnings += advice.about_lanes(lanes)
            for deployment in pool.healthy:
                warnings += advice.about_server(settings, lanes, deployment.server)
            if lanes.model.renderer:
                _say("ok", "tokenizer")
            _say("ok", advice.summary(lanes))
        for deployment in pool.deployments:
            hint = "Check that it runs, and INFERENCE_SERVER_URL, its key and SERVED_MODEL_NAME"
            if lanes and lanes.model.expected.objection(deployment.server.info):
                hint = ""  # The objection says what to change.
            with self._step(f"generation server {deployment.server.url}", hint):
                _try_server(deployment, lanes)
                if admission:
                    admission.require_one_model(deployment)
        return lanes

    @contextlib.contextmanager
    def _step(self, subject: str, hint: str = "", says_ok: bool = True) -> Iterator[None]:
        try:
            yield
        except (ExitError, JobError, LinkError, ServerError) as error:
            self._exit_code = max(self._exit_code, getattr(type(error), "code", 1))
            has_own_hint = isinstance(error, ConfigError | WrongKeyError) or not hint
            _say("FAILED", f"{subject}: {error}" + ("" if has_own_hint else f". {hint}"))
        else:
            if says_ok:
                _say("ok", subject)


def _say(verdict: str, text: str) -> None:
    print(f"{verdict:<8}{logs.one_line(logs.without_credentials(text))}", flush=True)


def _try_server(deployment: Deployment, lanes: Lanes | None) -> None:
    if deployment.problem:
        raise ExitError(deployment.problem)
    if lanes:  # A healthy server can still refuse our key or the model's name.
        list(Pipeline(lanes.only(deployment)).run("check", lanes.smallest_job(), JobStats()))


def _try_coordinator(url: str, settings: Settings) -> None:
    """A coordinator objects to a key at once, and sends no work before it has our info frame."""
    link = Link(url, settings.api_key.get_secret_value(), settings.heartbeat_timeout, Outbox())
    with (
        contextlib.closing(link),
        contextlib.suppress(Expired, to_worker.UnreadableError),
        gevent.Timeout(_REFUSAL_SECONDS, Expired),
    ):
        raise_if_refusal(to_worker.parse(link.receive()))
