"""A fast generation server whose answer is a function of the prompt: see `orders`.

Usage: python -m benchmarks.stub_server PORT DIALECT TOKENIZER_FILE SLOTS

It logs `began`, `continued` and `aborted`, each with the time.
"""

import asyncio
import itertools
import sys
import time

import msgspec
import uvloop
from aiohttp import web
from tokenizers import Tokenizer

from benchmarks import orders, stories
from tests.support import dialects

_ANY_WORD = 1000  # The id of an ordinary token.
_DERAILED = [(_ANY_WORD, "[the prompt does not hold this answer's beginning]")]


class StubServer:
    def __init__(self, dialect, tokenizer, slots):
        self._slots = asyncio.Semaphore(slots)
        self._dialect = dialect
        self._tokenizer = tokenizer

    async def describe(self, request):
        page = ({"/health": {}} | self._dialect.pages).get(request.path)
        return web.json_response(page, status=404 if page is None else 200)

    async def generate(self, request):
        async with self._slots:
            return await self._generate(request)

    async def _generate(self, request):
        body = await request.json()
        prompt, max_tokens = self._dialect.read(body)
        if not isinstance(prompt, str):
            prompt = self._tokenizer.decode(prompt, skip_special_tokens=False)
        order, answer_so_far = orders.read(prompt)
        _log("continued" if answer_so_far else "began")
        tokens = itertools.islice(self._tokens(order, answer_so_far), max_tokens)
        speaker = self._dialect(body, self._tokenizer)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            await asyncio.sleep(order.prefill)
            await response.prepare(request)
            began_at, count = time.monotonic(), 0
            for count, token in enumerate(tokens, 1):
                await _send(response, speaker.token(*token))
                if count < max_tokens:  # By the clock, so that late wake-ups do not add up.
                    await asyncio.sleep(began_at + count * order.interval - time.monotonic())
            for payload in speaker.end("length" if count == max_tokens else "eos"):
                await _send(response, payload)
        except (asyncio.CancelledError, ConnectionError):
            _log("aborted")
        return response

    def _tokens(self, order, answer_so_far):
        if order.story is None:
            return ((_ANY_WORD, orders.stamp()) for _ in itertools.count())
        tokens = stories.rest(stories.compose(order.story, self._tokenizer), answer_so_far)
        return _DERAILED if tokens is None else tokens


async def _send(response, payload):
    if isinstance(payload, dict):
        payload = b"data: " + msgspec.json.encode(payload) + b"\n\n"
    if payload:
        await response.write(payload)


def _log(event):
    print(event + orders.stamp(), flush=True)


def main(port, dialect_name, tokenizer_file, slots):
    dialect = dialects.ALL[dialect_name]
    server = StubServer(dialect, Tokenizer.from_file(tokenizer_file), int(slots))
    app = web.Application()
    app.router.add_post(dialect.route, server.generate)
    app.router.add_route("*", "/{page:.*}", server.describe)
    web.run_app(
        app,
        host="127.0.0.1",
        port=int(port),
        backlog=2048,
        handler_cancellation=True,
        access_log=None,
        print=lambda _: _log("listening"),
        loop=uvloop.new_event_loop(),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
