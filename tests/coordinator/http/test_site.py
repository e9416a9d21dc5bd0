import asyncio
import socket

from aiohttp import web

from worker.coordinator.http import site

REQUEST = b"GET / HTTP/1.1\r\nHost: here\r\n\r\n"


def test_only_a_connection_that_has_asked_for_something_stays_open(monkeypatch):
    monkeypatch.setattr(site, "FIRST_REQUEST_TIMEOUT", 0.5)

    async def run(listener):
        await (http := site.HttpSite(web.Application())).start(listener, None)
        readers, writers = [], []
        for opening in (REQUEST, b"", REQUEST[:-2]):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(opening)
            readers.append(reader)
            writers.append(writer)
        asker, silent, unfinished = readers
        async with asyncio.timeout(30):
            assert await silent.read() == await unfinished.read() == b""
            writers[0].write(REQUEST)
            for _ in range(2):
                await asker.readuntil(b"HTTP/1.1 404")
        for writer in writers:
            writer.close()
        await http.stop()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(run(listener))
