"""Sends a response that is not streamed. A large one leaves in pieces, as its client reads them."""

import asyncio
from collections.abc import AsyncIterator, Iterator

from aiohttp import web

from worker.coordinator.frontends import lazy_json
from worker.coordinator.http.errors import HangUpError
from worker.coordinator.http.event_stream import WRITE_BYTES, WRITE_TIMEOUT
from worker.coordinator.http.record import RECORD


async def send_whole(
    request: web.Request, body: object, headers: dict[str, str]
) -> web.StreamResponse:
    writes = _in_writes(lazy_json.pieces(body))
    data = next(writes)
    if len(data) < WRITE_BYTES:
        return web.json_response(body=data, headers=headers)

    async def all_writes() -> AsyncIterator[bytes]:
        yield data
        for more in filter(None, writes):
            await asyncio.sleep(0)  # Or a fast client would hold up all other streams.
            yield more

    return await send_gradually(
        request, all_writes(), headers | {"Content-Type": "application/json"}
    )


async def send_gradually(
    request: web.Request, writes: AsyncIterator[bytes], headers: dict[str, str]
) -> web.StreamResponse:
    """Each write is made only when the client has taken the last."""
    response = web.StreamResponse(headers=headers)
    try:
        await response.prepare(request)
        async for data in writes:
            async with asyncio.timeout(WRITE_TIMEOUT):
                await response.write(data)
                await request.writer.drain()
        await response.write_eof()
    except Exception as error:
        # The status has left, so only a broken connection can say that the body is not whole.
        is_hang_up = isinstance(error, TimeoutError | ConnectionError)
        request[RECORD].error = HangUpError() if is_hang_up else error
        if request.transport:
            request.transport.abort()
    return response


def _in_writes(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """All but the last have WRITE_BYTES."""
    buffer = bytearray()
    for piece in pieces:
        rest = memoryview(piece)
        while (room := WRITE_BYTES - len(buffer)) <= len(rest):
            yield bytes(buffer + rest[:room])
            buffer, rest = bytearray(), rest[room:]
        buffer += rest
    yield bytes(buffer)
