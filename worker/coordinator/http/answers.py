"""The routes that put workers to work."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing

from aiohttp import web
from msgspec.structs import replace

from worker.coordinator.frontends.completions import chat_request, text_request
from worker.coordinator.frontends.completions.order import Order
from worker.coordinator.frontends.completions.reply import Reply
from worker.coordinator.http.choices import run_choices
from worker.coordinator.http.metrics import CoordinatorMetrics
from worker.coordinator.http.sse import EventStream
from worker.coordinator.service import Begun, Service
from worker.protocol import codec

BODY_TIMEOUT = 60


class Answers:
    def __init__(
        self,
        service: Service,
        metrics: CoordinatorMetrics,
        truncate: bool,
        keepalive_interval: float,
    ) -> None:
        self._service = service
        self._metrics = metrics
        self._truncate = truncate
        self._keepalive_interval = keepalive_interval

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._complete(request, chat_request.parse)

    async def text(self, request: web.Request) -> web.StreamResponse:
        return await self._complete(request, text_request.parse)

    async def render(self, request: web.Request) -> web.StreamResponse:
        with self._metrics.tally() as tally:
            order = chat_request.parse(await _read_body(request), self._truncate)
            tally.model = order.request.model
            job = replace(order.jobs[0], render_only=True)
            async with self._service.run(tally.model, job, order.conversation) as events:
                [begun] = [event async for event in events if isinstance(event, Begun)]
            body = codec.encode((begun.debug or {}) | {"truncated": begun.truncated})
            return web.json_response(body=body, headers={"X-Worker-Name": begun.worker_name})

    async def _complete(
        self, request: web.Request, parse: Callable[[bytes, bool], Order]
    ) -> web.StreamResponse:
        stream = EventStream(request, self._keepalive_interval)
        try:
            with self._metrics.tally() as tally:
                order = parse(await _read_body(request), self._truncate)
                tally.model = order.request.model
                async with run_choices(self._service, order) as choices:
                    reply = Reply(order, choices, tally)
                    if not order.request.stream:
                        body = codec.encode(await reply.whole())
                        return web.json_response(body=body, headers=reply.headers)
                    async with aclosing(reply.chunks()) as chunks:
                        await stream.send(chunks, reply.headers)
        except Exception as error:
            if not stream.is_open:
                raise
            await stream.fail(error)
        return stream.response


async def _read_body(request: web.Request) -> bytes:
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            return await request.read()
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"The body took over {BODY_TIMEOUT} s.") from None
    except (web.RequestPayloadError, ConnectionError):
        raise web.HTTPBadRequest(text="The body could not be read.") from None
