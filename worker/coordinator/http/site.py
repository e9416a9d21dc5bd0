"""The listening socket and its connections: how long they may idle, and how they are let go."""

import asyncio
import socket
import ssl
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from worker.protocol import to_worker

BACKLOG = 2048  # A whole fleet reconnects at once after a restart.
FIRST_REQUEST_TIMEOUT = 10  # For the TLS handshake and the headers.
# Between requests. Load balancers keep idle connections for up to 600 s, and a request fails if
# we close one just as they use it.
IDLE_TIMEOUT = 620
FLUSH_TIMEOUT = 2  # For the last responses to leave.
_LINGER_SECONDS = 2  # A connection that was used so lately may be about to bring a request.


class HttpSite:
    """aiohttp's server, with a short deadline for each connection's first request."""

    def __init__(self, app: web.Application) -> None:
        app.middlewares.insert(0, self._track)
        app.on_response_prepare.append(self._end_keep_alive)
        self._runner = web.AppRunner(
            app,
            access_log=None,
            auto_decompress=False,
            handler_cancellation=True,  # A client that hangs up cancels its job at once.
            keepalive_timeout=IDLE_TIMEOUT,
            shutdown_timeout=FLUSH_TIMEOUT,
        )
        self._deadlines: dict[web.RequestHandler, asyncio.TimerHandle] = {}
        self.admits_clients = asyncio.Event()  # While it is clear, their requests wait.
        self.admits_clients.set()
        self._links: set[web.RequestHandler] = set()  # Workers' connections.
        self._open_requests = 0
        self._answered_at = time.monotonic()
        self._is_accepting = True

    async def start(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        await self._runner.setup()
        self._listening = await asyncio.get_running_loop().create_server(
            self._accept,
            sock=listener,
            backlog=BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=FIRST_REQUEST_TIMEOUT if tls else None,
        )

    def stop_accepting(self) -> None:
        """Leaves the socket to any other process that has it."""
        self._is_accepting = False
        self._listening.close()

    async def see_clients_off(self) -> None:
        """Serves the connections that it has until all are quiet, and then closes them."""
        while (
            self._open_requests
            or self._deadlines
            or time.monotonic() < self._answered_at + _LINGER_SECONDS
        ):
            await asyncio.sleep(0.05)
        assert self._runner.server
        for connection in set(self._runner.server.connections) - self._links:
            connection.force_close()

    async def stop(self) -> None:
        self.stop_accepting()
        await self._runner.cleanup()

    def _accept(self) -> web.RequestHandler:
        assert self._runner.server
        connection = self._runner.server()
        loop = asyncio.get_running_loop()
        self._deadlines[connection] = loop.call_later(FIRST_REQUEST_TIMEOUT, self._drop, connection)
        return connection

    def _drop(self, connection: web.RequestHandler) -> None:
        del self._deadlines[connection]
        connection.force_close()

    @web.middleware
    async def _track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if deadline := self._deadlines.pop(request.protocol, None):
            deadline.cancel()
        if request.path == to_worker.PATH:
            self._links.add(request.protocol)
            try:
                return await handler(request)
            finally:
                self._links.discard(request.protocol)
        self._open_requests += 1
        try:
            await self.admits_clients.wait()
            return await handler(request)
        finally:
            self._open_requests -= 1
            self._answered_at = time.monotonic()

    async def _end_keep_alive(self, request: web.Request, response: web.StreamResponse) -> None:
        """So that the client's next request goes to the successor."""
        if not (self._is_accepting or request.protocol in self._links):
            response.force_close()
            response.headers["Connection"] = "close"
