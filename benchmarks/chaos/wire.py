"""The network between a worker and its peer, which can break."""

import asyncio
import contextlib
from urllib.parse import urlsplit

from benchmarks.process import until


class Wire:
    """Faults hit the connections that are open. New ones go to the first peer that accepts."""

    def __init__(self, name, peers):
        self.name = name
        self.peers = peers
        self._connections = set()
        self._carried = 0
        self._sightings = {}  # Whom to call, by the bytes that they wait for.

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        for connection in self._connections:
            connection.abort()

    async def carries_answers(self):
        enough = self._carried + 4096  # Far more than pings and health checks.
        await until(lambda: self._carried > enough, f"answers on {self.name}")

    @contextlib.contextmanager
    def watching(self, mark, on_sight):
        """Calls it before these bytes pass. What a worker sends is masked, so never matches."""
        self._sightings[mark] = on_sight
        try:
            yield
        finally:
            del self._sightings[mark]

    def cut(self, share):
        """Each connection delivers this share of its next data, which splits a frame, and ends."""
        for connection in self._connections:
            connection.last_share = share

    def silence(self):
        """Nothing gets through any more, not even that the other end has closed."""
        for connection in self._connections:
            connection.is_silent = True

    async def _connect(self, near_reader, near):
        for peer in self.peers:
            with contextlib.suppress(OSError):
                port = urlsplit(peer.url).port
                far_reader, far = await asyncio.open_connection("127.0.0.1", port)
                break
        else:
            near.transport.abort()
            return
        connection = _Connection(near, far)
        self._connections.add(connection)
        try:
            await asyncio.gather(
                self._copy(near_reader, far, connection), self._copy(far_reader, near, connection)
            )
        except asyncio.CancelledError:
            pass  # The run is over. Python 3.11 would log this as an error.
        finally:
            self._connections.remove(connection)
            connection.abort()

    async def _copy(self, source, sink, connection):
        previous = b""
        with contextlib.suppress(OSError):
            while data := await source.read(2**16):
                if connection.is_silent:
                    continue
                if sink.is_closing():
                    break
                if connection.last_share is not None:
                    sink.write(data[: int(len(data) * connection.last_share)])
                    connection.abort()
                    break
                self._carried += len(data)
                for mark, on_sight in self._sightings.items():
                    if mark in previous[1 - len(mark) :] + data:
                        on_sight()
                previous = data
                sink.write(data)
                await sink.drain()
        if not connection.is_silent:
            sink.close()


class _Connection:
    def __init__(self, *ends):
        self._ends = ends
        self.is_silent = False
        self.last_share = None

    def abort(self):
        for end in self._ends:
            if not end.is_closing():
                end.transport.abort()
