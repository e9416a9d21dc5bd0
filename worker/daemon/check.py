"""`python -m worker check`: tries everything that the daemon needs, without taking work."""

import argparse
import contextlib
from collections.abc import Iterator

import gevent

from worker.daemon import advice
from worker.daemon.admission import ModelAdmission, require_text
from worker.daemon.link import Link, LinkError, WrongKeyError, raise_if_refusal
from worker.daemon.main import run_with_settings
from worker.daemon.outbox import Outbox
from worker.daemon.settings import Settings
from worker.daemon.worker import guess_lanes, load_model, make_pool, make_safety
from worker.engine.attempt.pipeline import JobStats, Pipeline
from worker.engine.failures import ServerError
from worker.engine.lanes.choice import Lanes
from worker.engine.servers.health import Deployment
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
        warnings = advice.about_settings(settings)
        pool, lanes = make_pool(settings), None
        for deployment in pool.deployments:
            pool.check(deployment)
        with self._step("tokenizer", says_ok=False):
            if not (pool.healthy or settings.model_id or settings.model_config_name):
                raise ExitError("no server names a model: set MODEL_ID")
            lanes = guess_lanes(settings, load_model(settings, pool), pool)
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
