"""Builds the parts that outlive any one link."""

import contextlib
import ctypes
import dataclasses
import functools
import gc
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from time import monotonic
from typing import Any

import gevent
from gevent.lock import Semaphore
from loguru import logger
from msgspec.structs import replace

from worker import __version__
from worker.daemon import advice, open_assistant
from worker.daemon.admission import ModelAdmission, require_text
from worker.daemon.hardware import Hardware
from worker.daemon.metrics import WorkerMetrics
from worker.daemon.probe import sizing
from worker.daemon.seat import Seat
from worker.daemon.settings import Settings
from worker.engine.attempt.pipeline import Pipeline
from worker.engine.attempt.safety import Safety
from worker.engine.dialects.catalogs import names_in
from worker.engine.dialects.lorem import LOREM, LoremServer
from worker.engine.failures import ServerError
from worker.engine.lanes.choice import Lanes, find_lanes, find_working_lanes
from worker.engine.model import files
from worker.engine.model.identity import shown_by
from worker.engine.model.model import Loader, Model
from worker.engine.model.options import ModelOptions
from worker.engine.servers.health import Deployment
from worker.engine.servers.pool import DeploymentPool
from worker.engine.servers.server import Server, ServerOptions
from worker.engine.servers.shared import SharedServer
from worker.engine.servers.stream import Expired, Timeouts
from worker.engine.threads import in_thread
from worker.protocol.features import Features, needs_of, wrong_task
from worker.protocol.job import EmbedJob, GenerateJob, Job, RerankJob, takes_slot
from worker.protocol.to_coordinator import Warmth, WorkerConfig, WorkerInfo
from worker.protocol.to_worker import PROTOCOL
from worker.runtime import golden
from worker.runtime.exits import ConfigError, ExitError
from worker.runtime.logs import without_credentials

Report = Callable[[str], None]

_POLL_SECONDS = 0.5
_QUICK_TRIAL_SECONDS = 20
_AFTER_PROBE_SECONDS = 10
_LOADING = Semaphore()  # transformers imports its parts on first use, which is not thread-safe.

_hardware = functools.cache(Hardware)
_load_files_once = functools.lru_cache(4)(files.load)  # Adapters share their base's.


