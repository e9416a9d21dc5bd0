"""Chunks to a client, as server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress

from aiohttp import web

from worker.coordinator.http.errors import HangUpError, Problem
from worker.protocol import codec

WRITE_TIMEOUT = 60

_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx holds the stream back.
}


class EventStream:
    """It opens with the first chunk or keep-alive. Until then, an error can be an HTTP status."""

    def __init__(self, request: web.Request, keepalive_interval: float) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self.is_open = False
        self._request = request
        self._keepalive_interval = keepalive_interval
        self._written_at = time.monotonic()
        self._headers: Mapping[str, str] = {}

    async def send(self, chunks: AsyncIterator[object], headers: Mapping[str, str]) -> None:
        """Reads `headers` only when it opens. Raises HangUpError, and whatever `chunks` raises."""
        self._headers = headers
        self._written_at = time.monotonic()
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            async for chunk in chunks:
                await self._write(b"data: %b\n\n" % codec.encode(chunk))
        finally:
            keeping_alive.cancel()
        await self._write(b"data: [DONE]\n\n")

    async def fail(self, error: Exception) -> None:
        """End with an error event in the place of `[DONE]`."""
        if not isinstance(error, HangUpError):
            with suppress(HangUpError):
                await self._write(b"data: %b\n\n" % codec.encode(Problem.of(error).body()))

    async def _keep_alive(self) -> None:
        with suppress(HangUpError):
            while True:
                if (wait := self._written_at + self._keepalive_interval - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                else:
                    await self._write(b": keep-alive\n\n")

    async def _write(self, data: bytes) -> None:
        self._written_at = time.monotonic()
        try:
            if not self.is_open:
                self.is_open = True
                self.response.headers.update(self._headers)
                await self.response.prepare(self._request)
            async with asyncio.timeout(WRITE_TIMEOUT):
                await self.response.write(data)
        except (TimeoutError, ConnectionError):
            if self._request.transport:
                self._request.transport.abort()
            raise HangUpError from None
