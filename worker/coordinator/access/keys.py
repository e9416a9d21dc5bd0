"""Sets of API keys, kept in step with the files that they came from."""

import asyncio
import hashlib
import hmac
import re
from collections.abc import Awaitable, Callable, Mapping

from loguru import logger
from pydantic import SecretStr

from worker.runtime.environment import read_variables
from worker.runtime.exits import ConfigError

RELOAD_INTERVAL = 1


class Keys:
    """Keys separated by commas or line breaks. An empty set admits everyone."""

    def __init__(self, keys: SecretStr | None) -> None:
        self._digests = _digests(keys)

    @property
    def is_open(self) -> bool:
        return not self._digests

    def replace(self, keys: SecretStr | None) -> bool:
        """Tells whether that changed anything. It never leaves the set empty, and so open."""
        previous, self._digests = self._digests, _digests(keys) or self._digests
        return self._digests != previous

    def admit(self, key: str) -> bool:
        """Takes the same time whichever key matches, and however much of it."""
        offered = _digest(key)
        matches = [hmac.compare_digest(offered, digest) for digest in self._digests]
        return self.is_open or any(matches)


async def follow_key_files(
    keys: Mapping[str, Keys],
    load_settings: Callable[[], object],
    on_change: Callable[[], Awaitable[None]],
) -> None:
    """`keys` are by variable. While a file is unreadable or empty, the last keys stay valid."""
    variables = read_variables()
    from_files = [name for name in keys if name not in variables and not keys[name].is_open]
    last_problem = None
    while from_files:
        await asyncio.sleep(RELOAD_INTERVAL)
        try:
            settings = await asyncio.to_thread(load_settings)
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


def _digests(keys: SecretStr | None) -> list[bytes]:
    listed = re.split(r"[,\n]", keys.get_secret_value()) if keys else []
    return [_digest(key) for key in listed if key.strip()]


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode(errors="surrogateescape")).digest()
