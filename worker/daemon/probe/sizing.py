"""Probes the replicas, and sizes the worker by the results."""

from pathlib import Path

import gevent
from loguru import logger

from worker.daemon.probe import cache
from worker.daemon.probe.search import Bound, Result, Search, TrialError
from worker.daemon.probe.trials import Trials
from worker.exits import ExitError
from worker.logs import without_credentials
from worker.model.model import Model
from worker.protocol.limits import Limit
from worker.servers.pool import Pool, Replica
from worker.servers.server import Server
from worker.settings import Settings

_LENGTH_BOUND = 32_768
_BATCH_BOUND = 256


def probe_all(settings: Settings, model: Model, pool: Pool, afresh: bool) -> dict[Replica, Result]:
    """One result for each healthy replica. Raises ExitError."""
    results = {}
    for replica in pool.replicas:
        pool.check(replica)
        if not replica.is_healthy:
            logger.warning("Not probing {}, which is down", replica.server.url)
            continue
        path = _cache_path(settings, model, replica.server)
        if not afresh and (result := cache.load(path)):
            logger.info("Using the probe's result from {}", path)
        else:
            result = _measure(settings, model, replica.server)
            if result.length_ended_by != "time bound":
                cache.store(path, result)
        _log(replica.server, result)
        results[replica] = result
    if not results:
        raise ExitError(f"No generation server to probe: {pool.replicas[0].problem}")
    return results


def apply(pool: Pool, results: dict[Replica, Result]) -> None:
    """A replica that was down is taken to be as small as the smallest."""
    for replica in pool.replicas:
        known = [results[replica]] if replica in results else list(results.values())
        replica.slots = min(result.safe_batch_size for result in known)
        length = min(result.safe_length for result in known)
        reported = replica.server.info.limit
        if reported is None or length < reported.total:
            replica.probed_limit = Limit(length)
        logger.info(
            "Sizing {} to {} requests of {} tokens, a margin of {:.0%} and {:.0%}",
            replica.server.url,
            replica.slots,
            length,
            1 - replica.slots / min(result.batch_size for result in known),
            1 - length / min(result.max_length for result in known),
        )


def _measure(settings: Settings, model: Model, server: Server) -> Result:
    search = Search(Trials(server, model).run)
    deadline = gevent.Timeout(settings.probe_timeout)
    try:
        with deadline:
            if settings.oom_test_max_length:
                search.confirm_length(settings.oom_test_max_length)
            else:
                search.find_length(*_ceiling(settings, model, server))
            length = search.result.max_length
            if server.dialect.queues and not settings.oom_test_max_length:
                length = min(length, settings.probe_typical_length)
            search.find_batch(length, server.info.slots, _BATCH_BOUND)
    except TrialError as error:
        raise ExitError(f"Even the smallest probe of {server.url} failed: {error}") from None
    except gevent.Timeout:
        if not search.result.max_length:
            raise ExitError(f"No probe of {server.url} succeeded within PROBE_TIMEOUT") from None
        logger.warning("PROBE_TIMEOUT ended the probe, not a failure: the limits may be higher")
    return search.result


def _ceiling(settings: Settings, model: Model, server: Server) -> tuple[int, Bound]:
    reported = server.info.limit.total if server.info.limit else model.max_length
    if settings.max_total_length and settings.max_total_length < (reported or _LENGTH_BOUND):
        return settings.max_total_length, "setting"
    return (reported, "reported limit") if reported else (_LENGTH_BOUND, "search bound")


def _cache_path(settings: Settings, model: Model, server: Server) -> Path:
    info = server.info
    return cache.path_for(
        [
            without_credentials(server.url),
            [server.dialect.name, info.version, info.model, info.limit, info.slots],
            [model.id, model.tokenizer_id],
            [settings.max_total_length, settings.oom_test_max_length],
            settings.probe_typical_length,
        ]
    )


def _log(server: Server, result: Result) -> None:
    logger.info(
        "Max length: {} ({}, ended by: {})", result.max_length, server.url, result.length_ended_by
    )
    logger.info(
        "Batch size: {} (at {} tokens, ended by: {})",
        result.batch_size,
        result.batch_length,
        result.batch_ended_by,
    )
