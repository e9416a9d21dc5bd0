"""Sees a server's process end, even while nothing is asked of it."""

from collections.abc import Callable
from typing import Any

import gevent
import requests

_READABLE = 1  # The event loop's flag. An idle connection has nothing to read but its end.


class HangUpWatch:
    """Sends the health checks, and watches the connection that the last one left open."""

    def __init__(self, session: requests.Session, on_hang_up: Callable[[], None]) -> None:
        self._session, self._on_hang_up = session, on_hang_up
        self._watcher: Any = None

    def request(self, method: str, url: str, **options: Any) -> requests.Response:
        self._look_away()
        with self._session.request(method, url, stream=True, **options) as response:
            connection = response.raw.connection
            response.content  # noqa: B018 - Reading it leaves the connection idle.
        if response.headers.get("Server") == "llama.cpp" and response.raw.chunked:
            # Its router closes the connection after a reply that it passed on, and does not say so.
            self.drop_connection()
        elif connection and connection.sock:
            self._look_away()
            self._watcher = gevent.get_hub().loop.io(connection.sock.fileno(), _READABLE, ref=False)
            self._watcher.start(self._see_hang_up, connection)
        return response

    def drop_connection(self) -> None:
        self._look_away()
        self._session.close()

    def _see_hang_up(self, connection: object) -> None:
        """The watcher holds `connection`, so that no other socket can get its number."""
        self._look_away()
        self._on_hang_up()

    def _look_away(self) -> None:
        if self._watcher:
            self._watcher.stop()
            self._watcher.close()
            self._watcher = None
