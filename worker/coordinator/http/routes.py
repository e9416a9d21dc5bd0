"""The HTTP routes, and who may call them."""

from collections.abc import Iterator
from functools import partial
from importlib import resources

from aiohttp import web
from msgspec.structs import replace

from worker.coordinator.access.access_policy import AccessPolicy
from worker.coordinator.access.keys import KeyRules
from worker.coordinator.frontends.endpoints import ENDPOINTS
from worker.coordinator.frontends.openai_common import ModelCard, ModelCardList, model_card
from worker.coordinator.http import openapi
from worker.coordinator.http.bookkeeper import Bookkeeper
from worker.coordinator.http.errors import RefusalError
from worker.coordinator.http.gate import Gate
from worker.coordinator.http.handler import RequestHandler
from worker.coordinator.http.metrics import CoordinatorMetrics
from worker.coordinator.http.responses.archive import Archive
from worker.coordinator.http.responses.background import Background
from worker.coordinator.http.responses.routes import ResponseRoutes
from worker.coordinator.http.usage.routes import usage_routes
from worker.coordinator.http.views import DrainState, json_response, status_for
from worker.coordinator.scheduler.scheduler import Scheduler
from worker.coordinator.service import ServiceError
from worker.coordinator.settings import CoordinatorSettings
from worker.coordinator.store.store import Store
from worker.protocol import codec

BACKGROUND = web.AppKey("background", Background)  # Whoever serves the app starts and stops it.
BOOKKEEPER = web.AppKey("bookkeeper", Bookkeeper)  # The same.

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


def build_app(
    scheduler: Scheduler, settings: CoordinatorSettings, policy: AccessPolicy, store: Store
) -> web.Application:
    """All that clients and operators call."""
    metrics = CoordinatorMetrics(scheduler)
    books = Bookkeeper(store, scheduler, policy, has_peers=bool(settings.redis_url))
    gate = Gate(scheduler, metrics, books.ledger, policy, settings.coordinator_allowed_origins)
    gate.install(app := web.Application())
    app[BOOKKEEPER] = books
    handler = RequestHandler(scheduler, settings, policy)
    for endpoint in ENDPOINTS:
        if endpoint.frontend.parse:
            serve = gate.guard(partial(handler.serve, endpoint.frontend), runs_jobs=True)
            app.add_routes(web.post(path, serve) for path in endpoint.paths)
    archive = Archive(store, settings.coordinator_store_days)
    queue_size, keepalive = settings.coordinator_queue_size, settings.coordinator_keepalive_interval
    background = Background(archive, scheduler, policy, books.ledger, queue_size, gate.account)
    app[BACKGROUND] = background
    app.add_routes(ResponseRoutes(handler, scheduler, archive, background, keepalive).routes(gate))
    app.add_routes(_model_routes(scheduler, policy, gate))
    app.add_routes(_fleet_routes(scheduler, policy, books, gate))
    app.add_routes(usage_routes(books.ledger, books.history, gate))
    app.add_routes(_public_routes(scheduler, metrics, gate))
    return app


def _model_routes(scheduler: Scheduler, policy: AccessPolicy, gate: Gate) -> Iterator[web.RouteDef]:
    async def cards_for(key: KeyRules) -> dict[str, ModelCard]:
        # Many clients chat with the first.
        served = sorted(await scheduler.models(), key=lambda model: model.task != "generate")
        cards = {model.name: model_card(model) for model in served if key.allows(model.name)}
        aliases = policy.config.aliases
        return {name: card for name, card in cards.items() if name not in aliases} | {
            alias: replace(cards[name], id=alias)
            for alias, name in aliases.items()
            if name in cards
        }

    async def models(request: web.Request, key: KeyRules) -> web.Response:
        return json_response(ModelCardList(list((await cards_for(key)).values())))

    async def model(request: web.Request, key: KeyRules) -> web.Response:
        name = request.match_info["model"]
        if card := (await cards_for(key)).get(scheduler.full_name(name)):
            return json_response(card)
        if (meant := policy.resolve(name)) in policy.config.models and key.allows(meant):
            raise ServiceError("unavailable", f"No worker serves {name!r} now.", "model")
        raise ServiceError("model_not_found", f"No worker serves {name[:200]!r}.", "model")

    yield web.get("/v1/models", gate.guard(models))
    yield web.get("/v1/models/{model:.+}", gate.guard(model))


def _fleet_routes(
    scheduler: Scheduler, policy: AccessPolicy, books: Bookkeeper, gate: Gate
) -> Iterator[web.RouteDef]:
    async def status(request: web.Request, key: KeyRules) -> web.Response:
        return json_response(status_for(key, await scheduler.status(), not policy.workers.is_open))

    async def set_drained(is_drained: bool, request: web.Request, key: KeyRules) -> web.Response:
        if not key.is_admin:
            message = "This needs a key with `admin = true` in COORDINATOR_CONFIG_FILE."
            raise RefusalError(403, "admin_required", message)
        name = request.match_info["name"]
        if not await scheduler.set_drained(name, is_drained):
            raise RefusalError(404, "worker_not_found", f"No worker is named {name[:200]!r}.")
        await books.keep_drain(name, is_drained)
        return json_response(DrainState(name, is_drained))

    yield web.get("/status", gate.guard(status))
    yield web.post("/admin/workers/{name:.+}/drain", gate.guard(partial(set_drained, True)))
    yield web.post("/admin/workers/{name:.+}/resume", gate.guard(partial(set_drained, False)))


def _public_routes(
    scheduler: Scheduler, metrics: CoordinatorMetrics, gate: Gate
) -> Iterator[web.RouteDef]:
    async def readiness(request: web.Request) -> web.Response:
        if await scheduler.is_ready():
            return web.Response(text="ready\n")
        return web.Response(text="not ready\n", status=503)

    async def scrape(request: web.Request) -> web.Response:
        key = gate.key_of(request)
        body = metrics.render(names_keys=bool(key and key.is_admin))
        return web.Response(body=body, headers={"Content-Type": _METRICS_TYPE})

    yield web.get("/readyz", readiness)
    yield web.get("/metrics", scrape)
    yield _fixed("/healthz", b"ok\n", "text/plain")
    yield _fixed("/health", b'{"status":"ok"}', "application/json")  # As llama-server answers.
    yield _fixed("/openapi.json", codec.encode(openapi.document()), "application/json")
    for file in (resources.files(__package__) / "static").iterdir():
        if content_type := _PAGE_TYPES.get(file.name.rpartition(".")[2]):
            path = _PAGE_PATHS.get(file.name, f"/static/{file.name}")
            yield _fixed(path, file.read_bytes(), content_type)


def _fixed(path: str, body: bytes, media: str) -> web.RouteDef:
    async def serve(request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=media, charset="utf-8", headers=_PAGE_HEADERS)

    return web.get(path, serve)
