import asyncio
import http.client
import io
import random
from types import SimpleNamespace

import pytest
import urllib3

from benchmarks import stories
from benchmarks.bench.setups import behind_coordinator
from benchmarks.chaos import verdict
from benchmarks.orders import Order
from benchmarks.rig import Rig
from tests.support.vocabularies import smol_tokenizer
from worker.engine.servers.rush import Rush
from worker.engine.servers.stream import _waiting_chunks


def rush_after_a_second_of(tokens_per_second):
    rush = Rush()
    for step in range(101):
        rush.count(tokens_per_second // 100, 10 + step / 100)
    return rush


def test_only_a_fast_stream_in_a_busy_process_waits():
    busy, now = rush_after_a_second_of(20_000), 11.005
    assert busy.pause(200, began_at=10, now=now) == pytest.approx(0.015)
    assert busy.pause(50, began_at=10, now=now) == 0
    assert busy.pause(1, began_at=now, now=now) == 0
    busy.count(200, now + 1)
    assert busy.pause(400, began_at=10, now=now + 1) == 0
    assert rush_after_a_second_of(1000).pause(200, began_at=10, now=now) == 0


class Packets(io.RawIOBase):
    def __init__(self, packets):
        self._packets, self._rest = iter(packets), b""

    def readable(self):
        return True

    def readinto(self, buffer):
        packet = self._rest or next(self._packets, b"")
        packet, self._rest = packet[: len(buffer)], packet[len(buffer) :]
        buffer[: len(packet)] = packet
        return len(packet)


def response_of(packets):
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    reader = io.BufferedReader(Packets([head, *packets]))
    plain = http.client.HTTPResponse(SimpleNamespace(makefile=lambda mode: reader), method="POST")
    plain.begin()
    options = {"preload_content": False, "original_response": plain}
    return urllib3.HTTPResponse(plain, dict(plain.headers), **options)


def test_chunks_that_wait_are_one_read_which_does_not_wait_for_a_part_of_the_next():
    raw = response_of([b"1\r\na\r\n2\r\nbc\r\n2\r\nd", b"e\r\n1\r\nf\r\n0\r\n\r\n"])
    assert list(_waiting_chunks(raw)) == [b"abc", b"de", b"f"]
    assert raw.isclosed()


@pytest.mark.parametrize("seed", range(20))
def test_a_body_is_the_same_however_it_is_split(seed):
    rng = random.Random(seed)
    lookalike = b"1\r\nx\r\n0\r\n\r\n"
    pieces = [(lookalike * 7000)[: rng.choice([1, 6, 200, 9000, 70_000])] for _ in range(12)]
    forms = [b"%x\r\n%s\r\n", b"%X\r\n%s\r\n", b"%x;name=value\r\n%s\r\n"]
    wire = io.BytesIO(b"".join(rng.choice(forms) % (len(p), p) for p in [*pieces, b""]))
    packets = iter(lambda: wire.read(rng.choice([1, 3, 100, 5000])), b"")
    assert b"".join(_waiting_chunks(response_of(packets))) == b"".join(pieces)


@pytest.mark.parametrize("rest", [b"", b"5\r\nb", b"zz\r\nb\r\n"])
def test_what_came_before_a_break_is_delivered(rest):
    reads = _waiting_chunks(response_of([b"1\r\na\r\n" + rest]))
    assert next(reads) == b"a"
    with pytest.raises(urllib3.exceptions.ProtocolError):
        next(reads)


async def tell_stories_in_a_rush():
    async def tell(number):
        order = Order(f"rush-{number}", interval=0.001)
        story = stories.compose(order.story, smol_tokenizer())
        reply = await client.chat(url, story.preface + order.messages, **story.request)
        return reply.error or verdict.judge(story.expected, reply) or "exact"

    async with Rig() as rig:
        server = await rig.server(dialect="vllm")
        client, url = await behind_coordinator(rig, server, MAX_PARALLEL_REQUESTS=32)
        flood = [
            client.chat(url, Order(interval=0.001).messages, max_tokens=900) for _ in range(16)
        ]
        return await asyncio.gather(asyncio.gather(*flood), asyncio.gather(*map(tell, range(60))))


def test_stops_thoughts_calls_and_counts_stay_exact_in_a_rush():
    flood, verdicts = asyncio.run(tell_stories_in_a_rush())
    assert verdicts == ["exact"] * 60
    for reply in flood:
        assert reply.answer.completion_tokens == len(reply.answer.content.split()) == 900
