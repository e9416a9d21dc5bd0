"""What an EventStream puts on the wire, read from a bare socket."""

import asyncio
import socket

import pytest
import uvloop
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from worker.coordinator.frontends.frontend import Frontend
from worker.coordinator.http import event_stream
from worker.coordinator.http.budget import Budget, Share, response_budget
from worker.coordinator.http.event_stream import MAX_UNSENT_EVENTS, EventStream
from worker.coordinator.service import ServiceError

FRONTEND = Frontend(None, str.encode, b".", b"end", str, str)
LARGE = "x" * 2**16


def exchange(script, version="1.1", budget=None):
    """The body as it is framed. The client reads nothing until the script sets `may_read`."""

    async def run():
        loop, may_read, failures = asyncio.get_running_loop(), asyncio.Event(), []

        async def handle(request):
            stream = EventStream(request, FRONTEND, 60, Share(budget or response_budget(), "key"))
            stream.start()
            try:
                await script(stream, may_read)
                may_read.set()
                await stream.end(b"end")
            except (Exception, pytest.fail.Exception) as error:
                failures.append(error)
                raise web.HTTPInternalServerError from None
            finally:
                may_read.set()
                stream.close()
            return stream.response

        async with asyncio.timeout(30), RawTestServer(handle) as server:
            with socket.create_connection((server.host, server.port)) as client:
                client.sendall(
                    f"GET / HTTP/{version}\r\nHost: x\r\nConnection: close\r\n\r\n".encode()
                )
                client.setblocking(False)
                await may_read.wait()
                received = bytearray()
                while piece := await loop.sock_recv(client, 2**20):
                    received += piece
        assert not failures
        return bytes(received).partition(b"\r\n\r\n")[2]

    return uvloop.run(run())


async def three_turns(stream, may_read):
    for turn in (["a", "b"], ["c", "é"], ["e"]):
        for text in turn:
            stream.send([text])
        await asyncio.sleep(0.01)


def test_what_is_sent_in_one_turn_leaves_as_one_chunk():
    assert exchange(three_turns) == "2\r\nab\r\n3\r\ncé\r\n1\r\ne\r\n3\r\nend\r\n0\r\n\r\n".encode()


def test_an_http_1_0_client_gets_no_chunk_framing():
    assert exchange(three_turns, "1.0") == "abcéeend".encode()


def test_the_last_events_leave_with_the_end():
    async def script(stream, may_read):
        stream.send(["a"])
        stream.expect_end()
        await asyncio.sleep(0.01)

    assert exchange(script) == b"4\r\naend\r\n0\r\n\r\n"


def test_the_opening_waits_for_a_token_but_not_for_ever(monkeypatch):
    monkeypatch.setattr(event_stream, "REFUSAL_WINDOW", 0.01)

    async def script(stream, may_read):
        stream.begin(["role"], {})
        assert not stream.is_open
        await asyncio.sleep(0.05)
        assert stream.is_open

    assert exchange(script, "1.0") == b"roleend"


def test_a_client_that_pauses_gets_everything_in_order():
    events = [f"<{number}{LARGE if number < 300 else ''}>" for number in range(2000)]

    async def script(stream, may_read):
        for number, event in enumerate(events):
            stream.send([event])
            await asyncio.sleep(0)
            if number == 1000:
                may_read.set()

    assert exchange(script, "1.0") == "".join([*events, "end"]).encode()


def test_only_a_client_that_does_not_read_is_too_slow():
    async def script(stream, may_read):
        for _ in range(2 * MAX_UNSENT_EVENTS):  # One large message from a worker.
            stream.send(["x"])
        for _ in range(300):
            stream.send([LARGE])
            await asyncio.sleep(0)
        with pytest.raises(ServiceError, match="too far behind"):
            for _ in range(MAX_UNSENT_EVENTS + 1):
                stream.send(["x"])

    assert exchange(script, "1.0").endswith(b"xend")


def test_a_backlog_is_paid_for_until_it_is_read():
    budget, sent = Budget(2**24, "too large", "exhausted"), []

    async def script(stream, may_read):
        with pytest.raises(ServiceError, match="too far behind"):
            for number in range(1000):
                stream.send([event := f"<{number}{3 * LARGE}>"])
                sent.append(event)
                await asyncio.sleep(0)
        assert budget.size / 2 <= budget.free < budget.size / 2 + 4 * len(LARGE)
        may_read.set()
        while budget.free < budget.size:
            await asyncio.sleep(0.01)

    assert exchange(script, "1.0", budget) == "".join([*sent, "end"]).encode()


def test_a_client_that_blocks_a_write_is_disconnected(monkeypatch):
    monkeypatch.setattr(event_stream, "WRITE_TIMEOUT", 0.05)

    async def script(stream, may_read):
        for _ in range(300):
            stream.send([LARGE])
            await asyncio.sleep(0)
        await asyncio.Event().wait()  # Only the disconnection ends this.

    assert len(exchange(script, "1.0")) < 300 * len(LARGE)
