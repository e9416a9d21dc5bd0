"""The HTTP routes, and who may call them."""

from collections.abc import Iterator
from functools import partial
from importlib import resources

from aiohttp import web
from aiohttp.typedefs import Handler

from worker.coordinator.access.keys import Keys
from worker.coordinator.frontends.endpoints import ENDPOINTS
from worker.coordinator.frontends.frontend import Problem
from worker.coordinator.frontends.openai_common import ModelCard, ModelCardList
from worker.coordinator.http import openapi
from worker.coordinator.http.errors import error_response, problem_of
from worker.coordinator.http.handler import RequestHandler
from worker.coordinator.http.metrics import CoordinatorMetrics
from worker.coordinator.service import Service, ServiceError
from worker.coordinator.settings import CoordinatorSettings
from worker.protocol import codec

MAX_BODY_BYTES = 16 * 2**20

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PAGE_PATHS = {"status.html": "/", "docs.html": "/docs"}
_PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_PAGE_HEADERS = {
    "Cache-Control": "no-cache",
    # Even if a worker's or a model's text did become markup, it could neither run nor call out.
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
}


def build_app(service: Service, settings: CoordinatorSettings, keys: Keys) -> web.Application:
    """All that clients and operators call. `keys` are the clients'."""
    metrics = CoordinatorMetrics(service)
    app = web.Application(middlewares=[_shape_errors], client_max_size=MAX_BODY_BYTES)
    app.add_routes(_public_routes(service, metrics))
    for route in _client_routes(service, RequestHandler(service, metrics, settings)):
        app.add_routes([web.route(route.method, route.path, partial(_guard, keys, route.handler))])
    return app


def _public_routes(service: Service, metrics: CoordinatorMetrics) -> Iterator[web.RouteDef]:
    async def readiness(request: web.Request) -> web.Response:
        if await service.is_ready():
            return web.Response(text="ready\n")
        return web.Response(text="not ready\n", status=503)

    async def scrape(request: web.Request) -> web.Response:
        return web.Response(body=metrics.render(), headers={"Content-Type": _METRICS_TYPE})

    yield web.get("/readyz", readiness)
    yield web.get("/metrics", scrape)
    yield _fixed("/healthz", b"ok\n", "text/plain")
    yield _fixed("/openapi.json", codec.encode(openapi.document()), "application/json")
    for file in (resources.files(__package__) / "static").iterdir():
        if content_type := _PAGE_TYPES.get(file.name.rpartition(".")[2]):
            path = _PAGE_PATHS.get(file.name, f"/static/{file.name}")
            yield _fixed(path, file.read_bytes(), content_type)


def _client_routes(service: Service, handler: RequestHandler) -> Iterator[web.RouteDef]:
    async def status(request: web.Request) -> web.Response:
        return _json(await service.status())

    async def models(request: web.Request) -> web.Response:
        return _json(ModelCardList([ModelCard(m.name, m.created) for m in await service.models()]))

    async def model(request: web.Request) -> web.Response:
        name = request.match_info["model"]
        for served in await service.models():
            if served.name == name:
                return _json(ModelCard(name, served.created))
        raise ServiceError("model_not_found", f"No worker serves {name[:200]!r}.", "model")

    yield web.get("/status", status)
    yield web.get("/v1/models", models)
    yield web.get("/v1/models/{model:.+}", model)
    for endpoint in ENDPOINTS:
        for path in endpoint.paths:
            yield web.post(path, partial(handler.serve, endpoint.frontend))


def _fixed(path: str, body: bytes, media: str) -> web.RouteDef:
    async def serve(request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=media, charset="utf-8", headers=_PAGE_HEADERS)

    return web.get(path, serve)


def _json(body: object) -> web.Response:
    return web.json_response(body=codec.encode(body), headers={"Cache-Control": "no-store"})


async def _guard(keys: Keys, handler: Handler, request: web.Request) -> web.StreamResponse:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    if keys.admit(key if scheme.lower() == "bearer" else ""):
        return await handler(request)
    problem = Problem(401, "invalid_api_key", "The API key is missing or wrong.")
    return error_response(request, problem)


@web.middleware
async def _shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        return error_response(request, problem_of(error))
