"""`python -m worker coordinator`: builds the parts, serves until a signal, then drains."""

import argparse
import asyncio
import gc
import ipaddress
import resource
import signal
import socket
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import uvloop
from aiohttp import web
from loguru import logger

from worker.coordinator.access.access_policy import AccessPolicy
from worker.coordinator.http.certificate import Certificate
from worker.coordinator.http.responses.background import Background
from worker.coordinator.http.routes import BACKGROUND, BOOKKEEPER, build_app
from worker.coordinator.http.site import BACKLOG, HttpSite
from worker.coordinator.redis.mailbox import redis_client
from worker.coordinator.redis.peers import RedisPeers
from worker.coordinator.scheduler.peers import Peers
from worker.coordinator.scheduler.scheduler import Scheduler
from worker.coordinator.settings import CoordinatorSettings
from worker.coordinator.store.opening import open_store
from worker.coordinator.succession import Predecessor, SuccessionError, start_successor
from worker.coordinator.workers.links import Links
from worker.protocol import to_worker
from worker.runtime import logs, systemd, traces
from worker.runtime.environment import HostPort
from worker.runtime.exits import ConfigError, ExitError

_FOLLOW_SECONDS = 3  # So long a successor lets clients wait for its predecessor's workers.


def main(args: list[str]) -> int:
    argparse.ArgumentParser(
        prog="python -m worker coordinator",
        description="Serves workers behind an OpenAI-compatible API. Settings come from the "
        "environment, then from .env: COORDINATOR_ADDRESS, WORKER_API_KEYS, CLIENT_API_KEYS.",
    ).parse_args(args)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Until it serves. The default would end it.
    predecessor = Predecessor.find()
    settings = CoordinatorSettings.load()
    logs.configure(settings.loguru_level, settings.log_format)
    traces.configure("inference-coordinator")
    resolved = _resolve(settings.coordinator_address)
    policy = AccessPolicy(settings, is_public=not ipaddress.ip_address(resolved[0]).is_loopback)
    tls = _certificate(settings)
    _allow_many_connections()
    with _listen(settings.coordinator_address, resolved, predecessor) as listener:
        uvloop.run(_run(settings, policy, listener, tls, predecessor))
    traces.flush()
    return 0


def _allow_many_connections() -> None:
    """Every worker and client takes a descriptor, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports a hard limit that it does not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _certificate(settings: CoordinatorSettings) -> Certificate | None:
    chain, key = settings.coordinator_tls_cert_file, settings.coordinator_tls_key_file
    if key and not chain:
        raise ConfigError("Bad setting. A TLS key needs COORDINATOR_TLS_CERT_FILE.")
    return Certificate(chain, key) if chain else None


def _resolve(address: HostPort) -> tuple[Any, ...]:
    try:
        return socket.getaddrinfo(*address, address.family, socket.SOCK_STREAM)[0][4]
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Bad setting. COORDINATOR_ADDRESS: {error}") from None


def _listen(
    address: HostPort, resolved: tuple[Any, ...], predecessor: Predecessor | None
) -> socket.socket:
    if predecessor:
        host, port = predecessor.listener.getsockname()[:2]
        if resolved[0] != host or resolved[1] not in (port, 0):
            raise ConfigError("Bad setting. Another COORDINATOR_ADDRESS needs a full restart.")
        return predecessor.listener
    try:
        return socket.create_server(resolved, family=address.family, backlog=BACKLOG)
    except OSError as error:
        raise ExitError(f"Cannot listen on COORDINATOR_ADDRESS {address}: {error}") from None


async def _run(
    settings: CoordinatorSettings,
    policy: AccessPolicy,
    listener: socket.socket,
    tls: Certificate | None,
    predecessor: Predecessor | None,
) -> None:
    redis_url = settings.redis_url and settings.redis_url.get_secret_value()
    peers = RedisPeers(redis_url) if redis_url else Peers()
    scheduler = Scheduler(settings, peers)
    redis = redis_client(redis_url) if redis_url else None
    store = open_store(settings, listener.getsockname()[1], redis)
    async with peers.joined(scheduler):
        if predecessor and peers.outage:
            raise ExitError("Cannot reach REDIS_URL, so this coordinator does not take over.")
        app = build_app(scheduler, settings, policy, store)
        async with app[BOOKKEEPER].running():
            await _serve(settings, policy, scheduler, app, listener, tls, predecessor)
    await store.close()


async def _serve(
    settings: CoordinatorSettings,
    policy: AccessPolicy,
    scheduler: Scheduler,
    app: web.Application,
    listener: socket.socket,
    tls: Certificate | None,
    predecessor: Predecessor | None,
) -> None:
    links = Links(
        scheduler,
        policy,
        settings.coordinator_heartbeat_timeout,
        settings.coordinator_stall_timeout,
    )
    app.router.add_get(to_worker.PATH, links.serve)

    async def apply_policy() -> None:
        scheduler.declare(policy.config.models, policy.config.fallbacks)
        await links.close_revoked()

    await apply_policy()
    chores = [asyncio.create_task(policy.follow_files(apply_policy))]
    if tls:
        chores.append(asyncio.create_task(tls.follow_files()))

    signals = asyncio.Semaphore(0)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.release)

    gc.freeze()  # A collection stalls every stream, so it skips all that was loaded by now.
    site = HttpSite(app)
    if predecessor:
        site.admits_clients.clear()
        chores.append(asyncio.create_task(_admit_after_workers(site, links, predecessor.workers)))
    await site.start(listener, tls.context if tls else None)
    wanted = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, wanted.set)
    app[BACKGROUND].start()
    scheme = "https" if tls else "http"
    logger.info("Listening on {}://{}", scheme, HostPort(*listener.getsockname()[:2]))
    if predecessor:
        predecessor.relieve()
    else:
        systemd.notify(READY=1)

    await _race(_hand_over(wanted, listener, site, links, app[BACKGROUND]), signals.acquire())
    links.announce_leaving(has_successor=False)

    # The port stays open meanwhile: an interrupted answer may need a worker that reconnects.
    logger.info("Draining. A second signal stops at once")
    await app[BACKGROUND].stop()
    await _race(scheduler.drain(), signals.acquire(), timeout=settings.coordinator_drain_timeout)
    for chore in chores:
        chore.cancel()
    await links.close()
    await site.stop()


async def _race(*rivals: Coroutine[Any, Any, object], timeout: float | None = None) -> None:
    """Until one ends. The others are then cancelled."""
    tasks = [asyncio.create_task(rival) for rival in rivals]
    await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def _hand_over(
    wanted: asyncio.Event,
    listener: socket.socket,
    site: HttpSite,
    links: Links,
    background: Background,
) -> None:
    """Returns once a successor has the socket, and the last client here is served."""
    while True:
        await wanted.wait()
        wanted.clear()
        logger.info("SIGUSR2: starting a successor")
        try:
            pid = await start_successor(listener, links.count_followers())
            break
        except SuccessionError as error:
            logger.error(problem := f"The successor did not start, so this one carries on: {error}")
            systemd.notify(STATUS=problem)
    systemd.notify(MAINPID=pid, STATUS="")
    logger.info("Process {} has taken over. Finishing the requests that are here", pid)
    site.stop_accepting()  # First, so that the workers' new links reach the successor.
    links.announce_leaving(has_successor=True)
    await background.stop()
    await site.see_clients_off()


async def _admit_after_workers(site: HttpSite, links: Links, expected: int) -> None:
    """Or the first clients would find models missing, or only some of their workers."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_FOLLOW_SECONDS):
            while links.count_followers() < expected:
                await asyncio.sleep(0.01)
    site.admits_clients.set()
