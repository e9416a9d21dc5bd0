"""The HTTP routes, and who may call them."""

import asyncio

from aiohttp import web
from aiohttp.typedefs import Handler

from worker.coordinator.api import chat_request, sse
from worker.coordinator.api.chunks import chat_chunks, fold
from worker.coordinator.api.errors import Problem
from worker.coordinator.keys import Keys
from worker.coordinator.service import Begun, Service
from worker.protocol import codec

MAX_BODY_BYTES = 16 * 2**20
BODY_TIMEOUT = 60


def create_app(service: Service, keys: Keys) -> web.Application:
    api = _Api(service)
    app = web.Application(middlewares=[_shape_errors], client_max_size=MAX_BODY_BYTES)
    app.router.add_get("/healthz", api.health)
    app.router.add_get("/readyz", api.readiness)
    app.router.add_get("/v1/models", _guarded(api.models, keys))
    app.router.add_post("/v1/chat/completions", _guarded(api.chat, keys))
    return app


class _Api:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def health(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readiness(self, request: web.Request) -> web.Response:
        if await self._service.is_ready():
            return web.Response(text="ready\n")
        return web.Response(text="not ready\n", status=503)

    async def models(self, request: web.Request) -> web.Response:
        models = [
            {"id": model.name, "object": "model", "created": model.created, "owned_by": "workers"}
            for model in await self._service.models()
        ]
        # Other servers refuse unknown fields, so a client needs to know before it sends ours.
        return web.json_response({"object": "list", "data": models, "extensions": ["truncate"]})

    async def chat(self, request: web.Request) -> web.StreamResponse:
        chat = chat_request.parse(await _read_body(request))
        async with self._service.run(chat.model, chat.to_job()) as events:
            # Nothing is sent before this, so that a refusal gets its own HTTP status.
            begun = await anext(events)
            assert isinstance(begun, Begun)
            headers = {"X-Worker-Name": begun.worker_name}
            include_usage = chat.stream_options.include_usage or not chat.stream
            chunks = chat_chunks(chat.model, begun, events, include_usage)
            if chat.stream:
                return await sse.stream(request, chunks, headers)
            return web.json_response(body=codec.encode(await fold(chunks)), headers=headers)


async def _read_body(request: web.Request) -> bytes:
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            return await request.read()
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"The body took over {BODY_TIMEOUT} s.") from None
    except (web.RequestPayloadError, ConnectionError):
        raise web.HTTPBadRequest(text="The body could not be read.") from None


def _guarded(handler: Handler, keys: Keys) -> Handler:
    async def guarded(request: web.Request) -> web.StreamResponse:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        if keys.admit(key if scheme.lower() == "bearer" else ""):
            return await handler(request)
        return Problem(401, "invalid_api_key", "The API key is missing or wrong.").response()

    return guarded


@web.middleware
async def _shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        return Problem.of(error).response()
