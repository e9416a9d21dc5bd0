"""Keeps the keys in step with the files that they came from."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from loguru import logger

from worker.coordinator.access.keys import Keys
from worker.coordinator.settings import CoordinatorSettings
from worker.runtime.environment import read_variables
from worker.runtime.exits import ConfigError

RELOAD_INTERVAL = 1


async def follow(keys: Mapping[str, Keys], on_change: Callable[[], Awaitable[None]]) -> None:
    """`keys` are by variable. While a file is unreadable or empty, the last keys stay valid."""
    variables = read_variables()
    from_files = [name for name in keys if name not in variables and not keys[name].is_open]
    last_problem = None
    while from_files:
        await asyncio.sleep(RELOAD_INTERVAL)
        try:
            settings = await asyncio.to_thread(CoordinatorSettings.load)
        except ConfigError as error:
            if str(error) != last_problem:
                logger.warning("The keys stay as they were. {}", error)
            last_problem = str(error)
            continue
        last_problem = None
        changed = [
            name for name in from_files if keys[name].replace(getattr(settings, name.lower()))
        ]
        if changed:
            logger.info("Reloaded {}", " and ".join(changed))
            await on_change()
