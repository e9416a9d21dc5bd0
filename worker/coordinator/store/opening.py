"""Which store a coordinator uses."""

import os
from pathlib import Path
from urllib.parse import quote

import platformdirs
from loguru import logger
from redis.asyncio import Redis

from worker.coordinator.settings import CoordinatorSettings
from worker.coordinator.store.redis import RedisStore
from worker.coordinator.store.sqlite import SqliteStore
from worker.coordinator.store.store import Limits, Store


def open_store(settings: CoordinatorSettings, port: int, redis: Redis | None) -> Store:
    """`port` is the one that the coordinator listens on."""
    if redis:
        return RedisStore(redis, Limits())
    folder = data_folder(settings, port)
    logger.info("The store is in {}", folder)
    return SqliteStore(folder, Limits())


def data_folder(settings: CoordinatorSettings, port: int) -> Path:
    if settings.coordinator_data_dir:
        return settings.coordinator_data_dir.expanduser()
    if from_systemd := os.environ.get("STATE_DIRECTORY"):
        return Path(from_systemd.split(":")[0])
    # Two services on one host cannot have the same address, so they never share a store.
    host = quote(settings.coordinator_address.host, safe="")
    return platformdirs.user_state_path("inference-worker") / f"coordinator-{host}-{port}"
