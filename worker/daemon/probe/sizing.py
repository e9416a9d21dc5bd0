"""Probes the deployments, and sizes the worker by the results."""

from pathlib import Path

import gevent
from loguru import logger

from worker.daemon.probe import saved_result
from worker.daemon.probe.search import Bound, Result, Search, TrialError
from worker.daemon.probe.trials import Trials
from worker.daemon.settings import Settings
from worker.engine.lanes.choice import Lanes
from worker.engine.model.model import Model
from worker.engine.servers.health import Deployment
from worker.engine.servers.pool import DeploymentPool
from worker.engine.servers.server import Server
from worker.protocol.limits import Limit
from worker.runtime.exits import ExitError
from worker.runtime.logs import without_credentials

_LENGTH_BOUND = 32_768
_BATCH_BOUND = 256
_EMBEDDING_BATCH_BOUND = 8  # Each request is a batch already, and a queue cannot be seen.
_LENGTH_SHARE_OF_TIME = 2 / 3


def probe_all(settings: Settings, lanes: Lanes, afresh: bool) -> dict[Deployment, Result]:
    """One result for each healthy deployment. Raises ExitError."""
    pool, results = lanes.pool, {}
    for deployment in pool.deployments:
        pool.check(deployment)
        if not deployment.is_healthy:
            logger.warning("Not probing {}, which is down", deployment.server.url)
            continue
        path = _cache_path(settings, lanes.model, deployment.server)
        if not afresh and (result := saved_result.load(path)):
            logger.info("Using the probe's result from {}", path)
        else:
            result = _measure(settings, lanes.only(deployment), deployment.server)
            if result.is_usable:
                saved_result.store(path, result)
        _log(deployment.server, result)
        results[deployment] = result
    if not results:
        raise ExitError(f"No generation server to probe: {pool.problem}")
    return results


def apply(pool: DeploymentPool, results: dict[Deployment, Result]) -> None:
    """A deployment that was down is taken to be as small as the smallest. Raises ExitError."""
    if not all(result.is_usable for result in results.values()):
        raise ExitError("The probe found no usable length in time: raise PROBE_TIMEOUT")
    for deployment in pool.deployments:
        known = [results[deployment]] if deployment in results else list(results.values())
        deployment.process.slots = min(result.safe_batch_size for result in known)
        length = min(result.safe_length for result in known)
        reported = deployment.server.info.limit
        if reported is None or length < reported.total:
            deployment.probed_limit = Limit(length)
        logger.info(
            "Sizing {} to {} requests of {} tokens, a margin of {:.0%} and {:.0%}",
            deployment.server.url,
            deployment.process.slots,
            length,
            1 - deployment.process.slots / min(result.batch_size for result in known),
            1 - length / min(result.max_length for result in known),
        )


def _measure(settings: Settings, lanes: Lanes, server: Server) -> Result:
    trials = Trials(server, lanes)
    search = Search(trials.run)
    with _for_at_most(settings.probe_timeout):
        with _for_at_most(settings.probe_timeout * _LENGTH_SHARE_OF_TIME):
            _measure_length(search, settings, lanes.model, server)
        if search.result.is_usable and lanes.task != "generate":
            slots = server.info.slots
            search.find_batch(search.result.max_length, slots, slots or _EMBEDDING_BATCH_BOUND)
        elif search.result.is_usable:
            _measure_batch(search, trials, settings, server)
    if not search.result.max_length:
        raise ExitError(f"No probe of {server.url} succeeded within PROBE_TIMEOUT")
    return search.result


def _for_at_most(seconds: float) -> gevent.Timeout:
    """Leaves its block silently when the time is up."""
    return gevent.Timeout(seconds, False)  # type: ignore[arg-type]


def _measure_length(search: Search, settings: Settings, model: Model, server: Server) -> None:
    fixed = settings.oom_test_max_length
    try:
        if fixed:
            search.confirm_length(fixed)
        else:
            search.find_length(*_ceiling(settings, model, server), settings.probe_typical_length)
    except TrialError as error:
        what = f"At OOM_TEST_MAX_LENGTH={fixed}, even one" if fixed else "Even the smallest"
        raise ExitError(f"{what} request to {server.url} failed: {error}") from None


def _measure_batch(search: Search, trials: Trials, settings: Settings, server: Server) -> None:
    longest = search.result.max_length
    if not trials.expects_queue:
        search.find_batch(longest, server.info.slots, _BATCH_BOUND)
        trials.expects_queue = search.result.batch_ended_by == "queueing"
    if trials.expects_queue:  # Long requests only make it wait, so they need not all fit at once.
        typical = settings.oom_test_max_length or min(longest, settings.probe_typical_length)
        search.find_batch(typical, server.info.slots, _BATCH_BOUND)


def _ceiling(settings: Settings, model: Model, server: Server) -> tuple[int, Bound]:
    reported = server.info.limit.total if server.info.limit else model.max_length
    if settings.max_total_length and settings.max_total_length < (reported or _LENGTH_BOUND):
        return settings.max_total_length, "setting"
    return (reported, "reported limit") if reported else (_LENGTH_BOUND, "search bound")


def _cache_path(settings: Settings, model: Model, server: Server) -> Path:
    info = server.info
    return saved_result.path_for(
        [
            without_credentials(server.url),
            [server.dialect.name, info.version, info.model, info.limit, info.slots],
            [model.id, model.tokenizer_id, model.name_at(info)],
            [settings.max_total_length, settings.oom_test_max_length],
            settings.probe_typical_length,
        ]
    )


def _log(server: Server, result: Result) -> None:
    if "time bound" in (result.length_ended_by, result.batch_ended_by):
        logger.warning(
            "PROBE_TIMEOUT ended the probe, not a failure, so the limits may be higher. "
            "Raise it, and run `python -m worker probe`"
        )
    logger.info(
        "Max length: {} ({}, ended by: {})", result.max_length, server.url, result.length_ended_by
    )
    logger.info(
        "Batch size: {} (at {} tokens, ended by: {})",
        result.batch_size,
        result.batch_length,
        result.batch_ended_by,
    )
