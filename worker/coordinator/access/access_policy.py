"""The keys and aliases in force, kept in step with the files that they came from."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Protocol

from loguru import logger
from pydantic import SecretStr

from worker.coordinator.access.config import TeamConfig, read_config
from worker.coordinator.access.keys import KeyRules, Keys, unnamed_keys
from worker.runtime.environment import read_variables
from worker.runtime.exits import ConfigError

RELOAD_INTERVAL = 1


class AccessSettings(Protocol):
    worker_api_keys: SecretStr | None
    client_api_keys: SecretStr | None
    coordinator_config_file: Path | None


class AccessPolicy:
    """Who is admitted, and by which names they may ask for models.

    A reload changes `workers` and `clients` in place. It never takes the last key out of either,
    as that would admit everyone.
    """

    def __init__(self, settings: AccessSettings) -> None:
        """Raises ConfigError."""
        self._path = settings.coordinator_config_file
        self.config = read_config(self._path) if self._path else TeamConfig()
        self._unnamed = unnamed_keys(settings.client_api_keys)
        self.clients = Keys(self._unnamed | self.config.keys)
        self.workers = Keys(unnamed_keys(settings.worker_api_keys))

    def resolve(self, model: str) -> str:
        """The id of the model that a client means by this name."""
        return self.config.aliases.get(model, model)

    async def follow_files(
        self, load_settings: Callable[[], AccessSettings], on_change: Callable[[], Awaitable[None]]
    ) -> None:
        """Runs until it is cancelled. A broken config file does not hold up the key files."""
        lists = {"WORKER_API_KEYS": self.workers.by_digest, "CLIENT_API_KEYS": self._unnamed}
        reloads: dict[str, Callable[[], Awaitable[bool]]] = {}
        if any(keys and name not in read_variables() for name, keys in lists.items()):
            reloads["the key files"] = lambda: self._reload_key_files(load_settings)
        if path := self._path:
            reloads["the config file"] = lambda: self._reload_config(path)
        problems: dict[str, str] = {}  # So that each is logged once.
        while reloads:
            await asyncio.sleep(RELOAD_INTERVAL)
            for files, reload in reloads.items():
                try:
                    if await reload():
                        logger.info("Reloaded {}", files)
                        await on_change()
                    problems.pop(files, None)
                except ConfigError as error:
                    if problems.get(files) != str(error):
                        logger.warning("Did not reload {}, so nothing changes. {}", files, error)
                    problems[files] = str(error)

    async def _reload_key_files(self, load_settings: Callable[[], AccessSettings]) -> bool:
        settings = await asyncio.to_thread(load_settings)
        before = self.workers.by_digest, self._unnamed
        self.workers.by_digest = unnamed_keys(settings.worker_api_keys) or self.workers.by_digest
        self._admit(unnamed_keys(settings.client_api_keys) or self._unnamed, self.config)
        return before != (self.workers.by_digest, self._unnamed)

    async def _reload_config(self, path: Path) -> bool:
        # A file is empty for a moment while an editor saves it.
        config = await asyncio.to_thread(
            read_config, path, may_be_empty=self.config == TeamConfig()
        )
        if config == self.config:
            return False
        if not (config.keys or self._unnamed or self.clients.is_open):
            raise ConfigError(f"COORDINATOR_CONFIG_FILE: {path} has no key, which would admit all")
        self._admit(self._unnamed, config)
        return True

    def _admit(self, unnamed: dict[str, KeyRules], config: TeamConfig) -> None:
        self._unnamed, self.config = unnamed, config
        self.clients.by_digest = unnamed | config.keys
