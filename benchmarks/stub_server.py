"""A fast generation server whose answer is a function of the prompt: see `orders`.

Usage: python -m benchmarks.stub_server NAME PORT DIALECT TOKENIZER_FILE SLOTS

It logs `began`, `continued`, `aborted` and `crashed`, each with the time. It is a safety server
too. Files in its working directory change it:

NAME.sick       It fails every generation, but looks healthy.
NAME.half-sick  It passes a worker's trials, but fails each story, at once or after a few tokens.
NAME.swapped    If that exists when it starts, it serves another model.
NAME.slow       If that exists when it starts, its tokens take ten times as long.
NAME.foreign    It shows another tokenizer.
"""

import asyncio
import itertools
import os
import random
import sys
import time
from collections import OrderedDict

import msgspec
import uvloop
from aiohttp import web
from tokenizers import Tokenizer

from benchmarks import orders, stories
from tests.support import dialects

_ANY_WORD = 1000  # The id of an ordinary token.
_DERAILED = [(_ANY_WORD, "[the prompt does not hold this answer's beginning]")]
_IMPOSTOR = [(_ANY_WORD, "[another model's answer]")]
_CONTEXT = 131_072
_ENDING_TOKENS = 600  # They hold the order and any answer so far. Decoding more only takes time.


def _pages(dialect, model):
    card = {"id": "served-name", "owned_by": "vllm", "root": model, "max_model_len": _CONTEXT}
    return {"/health": {}} | {
        "tgi": {"/info": {"model_id": model, "max_total_tokens": _CONTEXT}},
        "llamacpp": {
            "/props": {"model_path": model, "default_generation_settings": {"n_ctx": _CONTEXT}}
        },
        "vllm": {"/v1/models": {"data": [card]}},
    }[dialect]


class BlockCache:
    """A prefix cache of a fixed size, in blocks as vLLM keeps it."""

    _BLOCK, _CAPACITY = 16, 3000

    def __init__(self):
        self._blocks = OrderedDict()

    def read(self, ids):
        """The number of tokens that had to be prefilled."""
        ends = range(self._BLOCK, len(ids) + 1, self._BLOCK)
        blocks = (tuple(ids[end - self._BLOCK : end]) for end in ends)
        keys = list(itertools.accumulate(blocks, lambda *pair: hash(pair), initial=0))[1:]
        cached = sum(key in self._blocks for key in keys)
        for key in reversed(keys):  # A prompt's end is evicted before its beginning.
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > self._CAPACITY:
            self._blocks.popitem(last=False)
        return len(ids) - cached * self._BLOCK


class StubServer:
    def __init__(self, name, dialect, tokenizer, slots):
        self._name = name
        self._slowness = 10 if self._is("slow") else 1
        self._is_swapped = self._is("swapped")
        self._pages = _pages(dialect, "stub/impostor" if self._is_swapped else "stub/model")
        self._cache = BlockCache()
        self._slots = asyncio.Semaphore(slots)
        self._dialect = dialects.ALL[dialect]
        self._tokenizer = tokenizer

    def _is(self, flag):
        return os.path.exists(f"{self._name}.{flag}")

    async def describe(self, request):
        if request.path == "/tokenize" and self._is("foreign"):
            return web.json_response({"tokens": [_ANY_WORD] * 8})
        page = self._pages.get(request.path)
        return web.json_response(page, status=404 if page is None else 200)

    async def judge(self, request):
        return web.json_response({"outputs": "__casual__"})

    async def generate(self, request):
        if self._is("sick"):
            return _failure()
        async with self._slots:
            return await self._generate(request)

    async def _generate(self, request):
        body = msgspec.json.decode(await request.read())
        prompt, max_tokens = self._dialect.read(body)
        ending = prompt
        if not isinstance(prompt, str):
            ending = self._tokenizer.decode(prompt[-_ENDING_TOKENS:], skip_special_tokens=False)
        order, answer_so_far = orders.read(ending)
        if order.uses_cache:
            _log(f"prefilled {self._cache.read(prompt)} of {len(prompt)}")
        if order.is_poison:
            _log(f"crashed of {order.story}")
            os.execv(sys.executable, sys.orig_argv)  # As if a supervisor had started it again.
        fails_after = random.choice([0, 0, 1, 5]) if order.story and self._is("half-sick") else None
        if fails_after == 0:
            return _failure()
        has_grammar = bool(
            body.keys() & {"json_schema", "response_format"}
            or "grammar" in body.get("parameters", ())
        )
        _log("continued" if answer_so_far and not has_grammar else "began")
        tokens = itertools.islice(self._tokens(order, answer_so_far, has_grammar), max_tokens)
        speaker = self._dialect(body, self._tokenizer)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            await asyncio.sleep(order.prefill)
            await response.prepare(request)
            began_at, count = time.monotonic(), 0
            for count, token in enumerate(tokens, 1):
                await _send(response, speaker.token(*token))
                if count == fails_after:
                    request.transport.close()
                    return response
                if count < max_tokens:  # By the clock, so that late wake-ups do not add up.
                    due = began_at + count * order.interval * self._slowness
                    await asyncio.sleep(due - time.monotonic())
            for payload in speaker.end("length" if count == max_tokens else "eos"):
                await _send(response, payload)
        except (asyncio.CancelledError, ConnectionError):
            _log("aborted")
        return response

    def _tokens(self, order, answer_so_far, has_grammar):
        if self._is_swapped:
            return _IMPOSTOR
        if order.story is None:
            return ((_ANY_WORD, orders.stamp()) for _ in itertools.count())
        story = stories.compose(order.story, self._tokenizer)
        tokens = stories.rest(story, answer_so_far, has_grammar, self._tokenizer)
        return _DERAILED if tokens is None else tokens


def _failure():
    return web.json_response({"error": "CUDA error: illegal memory access"}, status=500)


async def _send(response, payload):
    if isinstance(payload, dict):
        payload = b"data: " + msgspec.json.encode(payload) + b"\n\n"
    if payload:
        await response.write(payload)


def _log(event):
    print(event + orders.stamp(), flush=True)


def main(name, port, dialect, tokenizer_file, slots):
    server = StubServer(name, dialect, Tokenizer.from_file(tokenizer_file), int(slots))
    app = web.Application(client_max_size=2**24)
    app.router.add_post(dialects.ALL[dialect].route, server.generate)
    app.router.add_post("/safety", server.judge)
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
