"""The listening socket, and how long a connection may stay without asking for anything."""

import asyncio
import socket
import ssl

from aiohttp import web
from aiohttp.typedefs import Handler

BACKLOG = 2048  # A whole fleet reconnects at once after a restart.
FIRST_REQUEST_TIMEOUT = 10  # For the TLS handshake and the headers.
# Between requests. Load balancers keep idle connections for up to 600 s, and a request fails if
# we close one just as they use it.
IDLE_TIMEOUT = 620
FLUSH_TIMEOUT = 2  # For the last responses to leave.


class HttpSite:
    """aiohttp's server, with a short deadline for each connection's first request."""

    def __init__(self, app: web.Application) -> None:
        app.middlewares.insert(0, self._lift_deadline)
        self._runner = web.AppRunner(
            app,
            access_log=None,
            auto_decompress=False,
            handler_cancellation=True,  # A client that hangs up cancels its job at once.
            keepalive_timeout=IDLE_TIMEOUT,
            shutdown_timeout=FLUSH_TIMEOUT,
        )
        self._deadlines: dict[web.RequestHandler, asyncio.TimerHandle] = {}

    async def start(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        await self._runner.setup()
        self._listening = await asyncio.get_running_loop().create_server(
            self._accept,
            sock=listener,
            backlog=BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=FIRST_REQUEST_TIMEOUT if tls else None,
        )

    async def stop(self) -> None:
        self._listening.close()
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
    async def _lift_deadline(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if deadline := self._deadlines.pop(request.protocol, None):
            deadline.cancel()
        return await handler(request)
