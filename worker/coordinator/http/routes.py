"""The HTTP routes, and who may call them."""

from aiohttp import web
from aiohttp.typedefs import Handler

from worker.coordinator.access.keys import Keys
from worker.coordinator.frontends.completions.responses import ModelCard, ModelList
from worker.coordinator.http import openapi, pages
from worker.coordinator.http.answers import Answers
from worker.coordinator.http.errors import Problem
from worker.coordinator.http.metrics import CoordinatorMetrics
from worker.coordinator.service import Service, ServiceError
from worker.protocol import codec

MAX_BODY_BYTES = 16 * 2**20

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def create_app(
    service: Service, answers: Answers, metrics: CoordinatorMetrics, keys: Keys
) -> web.Application:
    reports = _Reports(service, metrics)
    public = [
        web.get("/healthz", reports.health),
        web.get("/readyz", reports.readiness),
        web.get("/metrics", reports.metrics),
        web.get("/openapi.json", reports.openapi),
        *pages.routes(),
    ]
    for_clients = [
        web.get("/status", reports.status),
        web.get("/v1/models", reports.models),
        web.get("/v1/models/{model:.+}", reports.model),
        web.post("/v1/completions", answers.text),
        web.post("/v1/chat/completions", answers.chat),
        web.post("/v1/chat/render", answers.render),
        web.post("/chat/completions", answers.chat),
        web.post("/chat/render", answers.render),
    ]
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
        return _json(ModelList(await self._cards()))

    async def model(self, request: web.Request) -> web.Response:
        name = request.match_info["model"]
        for card in await self._cards():
            if card.id == name:
                return _json(card)
        raise ServiceError("model_not_found", f"No worker serves {name[:200]!r}.", "model")

    async def _cards(self) -> list[ModelCard]:
        return [ModelCard(model.name, model.created) for model in await self._service.models()]


def _json(body: object) -> web.Response:
    return web.json_response(body=codec.encode(body), headers={"Cache-Control": "no-store"})


def _guarded(route: web.RouteDef, keys: Keys) -> web.RouteDef:
    async def guarded(request: web.Request) -> web.StreamResponse:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        if keys.admit(key if scheme.lower() == "bearer" else ""):
            return await route.handler(request)
        return Problem(401, "invalid_api_key", "The API key is missing or wrong.").response()

    return web.route(route.method, route.path, guarded)


@web.middleware
async def _shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        return Problem.of(error).response()
