"""`python -m worker coordinator`: builds the parts, serves until a signal, then drains."""

import argparse
import asyncio
import gc
import ipaddress
import resource
import signal
import socket
import ssl
from contextlib import suppress
from typing import Any

import uvloop
from loguru import logger

from worker.coordinator.access.access_policy import AccessPolicy
from worker.coordinator.http.routes import BACKGROUND, build_app
from worker.coordinator.http.site import BACKLOG, HttpSite
from worker.coordinator.redis.mailbox import redis_client
from worker.coordinator.redis.peers import RedisPeers
from worker.coordinator.scheduler.peers import Peers
from worker.coordinator.scheduler.scheduler import Scheduler
from worker.coordinator.settings import CoordinatorSettings
from worker.coordinator.store.opening import open_store
from worker.coordinator.store.store import Store
from worker.coordinator.workers.links import Links
from worker.protocol import to_worker
from worker.runtime import logs
from worker.runtime.environment import HostPort
from worker.runtime.exits import ConfigError, ExitError


def main(args: list[str]) -> int:
    argparse.ArgumentParser(
        prog="python -m worker coordinator",
        description="Serves workers behind an OpenAI-compatible API. Settings come from the "
        "environment, then from .env: COORDINATOR_ADDRESS, WORKER_API_KEYS, CLIENT_API_KEYS.",
    ).parse_args(args)
    settings = CoordinatorSettings.load()
    logs.configure(settings.loguru_level, settings.log_format)
    resolved = _resolve(settings.coordinator_address)
    policy = AccessPolicy(settings, is_public=not ipaddress.ip_address(resolved[0]).is_loopback)
    tls = _tls_context(settings)
    _allow_many_connections()
    with _listen(settings.coordinator_address, resolved) as listener:
        uvloop.run(_run(settings, policy, listener, tls))
    return 0


def _allow_many_connections() -> None:
    """Every worker and client takes a descriptor, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports a hard limit that it does not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _tls_context(settings: CoordinatorSettings) -> ssl.SSLContext | None:
    certificate, key = settings.coordinator_tls_cert_file, settings.coordinator_tls_key_file
    if certificate is None:
        if key:
            raise ConfigError("Bad setting. A TLS key needs COORDINATOR_TLS_CERT_FILE.")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # Or OpenSSL asks the terminal.
    except OSError as error:
        raise ConfigError(
            "Bad setting. COORDINATOR_TLS_CERT_FILE and COORDINATOR_TLS_KEY_FILE must name a "
            f"certificate and its unencrypted key, in PEM format: {error.strerror}"
        ) from None
    return context


def _resolve(address: HostPort) -> tuple[Any, ...]:
    try:
        return socket.getaddrinfo(*address, address.family, socket.SOCK_STREAM)[0][4]
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Bad setting. COORDINATOR_ADDRESS: {error}") from None


def _listen(address: HostPort, resolved: tuple[Any, ...]) -> socket.socket:
    try:
        return socket.create_server(resolved, family=address.family, backlog=BACKLOG)
    except OSError as error:
        raise ExitError(f"Cannot listen on COORDINATOR_ADDRESS {address}: {error}") from None


async def _run(
    settings: CoordinatorSettings,
    policy: AccessPolicy,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
) -> None:
    redis_url = settings.redis_url and settings.redis_url.get_secret_value()
    peers = RedisPeers(redis_url) if redis_url else Peers()
    scheduler = Scheduler(settings, peers)
    redis = redis_client(redis_url) if redis_url else None
    store = open_store(settings, listener.getsockname()[1], redis)
    async with peers.joined(scheduler):
        await _serve(settings, policy, scheduler, store, listener, tls)
    await store.close()


async def _serve(
    settings: CoordinatorSettings,
    policy: AccessPolicy,
    scheduler: Scheduler,
    store: Store,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
) -> None:
    links = Links(
        scheduler,
        policy,
        settings.coordinator_heartbeat_timeout,
        settings.coordinator_stall_timeout,
    )
    app = build_app(scheduler, settings, policy, store)
    app.router.add_get(to_worker.PATH, links.serve)

    async def apply_policy() -> None:
        scheduler.declare(policy.config.models, policy.config.fallbacks)
        await links.close_revoked()

    await apply_policy()
    reloading = asyncio.create_task(policy.follow_files(apply_policy))

    signals = asyncio.Semaphore(0)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.release)

    gc.freeze()  # A collection stalls every stream, so it skips all that was loaded by now.
    site = HttpSite(app)
    await site.start(listener, tls)
    app[BACKGROUND].start()
    scheme = "https" if tls else "http"
    logger.info("Listening on {}://{}", scheme, HostPort(*listener.getsockname()[:2]))
    await signals.acquire()

    # The port stays open meanwhile: an interrupted answer may need a worker that reconnects.
    logger.info("Draining. A second signal stops at once")
    await app[BACKGROUND].stop()
    drain, second_signal = map(asyncio.create_task, (scheduler.drain(), signals.acquire()))
    await asyncio.wait(
        [drain, second_signal],
        timeout=settings.coordinator_drain_timeout,
        return_when=asyncio.FIRST_COMPLETED,
    )
    drain.cancel()
    await asyncio.wait([drain])
    reloading.cancel()
    await links.close()
    await site.stop()
