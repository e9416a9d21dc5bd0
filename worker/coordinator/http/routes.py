"""The HTTP routes, and who may call them."""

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
    handler = RequestHandler(service, metrics, settings)
    reports = _Reports(service, metrics)
    public = [
        web.get("/healthz", reports.health),
        web.get("/readyz", reports.readiness),
        web.get("/metrics", reports.metrics),
        web.get("/openapi.json", reports.openapi),
        *_pages(),
    ]
    for_clients = [
        web.get("/status", reports.status),
        web.get("/v1/models", reports.models),
        web.get("/v1/models/{model:.+}", reports.model),
    ]
    for endpoint in ENDPOINTS:
        serve = partial(handler.serve, endpoint.frontend)
        for_clients += [web.post(path, serve) for path in endpoint.paths]
    app = web.Application(middlewares=[_shape_errors], client_max_size=MAX_BODY_BYTES)
    app.add_routes(public)
    app.add_routes(_guarded(route, keys) for route in for_clients)
    return app


class _Reports:
    def __init__(self, service: Service, metrics: CoordinatorMetrics) -> None:
        self._service = service
        self._metrics = metrics
        self._openapi = openapi.document()

    async def health(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readiness(self, request: web.Request) -> web.Response:
        if await self._service.is_ready():
            return web.Response(text="ready\n")
        return web.Response(text="not ready\n", status=503)

    async def metrics(self, request: web.Request) -> web.Response:
        body = self._metrics.render()
        return web.Response(body=body, headers={"Content-Type": _METRICS_TYPE})

    async def openapi(self, request: web.Request) -> web.Response:
        return _json(self._openapi)

    async def status(self, request: web.Request) -> web.Response:
        return _json(await self._service.status())

    async def models(self, request: web.Request) -> web.Response:
        return _json(ModelCardList(await self._cards()))

    async def model(self, request: web.Request) -> web.Response:
        name = request.match_info["model"]
        for card in await self._cards():
            if card.id == name:
                return _json(card)
        raise ServiceError("model_not_found", f"No worker serves {name[:200]!r}.", "model")

    async def _cards(self) -> list[ModelCard]:
        return [ModelCard(model.name, model.created) for model in await self._service.models()]


def _pages() -> list[web.RouteDef]:
    """The status page and the API's documentation, from `static/`."""
    return [
        _page(_PAGE_PATHS.get(file.name, f"/static/{file.name}"), file.read_bytes(), content_type)
        for file in (resources.files(__package__) / "static").iterdir()
        if (content_type := _PAGE_TYPES.get(file.name.rpartition(".")[2]))
    ]


def _page(path: str, body: bytes, content_type: str) -> web.RouteDef:
    async def serve(request: web.Request) -> web.Response:
        return web.Response(
            body=body, content_type=content_type, charset="utf-8", headers=_PAGE_HEADERS
        )

    return web.get(path, serve)


def _json(body: object) -> web.Response:
    return web.json_response(body=codec.encode(body), headers={"Cache-Control": "no-store"})


def _guarded(route: web.RouteDef, keys: Keys) -> web.RouteDef:
    async def guarded(request: web.Request) -> web.StreamResponse:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        if keys.admit(key if scheme.lower() == "bearer" else ""):
            return await route.handler(request)
        problem = Problem(401, "invalid_api_key", "The API key is missing or wrong.")
        return error_response(request, problem)

    return web.route(route.method, route.path, guarded)


@web.middleware
async def _shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        return error_response(request, problem_of(error))


def create_app(
    service: Service, settings: CoordinatorSettings, _: object, keys: Keys
) -> web.Application:
    return build_app(service, settings, keys)