@dataclass
class Worker:
    """All that it takes to answer a request, apart from a link."""

    settings: Settings
    lanes: Lanes
    safety: Safety | None
    pipeline: Pipeline
    hardware: Hardware
    metrics: WorkerMetrics
    admission: ModelAdmission | None  # None: it only stands by, to tell a coordinator its problem.
    seat: Seat | None = None  # None: it has its servers to itself.
    is_unproven: bool = False  # Its model has never been loaded, so its lanes are a guess.

    @property
    def model(self) -> Model:
        return self.lanes.model

    @property
    def pool(self) -> DeploymentPool:
        return self.lanes.pool

    @property
    def slots(self) -> int:
        offered = sum(deployment.process.max_slots for deployment in self.pool.deployments)
        wanted = self.settings.max_parallel_requests
        return min(offered, wanted) if isinstance(wanted, int) else offered

    @property
    def problem(self) -> str | None:
        """Why it can take no work just now."""
        if self.safety and self.safety.problem:
            return without_credentials(f"The safety server is down: {self.safety.problem}")
        return problem_of(self.pool)

    @property
    def capacity(self) -> int:
        """How many requests it can run at once just now."""
        if self.admission is None or (self.safety and self.safety.problem):
            return 0
        return min(self.slots, self.pool.capacity)

    @property
    def warmth(self) -> Warmth:
        if self.seat:
            return self.seat.warmth
        is_resting = all(deployment.process.is_resting for deployment in self.pool.deployments)
        return "cold" if is_resting else "loaded"

    def share_of(self, slots: int) -> int:
        """How many of them to ask the coordinator to fill, beside other models' jobs."""
        return self.seat.shared.turns.share(self.seat.name, slots) if self.seat and slots else slots

    @contextlib.contextmanager
    def turn(self, job: Job | None, on_wait: Callable[[], None]) -> Iterator[None]:
        """Wrap all use of `pipeline` in this. Raises JobError."""
        if self.seat is None:
            self._wake_for(job)
            yield
            return
        if self.is_unproven and job:
            self._refuse_unless_worth_a_load(job, self.seat.deployment.server)
        with self.seat.turn(job, self._prove, on_wait):
            yield

    def _refuse_unless_worth_a_load(self, job: Job, server: Server) -> None:
        """A load may push another model out, and some refusals are certain without it."""
        if server.info.embeds is False and isinstance(job, EmbedJob):
            raise wrong_task("generate")
        if server.info.embeds and isinstance(job, GenerateJob):
            raise wrong_task("embed")
        cannot_count = not (takes_slot(job) or server.dialect.tokenizer or self.model.tokenizer)
        cannot_rank = isinstance(job, RerankJob) and not server.dialect.rerank
        objection = self.lanes.features().objection(needs_of(job))
        if objection and (cannot_count or cannot_rank):
            raise objection

    def _wake_for(self, job: Job | None) -> None:
        """A count by the worker's own tokenizer leaves a resting server alone."""
        program = self.pool.deployments[0].process.program
        needs_server = job is None or takes_slot(job) or self.lanes.chats_natively
        if program and program.is_resting and (needs_server or not self.model.tokenizer):
            try:
                program.wake()
            except ServerError as error:
                raise error.as_job_error("returned") from None

    def _prove(self) -> None:
        """One token loads the model and shows that it works. Raises ServerError or ExitError."""
        assert self.seat and self.admission
        deployment = self.seat.deployment
        if self.is_unproven:
            self.lanes = find_working_lanes(self.model, self.pool, deployment, None)
            self.pipeline = Pipeline(self.lanes, self.safety)
            self.admission = ModelAdmission(self.settings, self.lanes)
            self.pool.admission, self.is_unproven = self.admission, False
        else:
            self.lanes.only(deployment).run_trial(deployment.server)
        deployment.server.identify()  # A router describes only a model that is loaded.
        self.admission.require_same_model(deployment)
        if not deployment.is_proven:
            self.admission.run_entry_test(deployment)

    def features(self) -> Features:
        if self.admission is None:
            return replace(self.lanes.features(), is_out=True)
        known = self.admission.fingerprint
        if self.seat and self.is_unproven:
            known = known.completed_by(shown_by(self.seat.deployment.server.info))
        return replace(self.lanes.features(), fingerprint=known, is_unproven=self.is_unproven)

    def info(self, identity: str, offer: str, session: str | None) -> WorkerInfo:
        return WorkerInfo(
            WorkerConfig(self.model.advertised(self.pool.limits), self.slots),
            self.hardware.describe(),
            self.features(),
            identity,
            session=session,
            offer=offer,
            warmth=self.warmth,
            first_token_timeout=self.settings.first_token_timeout,
            name=self.settings.worker_name,
            protocol=PROTOCOL,
            version=__version__,
            capabilities=["none"],
        )

    def tell(self, on_change: Callable[[], None], on_check: Callable[[], None]) -> None:
        """Whom to call when its capacity may have changed, and when its features may have."""
        self.pool.on_change, self.pool.on_check = on_change, on_check
        if self.safety:
            self.safety.on_change = on_change


def problem_of(pool: DeploymentPool) -> str | None:
    if pool.healthy:
        return None
    return without_credentials(f"No generation server is healthy: {pool.problem}")


