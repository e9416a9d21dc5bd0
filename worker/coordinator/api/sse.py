"""Chunks to a client, as server-sent events."""

import asyncio
from collections.abc import AsyncIterator

from aiohttp import web

from worker.coordinator.api.chunks import Chunk
from worker.coordinator.api.errors import Problem
from worker.protocol import codec

WRITE_TIMEOUT = 60

_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx holds the stream back.
}


async def stream(
    request: web.Request, chunks: AsyncIterator[Chunk], headers: dict[str, str]
) -> web.StreamResponse:
    """Ends with `[DONE]` if the answer is whole, and with an error event if not."""
    response = web.StreamResponse(headers=_HEADERS | headers)
    try:
        await response.prepare(request)
        async for data in _payloads(chunks):
            async with asyncio.timeout(WRITE_TIMEOUT):
                await response.write(b"data: %b\n\n" % data)
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()
    return response


async def _payloads(chunks: AsyncIterator[Chunk]) -> AsyncIterator[bytes]:
    try:
        async for chunk in chunks:
            yield codec.encode(chunk)
    except Exception as error:
        yield codec.encode(Problem.of(error).body())
    else:
        yield b"[DONE]"
