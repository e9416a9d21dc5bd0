"""Server-sent events to one client, written without making their sender wait."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from aiohttp import HttpVersion11, web

from worker.coordinator.frontends.frontend import Frontend
from worker.coordinator.http.budget import Share
from worker.coordinator.http.errors import HangUpError, RefusalError
from worker.coordinator.service import plain_error
from worker.protocol import codec

WRITE_TIMEOUT = 60
WRITE_BYTES = 2**16  # Of a backlog, so that what a slow client has not read stays in the budget.
MAX_UNSENT_EVENTS = 16_384
# The first chunk waits this long for a token, so that a generation server's refusal can still be
# an HTTP status.
REFUSAL_WINDOW = 0.5

_TOO_SLOW = "The client fell too far behind the answer."
HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx holds the stream back.
}


class _LazyResponse(web.StreamResponse):
    _send_headers_immediately = False  # They leave with the first event, in one packet.


class EventStream:
    """One streamed response. Until it is open, an error can still be an HTTP status.

    What is sent during one turn of the event loop goes to the socket in one plain call. Only what
    may have to wait takes a task: the headers, the end, and the backlog of a slow client.
    """

    def __init__(
        self,
        request: web.Request,
        frontend: Frontend,
        keepalive_interval: float,
        share: Share,
        keep_alive: Callable[[], list[object]] | None = None,
    ) -> None:
        """`share` pays for a backlog, until `close`."""
        self.response = _LazyResponse(headers=HEADERS)
        self.is_open = False
        self._request = request
        self._connection = request.protocol
        self._is_chunked = request.version >= HttpVersion11
        self._frontend = frontend
        self._keepalive_interval = keepalive_interval
        self._keepalive_chunks = keep_alive
        self._loop = asyncio.get_running_loop()
        self._opening: list[object] = []  # Held back during the refusal window.
        self._unsent: deque[bytes] = deque()
        self._unsent_bytes = 0
        self._share = share
        self._sent_at = 0.0
        self._is_flowing = False
        self._is_ending = False
        self._window: asyncio.TimerHandle | None = None
        self._keepalive: asyncio.TimerHandle | None = None
        self._writer: asyncio.Task[bool] | None = None

    def start(self) -> None:
        """Nothing leaves before this. The caller owes a `close`."""
        self._is_flowing, self._sent_at = True, time.monotonic()
        self._keepalive = self._loop.call_later(self._keepalive_interval, self._check_silence)
        if self._unsent:
            self._write_soon()

    def begin(self, chunks: list[object], headers: dict[str, str]) -> None:
        """The answer's first chunks, which wait for the next or for the end of the window."""
        self.response.headers.update(headers)  # Too late if a keep-alive has left.
        self._opening = chunks
        self._window = self._loop.call_later(REFUSAL_WINDOW, self._end_window)

    def send(self, chunks: list[object]) -> None:
        """Raises ServiceError or RefusalError."""
        if self._window:
            self._end_window()
        if len(self._unsent) >= MAX_UNSENT_EVENTS and self._connection.writing_paused:
            raise plain_error("client_too_slow", _TOO_SLOW)
        if chunks:
            encode = self._frontend.encode_event
            data = encode(chunks[0]) if len(chunks) == 1 else b"".join(map(encode, chunks))
            if (backlog := self._unsent_bytes + len(data)) > WRITE_BYTES:
                self._pay_for(backlog)
            self._put(data)

    def keep_alive(self) -> None:
        if self._window:  # Events may be numbered, so none overtakes the first.
            self._end_window()
        elif self._keepalive_chunks:
            self._put(b"".join(map(self._frontend.encode_event, self._keepalive_chunks())))
        else:
            self._put(self._frontend.keep_alive)

    def tell_placement(self, worker_name: str | None) -> None:
        self._put(b": worker %b\n\n" % codec.encode(worker_name))

    def expect_end(self) -> None:
        """`end` follows at once, so what is unsent can leave with it."""
        self._stop()

    async def end(self, last: bytes) -> None:
        """Returns when the connection has taken everything. Raises HangUpError."""
        self._stop()
        if self._window:
            self._end_window()
        self.is_open = self._is_ending = True
        self._put(last)
        if not await (self._writer or self._write_patiently()):
            raise HangUpError

    def close(self) -> None:
        self._stop()
        self._unsent.clear()
        self._share.shrink_to(0)
        if self._writer:
            self._writer.cancel()

    def _stop(self) -> None:
        self._is_flowing = False
        for timer in (self._window, self._keepalive):
            if timer:
                timer.cancel()

    def _pay_for(self, backlog: int) -> None:
        try:
            self._share.grow_to(backlog)
        except RefusalError:
            if self._connection.writing_paused:
                raise plain_error("client_too_slow", _TOO_SLOW) from None
            raise

    def _end_window(self) -> None:
        assert self._window
        self._window.cancel()
        self._window = None
        if self._opening:
            self._put(b"".join(map(self._frontend.encode_event, self._opening)))

    def _check_silence(self) -> None:
        if (silence := time.monotonic() - self._sent_at) >= self._keepalive_interval:
            self.keep_alive()
            silence = 0
        wait = self._keepalive_interval - silence
        self._keepalive = self._loop.call_later(wait, self._check_silence)

    def _put(self, event: bytes) -> None:
        self._sent_at = time.monotonic()
        self._unsent.append(event)
        self._unsent_bytes += len(event)
        if len(self._unsent) == 1 and self._is_flowing and not self._writer:
            self._write_soon()

    def _write_soon(self) -> None:
        if self.is_open and not self._connection.writing_paused:
            self._loop.call_soon(self._write_at_once)
        else:
            self._start_writer()

    def _start_writer(self) -> None:
        self.is_open = True
        self._writer = self._loop.create_task(self._write_patiently())

    def _write_at_once(self) -> None:
        """aiohttp writes only from a coroutine, so this frames the chunk by itself."""
        transport = self._connection.transport
        if self._is_flowing and self._unsent and transport and not transport.is_closing():
            if self._unsent_bytes > WRITE_BYTES:
                self._start_writer()
                return
            data = b"".join(self._unsent)
            self._unsent.clear()
            self._unsent_bytes = 0
            transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)

    async def _write_patiently(self) -> bool:
        """Writes the backlog, and returns whether the client is still there."""
        unsent = self._unsent
        try:
            await self.response.prepare(self._request)
            while unsent and (self._is_flowing or self._is_ending):
                data = self._take_write()
                async with asyncio.timeout(WRITE_TIMEOUT):
                    if self._is_ending and not unsent:
                        await self.response.write_eof(data)
                    else:
                        await self.response.write(data)
                        await self._request.writer.drain()
        except (TimeoutError, ConnectionError):
            if transport := self._connection.transport:
                transport.abort()  # This cancels the request, and so its jobs.
            return False
        self._writer = None
        return True

    def _take_write(self) -> bytes:
        pieces = []
        room = WRITE_BYTES
        while self._unsent and len(self._unsent[0]) <= room:
            pieces.append(self._unsent.popleft())
            room -= len(pieces[-1])
        if pieces:
            self._unsent_bytes -= WRITE_BYTES - room
            self._share.shrink_to(self._unsent_bytes)
            return b"".join(pieces)
        # One long event, cut into copies so that each is freed as it leaves.
        event = self._unsent.popleft()
        starts = reversed(range(0, len(event), WRITE_BYTES))
        self._unsent.extendleft(event[at : at + WRITE_BYTES] for at in starts)
        return self._take_write()
