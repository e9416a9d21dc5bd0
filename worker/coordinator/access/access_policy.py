"""The keys and aliases in force, kept in step with the files that they came from."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from loguru import logger
from pydantic import SecretStr

from worker.coordinator.access.config import TeamConfig, read_config
from worker.coordinator.access.keys import (
    ANONYMOUS,
    MIN_PUBLIC_LENGTH,
    KeyRules,
    Keys,
    WorkerKey,
    WorkerKeys,
    digest,
    name_of_listed,
    split_keys,
    too_short,
)
from worker.runtime.environment import read_secret_file, read_variables, secret_file
from worker.runtime.exits import ConfigError

RELOAD_INTERVAL = 1
EMPTY_SECONDS = 5  # A file is empty or gone for a moment while it is saved. Then it is meant.

ContentT = TypeVar("ContentT")


class AccessSettings(Protocol):
    worker_api_keys: SecretStr | None
    client_api_keys: SecretStr | None
    coordinator_config_file: Path | None


@dataclass
class _Source(Generic[ContentT]):
    """One setting's content, and how to read it again if it is a file's."""

    setting: str
    content: ContentT  # False if it is empty.
    read: Callable[[], ContentT] | None
    _empty_since: float | None = None
    _problem: str | None = None  # So that it is logged once.

    async def reload(self) -> bool:
        """Return whether the content changed."""
        if self.read is None:
            return False
        try:
            content = await asyncio.to_thread(self.read)
        except ConfigError as error:
            if self._problem != str(error):
                logger.warning("Did not reload {}, so nothing changes. {}", self.setting, error)
            self._problem, self._empty_since = str(error), None
            return False
        self._problem = None
        if content:
            self._empty_since = None
        else:
            self._empty_since = self._empty_since or time.monotonic()
            if time.monotonic() - self._empty_since < EMPTY_SECONDS:
                return False
        if content == self.content:
            return False
        self.content = content
        if content:
            logger.info("Reloaded {}", self.setting)
        else:
            logger.warning("{} is empty or gone, so the keys that it had are revoked", self.setting)
        return True


class AccessPolicy:
    """Who is admitted, and by which names they may ask for models.

    A reload changes `workers` and `clients` in place.
    """

    def __init__(self, settings: AccessSettings, is_public: bool = False) -> None:
        """`is_public`: other machines can connect. Raises ConfigError."""
        min_length = MIN_PUBLIC_LENGTH if is_public else 0
        self._config = _config_source(settings.coordinator_config_file, min_length)
        self._worker_list = _list_source("WORKER_API_KEYS", settings.worker_api_keys, min_length)
        self._client_list = _list_source("CLIENT_API_KEYS", settings.client_api_keys, min_length)
        self.clients = Keys(ANONYMOUS, min_length)
        self.workers = WorkerKeys(WorkerKey(ANONYMOUS.name), min_length)
        self._apply()
        if is_public and (self.workers.is_open or self.clients.is_open):
            raise ConfigError(
                "Bad setting. Other machines can reach COORDINATOR_ADDRESS, so set WORKER_API_KEYS "
                "and CLIENT_API_KEYS, or [workers] and [keys] in COORDINATOR_CONFIG_FILE."
            )

    @property
    def config(self) -> TeamConfig:
        return self._config.content

    def resolve(self, model: str) -> str:
        """The id of the model that a client means by this name."""
        return self.config.aliases.get(model) or self.resolve_offer(model)

    def resolve_offer(self, model: str) -> str:
        """The id of the model that a worker means by this name."""
        return self.config.served_as.get(model, model)

    async def follow_files(self, on_change: Callable[[], Awaitable[None]]) -> None:
        """Runs until it is cancelled. A broken file does not hold up the others."""
        sources = (self._config, self._worker_list, self._client_list)
        while any(source.read for source in sources):
            await asyncio.sleep(RELOAD_INTERVAL)
            if any([await source.reload() for source in sources]):
                self._apply()
                await on_change()

    def _apply(self) -> None:
        clients = {
            hashed: KeyRules(name_of_listed(hashed), cache_scope=hashed)
            for hashed in self._client_list.content
        }
        workers = {
            hashed: WorkerKey(name_of_listed(hashed)) for hashed in self._worker_list.content
        }
        self.clients.replace(clients | self.config.keys)
        self.workers.replace(workers | self.config.workers)


def _config_source(path: Path | None, min_length: int) -> _Source[TeamConfig]:
    setting = "COORDINATOR_CONFIG_FILE"
    if path is None:
        return _Source(setting, TeamConfig(), None)
    read = partial(read_config, path, min_length)
    if not (config := read()):
        raise ConfigError(f"Bad setting. {setting}: {path} is empty: it has no key and no model")
    return _Source(setting, config, _unless_deleted(path, read, TeamConfig()))


def _list_source(variable: str, listed: SecretStr | None, min_length: int) -> _Source[set[str]]:
    """Its content is the keys' digests."""
    path = secret_file(variable, read_variables()) if listed else None
    setting = f"{variable}_FILE" if path else variable

    def digests(text: str) -> set[str]:
        keys = split_keys(text)
        for number, key in enumerate(keys, 1):
            if len(key) < min_length:
                problem = f"key number {number} {too_short(min_length)}"
                raise ConfigError(f"Bad setting. {setting}: {problem}")
        return set(map(digest, keys))

    source = _Source(setting, digests(listed.get_secret_value() if listed else ""), None)
    if path and path.is_file():  # A pipe gives its keys once, and would then look emptied.
        source.read = _unless_deleted(
            path, lambda: digests(read_secret_file(variable, path)), set()
        )
    return source


def _unless_deleted(
    path: Path, read: Callable[[], ContentT], nothing: ContentT
) -> Callable[[], ContentT]:
    """Deleting a file takes its keys away, as emptying it does."""

    def read_or_nothing() -> ContentT:
        try:
            path.stat()
        except FileNotFoundError:
            return nothing
        except OSError:
            pass  # Reading names the cause.
        return read()

    return read_or_nothing