def start(
    settings: Settings,
    pool: DeploymentPool,
    metrics: WorkerMetrics,
    report: Report,
    stand_by: Callable[[Worker], None],
    seat: Seat | None = None,
) -> Worker:
    """Waits as long as it takes for a generation server that generates. Raises ExitError.

    `stand_by` is called if only the wrong model is there, and returns once a server is healthy.
    """
    cases = golden.read_recorded(settings.golden_file) if settings.golden_file else []
    is_probed = settings.max_parallel_requests == "auto"
    model = _find_model(settings, pool, report, seat=seat)
    if not pool.healthy:
        idle = Lanes(model, pool, settings.task or "generate")
        stand_by(Worker(settings, idle, None, Pipeline(idle), _hardware(), metrics, None))
    is_unproven = seat is not None and seat.deployment.is_on_demand
    if seat and is_unproven:
        info = seat.deployment.server.info
        lanes = Lanes(
            model, pool, "rerank" if info.reranks else "embed" if info.embeds else "generate"
        )
    elif is_probed:
        lanes = guess_lanes(settings, model, pool)
    else:
        lanes = _wait_for_lanes(settings, model, pool, report)
    if not is_unproven:
        logger.info("{}", advice.summary(lanes))
    if cases:
        require_text(lanes)
    if is_probed:
        report("Probing the generation server")
        sizing.apply(pool, sizing.probe_all(settings, lanes, afresh=False))
    for warning in advice.about_lanes(lanes):
        logger.warning("{}", warning)
    admission = ModelAdmission(settings, lanes)
    pool.admit_by(admission)
    if not pool.wait_until_healthy(_AFTER_PROBE_SECONDS if is_probed else None):
        raise ExitError(problem_of(pool))
    if cases:
        report("Checking the model against GOLDEN_FILE")
        admission.require_golden_answers(cases)
    safety = make_safety(settings) if settings.enable_safety else None
    if safety:
        safety.check_at_start()
    if model.tokenizer or not is_unproven:
        _shed_startup_memory()
    pipeline = Pipeline(lanes, safety)
    return Worker(
        settings, lanes, safety, pipeline, _hardware(), metrics, admission, seat, is_unproven
    )


def lanes_to_probe(settings: Settings, pool: DeploymentPool, report: Report = logger.info) -> Lanes:
    """Waits for a server's health route, but not for it to generate. Raises ExitError."""
    model = _find_model(settings, pool, report, settings.probe_timeout)
    if not pool.healthy:
        raise ExitError(problem_of(pool))
    return guess_lanes(settings, model, pool)


def guess_lanes(settings: Settings, model: Model, pool: DeploymentPool) -> Lanes:
    """If no server can show what it does, the caller's own requests will show what is wrong."""
    for deployment in pool.healthy:  # Only a trial shows which of them merely look like their kind.
        with (
            contextlib.suppress(ServerError, Expired),
            gevent.Timeout(_QUICK_TRIAL_SECONDS, Expired),
        ):
            find_working_lanes(model, pool, deployment, settings.task)
    for deployment in pool.healthy:
        with contextlib.suppress(ServerError):
            return find_lanes(model, pool, deployment.server, settings.task)
    if model.render_error:
        raise model.render_error
    return Lanes(model, pool, settings.task or "generate")


def _wait_for_lanes(
    settings: Settings, model: Model, pool: DeploymentPool, report: Report
) -> Lanes:
    """Only a server that passes the trial is believed: a sick one seems to lack every route."""
    report("Asking the generation server for one token")
    said: dict[Deployment, str] = {}
    while True:
        for deployment in pool.healthy:
            try:
                return find_working_lanes(model, pool, deployment, settings.task)
            except ServerError as error:
                if said.get(deployment) != error.summary:
                    said[deployment] = error.summary
                    problem = f"it failed a one-token trial: {error.summary}"
                    report(f"Waiting for the generation server {deployment.server.url}: {problem}")
        gevent.sleep(_POLL_SECONDS)


def _find_model(
    settings: Settings,
    pool: DeploymentPool,
    report: Report,
    patience: float | None = None,
    seat: Seat | None = None,
) -> Model:
    """Returns once a server is healthy, or is out only because it has the wrong model."""
    pool.watch()
    model = None
    if settings.model_config_name or settings.model_id:  # A wrong name should not have to wait.
        report("Loading the tokenizer")
        model = load_model(settings, pool)
    else:
        pool.keep_out(_lists_no_model)
    if not (pool.healthy or seat):
        report("Waiting for the generation server")
    give_up_at = monotonic() + (patience or math.inf)
    while not pool.wait_until_healthy(_POLL_SECONDS):
        if model and any(model.expected.objection(each.server.info) for each in pool.deployments):
            break
        if monotonic() > give_up_at:
            raise ExitError(f"No generation server became healthy: {pool.problem}")
    return model or (load_listed_model(settings, seat) if seat else load_model(settings, pool))


