"""Builds the parts that outlive any one link."""

import ctypes
import gc
from collections.abc import Callable
from dataclasses import dataclass, fields

from loguru import logger

from worker.daemon import advice, open_assistant, self_test
from worker.daemon.hardware import Hardware
from worker.daemon.metrics import WorkerMetrics
from worker.daemon.probe import sizing
from worker.daemon.settings import Settings
from worker.engine.dialects.lorem import LOREM, LoremServer
from worker.engine.model.model import Model, ModelOptions
from worker.engine.pipeline import Pipeline
from worker.engine.replicas import ReplicaPool
from worker.engine.safety import Safety
from worker.engine.server import HttpServer, Server, ServerOptions
from worker.engine.stream import Timeouts
from worker.engine.threads import in_thread
from worker.protocol.to_coordinator import Capability, WorkerConfig, WorkerInfo
from worker.runtime import golden
from worker.runtime.exits import ExitError

Report = Callable[[str], None]


@dataclass(frozen=True)
class Worker:
    """All that it takes to answer a request, apart from a link."""

    settings: Settings
    model: Model
    pool: ReplicaPool
    pipeline: Pipeline
    hardware: Hardware
    metrics: WorkerMetrics

    @property
    def slots(self) -> int:
        offered = sum(replica.max_slots for replica in self.pool.replicas)
        wanted = self.settings.max_parallel_requests
        return offered if wanted == "auto" else min(offered, wanted)

    def info(self) -> WorkerInfo:
        config = WorkerConfig(self.model.advertised(self.pool.limits), self.slots)
        name = self.settings.worker_name
        return WorkerInfo(config, self.hardware.describe(), name, list(Capability))


def start(settings: Settings, metrics: WorkerMetrics, report: Report) -> Worker:
    """Waits as long as it takes for a generation server. Raises ExitError."""
    cases = golden.read_recorded(settings.golden_file) if settings.golden_file else []
    model, pool = find_model_and_servers(settings, report)
    if settings.max_parallel_requests == "auto":
        report("Probing the generation server")
        sizing.apply(pool, sizing.probe_all(settings, model, pool, afresh=False))
    for warning in advice.about_settings(settings) + advice.about_servers(settings, model, pool):
        logger.warning("{}", warning)
    if cases:
        report("Checking the model against GOLDEN_FILE")
        self_test.require_golden_answers(cases, model, pool)
    pipeline = Pipeline(model, pool, make_safety(settings) if settings.enable_safety else None)
    _shed_startup_memory()
    return Worker(settings, model, pool, pipeline, Hardware(), metrics)


def find_model_and_servers(
    settings: Settings, report: Report = logger.info, patience: float | None = None
) -> tuple[Model, ReplicaPool]:
    pool = make_pool(settings)
    pool.watch()
    model = None
    if settings.model_config_name or settings.model_id:  # A wrong name should not have to wait.
        report("Loading the tokenizer")
        model = load_model(settings, pool)
    if not pool.healthy:
        report("Waiting for the generation server")
    if not pool.wait_until_healthy(patience):
        raise ExitError(f"No generation server became healthy: {pool.replicas[0].problem}")
    return model or load_model(settings, pool), pool


def make_pool(settings: Settings) -> ReplicaPool:
    servers: list[Server] = [LoremServer()]
    if (settings.model_config_name or settings.model_id) != LOREM:
        options = _server_options(settings)
        servers = [HttpServer(url, options) for url in settings.inference_server_url]
    wanted = settings.max_parallel_requests
    return ReplicaPool(servers, 1 if wanted == "auto" else wanted)


def load_model(settings: Settings, pool: ReplicaPool) -> Model:
    reported = next((replica.server.info.model for replica in pool.healthy), None)
    identity = open_assistant.identity(settings.model_config_name, settings.model_id or reported)
    values = {field.name: getattr(settings, field.name) for field in fields(ModelOptions)}
    return in_thread(lambda: Model(ModelOptions(**values), identity))


def make_safety(settings: Settings) -> Safety:
    levels = settings.safety_min_level, settings.safety_caution_level
    url, timeout = settings.safety_server_url, settings.safety_timeout
    return Safety(url, *levels, timeout, fails_open=settings.safety_fail_open)


def _server_options(settings: Settings) -> ServerOptions:
    token, password = settings.bearer_token, settings.basic_auth_password
    username = settings.basic_auth_username
    return ServerOptions(
        settings.inference_server_api,
        settings.inference_server_route,
        Timeouts(settings.first_token_timeout, settings.token_timeout),
        token.get_secret_value() if token else None,
        (username, password.get_secret_value()) if username and password else None,
    )


def _shed_startup_memory() -> None:
    gc.collect()
    gc.freeze()  # Or every full collection would pause the streams to walk through transformers.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc keeps what parsing the tokenizer took.
