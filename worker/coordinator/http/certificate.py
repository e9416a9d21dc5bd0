"""The coordinator's TLS certificate, which follows its files."""

import asyncio
import ssl
from pathlib import Path

from loguru import logger

from worker.runtime.exits import ConfigError

_POLL_SECONDS = 1


class Certificate:
    def __init__(self, chain: Path, key: Path | None) -> None:
        """Raises ConfigError."""
        self._chain, self._key = chain, key
        self._seen = self._stamps()
        self.context = self._latest = self._load()
        # Loading into a context that is in use would keep an RSA certificate beside a new EC one.
        self.context.sni_callback = self._use_latest

    async def follow_files(self) -> None:
        """Runs until it is cancelled. A half-written renewal leaves the last good one in use."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if (stamps := await asyncio.to_thread(self._stamps)) == self._seen:
                continue
            self._seen = stamps
            try:
                self._latest = await asyncio.to_thread(self._load)
            except ConfigError as error:
                logger.warning("Keeping the last TLS certificate. {}", error)
            else:
                logger.info("Loaded the renewed TLS certificate")

    def _use_latest(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = self._latest

    def _stamps(self) -> list[tuple[int, int]]:
        """A pipe has none, as it can be read only once."""
        try:
            found = [path.stat() for path in (self._chain, self._key) if path and path.is_file()]
        except OSError:
            return []
        return [(each.st_ino, each.st_ctime_ns) for each in found]

    def _load(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            # Without a password, OpenSSL would ask the terminal.
            context.load_cert_chain(self._chain, self._key, password="")
        except OSError as error:
            raise ConfigError(
                "Bad setting. COORDINATOR_TLS_CERT_FILE and COORDINATOR_TLS_KEY_FILE must name a "
                f"certificate and its unencrypted key, in PEM format: {error.strerror}"
            ) from None
        return context