def _lists_no_model(server: Server) -> str | None:
    is_empty = not (server.info.model or server.info.names)
    has_list = server.dialect.name != "tgi"  # Which is also what a server is that tells nothing.
    return "it lists no model yet: load one, or set MODEL_ID" if is_empty and has_list else None


def make_pool(settings: Settings) -> DeploymentPool:
    options = server_options(settings)
    servers = [Server(url, options) for url in settings.inference_server_url]
    if (settings.model_config_name or settings.model_id) == LOREM:
        servers = [LoremServer(LOREM, options)]
    wanted = settings.max_parallel_requests
    return DeploymentPool(servers, 1 if wanted == "auto" else wanted)


def make_shared_servers(settings: Settings) -> list[SharedServer]:
    options, slots = server_options(settings), settings.max_parallel_requests
    assert slots != "auto"
    return [SharedServer(url, options, slots) for url in settings.inference_server_url]


def load_listed_model(settings: Settings, seat: Seat) -> Model:
    """Under the server's name for it. Raises ExitError."""
    info = seat.deployment.server.info

    def build(source: str | None, load: Loader) -> Model:
        with _LOADING:
            options = _model_options(settings, model_id=source)
            return in_thread(lambda: Model(options, seat.name, load))

    # Such names say little of where a tokenizer is, and each would cost its memory.
    is_only_a_name = seat.deployment.is_on_demand and (seat.shared.catalog.swaps or not info.model)
    model = None if is_only_a_name else build(info.model, _load_files_once)
    if not model or model.expected.objection(info):  # Then the server's name for it is a label.
        model = build(None, lambda source, revision: None)

    def objection(server: Server) -> str | None:
        if seat.name not in names_in(server.info):
            return f"it no longer lists {seat.name}"
        return model.expected.objection(server.info) if model.tokenizer else None

    seat.pool.keep_out(objection)
    return model


def _model_options(settings: Settings, **changes: Any) -> ModelOptions:
    values = {field.name: getattr(settings, field.name) for field in fields(ModelOptions)}
    return dataclasses.replace(ModelOptions(**values), **changes)


def load_model(settings: Settings, pool: DeploymentPool) -> Model:
    """From then on, the pool keeps out servers that have another. Raises ExitError."""
    named = open_assistant.NAMED_CONFIGS.get(settings.model_config_name or "")
    identity = named or settings.model_id or _reported_model(pool)
    model = in_thread(lambda: Model(_model_options(settings), identity))
    pool.keep_out(lambda server: model.expected.objection(server.info))
    return model


def _reported_model(pool: DeploymentPool) -> str:
    servers = [deployment.server.info for deployment in pool.healthy]
    for server in servers:
        if name := server.model or server.name:
            return name
    names = ", ".join(name for server in servers for name in server.names)
    problem = f"has several models ({names[:500]})" if names else "does not name its model"
    raise ConfigError(f"The generation server {problem}: set MODEL_ID")


def make_safety(settings: Settings) -> Safety:
    levels = settings.safety_min_level, settings.safety_caution_level
    url, timeout = settings.safety_server_url, settings.safety_timeout
    return Safety(url, *levels, timeout, fails_open=settings.safety_fail_open)


def server_options(settings: Settings) -> ServerOptions:
    token, password = settings.bearer_token, settings.basic_auth_password
    username = settings.basic_auth_username
    named = open_assistant.NAMED_CONFIGS.get(settings.model_config_name or "")
    return ServerOptions(
        settings.inference_server_api,
        settings.inference_server_route,
        Timeouts(settings.first_token_timeout, settings.token_timeout),
        token.get_secret_value() if token else None,
        (username, password.get_secret_value()) if username and password else None,
        settings.served_model_name,
        settings.model_id or (named.model_id if named else None),
        settings.max_total_length,
    )


def _shed_startup_memory() -> None:
    gc.collect()
    gc.freeze()  # Or every full collection would pause the streams to walk through transformers.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc keeps what parsing the tokenizer took.
