"""What every request passes through: its id, its key, and the account of how it ended."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from worker.coordinator.access.access_policy import AccessPolicy
from worker.coordinator.access.keys import KeyRules
from worker.coordinator.access.origins import is_allowed, is_foreign, is_forwarded, is_loopback_host
from worker.coordinator.http import cors
from worker.coordinator.http.errors import RefusalError, error_response, problem_of
from worker.coordinator.http.metrics import CoordinatorMetrics
from worker.coordinator.http.record import RECORD, RequestRecord, request_id_of
from worker.coordinator.http.usage.ledger import Ledger
from worker.coordinator.scheduler.scheduler import Scheduler
from worker.coordinator.service import AbsentWorker
from worker.protocol import to_worker
from worker.runtime import traces
from worker.runtime.logs import log_bug

KeyedHandler = Callable[[web.Request, KeyRules], Awaitable[web.StreamResponse]]


class Gate:
    """Stands around every route, so that refusals and streams are treated like any response."""

    def __init__(
        self,
        scheduler: Scheduler,
        metrics: CoordinatorMetrics,
        ledger: Ledger,
        policy: AccessPolicy,
        origins: frozenset[str],
    ) -> None:
        self._scheduler = scheduler
        self._metrics = metrics
        self._ledger = ledger
        self._keys = policy.clients
        self._worker_keys = policy.workers
        self._origins = origins

    def install(self, app: web.Application) -> None:
        app.middlewares.append(self._around)
        app.on_response_prepare.append(self._add_headers)

    def guard(self, handler: KeyedHandler, runs_jobs: bool = False) -> Handler:
        """For a route that needs a client key."""

        async def guarded(request: web.Request) -> web.StreamResponse:
            record = request[RECORD]
            record.runs_jobs = runs_jobs
            record.key = self._admit(request)
            if runs_jobs:
                record.span = traces.Span("request", traces.context_of(request.headers), "SERVER")
                self._ledger.admit(record, record.key)
            return await handler(request, record.key)

        return guarded

    def key_of(self, request: web.Request) -> KeyRules | None:
        """None if it is missing or wrong."""
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        key = self._keys.admit(bearer if scheme.lower() == "bearer" else "")
        return key or self._keys.admit(request.headers.get("x-api-key", ""))

    def _admit(self, request: web.Request) -> KeyRules:
        # Without keys, any page that is open in the operator's browser could use the fleet.
        origin = request.headers.get("Origin", "")
        if self._keys.is_open and is_foreign(origin) and not is_allowed(origin, self._origins):
            raise cors.origin_refusal()
        if key := self.key_of(request):
            return key
        raise RefusalError(401, "invalid_api_key", "The API key is missing or wrong.")

    def _require_keys_from_afar(self, request: web.Request) -> None:
        """A proxy, a tunnel or a rebound host name lets others reach even a loopback address."""
        if request.path == to_worker.PATH:
            is_open, setting = self._worker_keys.is_open, "WORKER_API_KEYS"
        else:
            is_open, setting = self._keys.is_open, "CLIENT_API_KEYS"
        if not is_open:
            return
        host = request.headers.get("Host", "localhost")  # Every browser sends one.
        if is_forwarded(request.headers) or not is_loopback_host(host):
            message = (
                "Without keys, the coordinator answers only direct requests to localhost or a "
                f"loopback address. For a proxy or another host name, set {setting}."
            )
            if request.path == to_worker.PATH:
                absence = AbsentWorker(
                    time.time(), "unknown", None, "refused", message, address=request.remote
                )
                self._scheduler.report_absence(absence)
            raise RefusalError(403, "keys_required", message)

    @web.middleware
    async def _around(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        request[RECORD] = record = RequestRecord(request_id_of(request))
        try:
            self._require_keys_from_afar(request)
            if cors.is_preflight(request):
                return cors.answer_preflight(request, self._origins)
            if unrouted := request.match_info.http_exception:
                return _refuse_unrouted(request, record, unrouted)
            return await handler(request)
        except asyncio.CancelledError:
            record.error = asyncio.CancelledError()
            raise
        except Exception as error:
            record.error = error
            return error_response(request, problem_of(error))
        finally:
            # Probes, scrapes and the status page ask all the time.
            is_routine = request.method != "POST" and not request.path.startswith("/v1/")
            # The path is logged without its query, where some clients put a key.
            self.account(record, f"{request.method} {request.rel_url.raw_path}", is_routine)

    def account(self, record: RequestRecord, subject: str, is_routine: bool = False) -> None:
        """Of a request, or a background response, that has ended."""
        failure = record.failure()
        if record.error and failure and failure.code == "internal_error":
            log_bug(f"Request {record.id} failed", record.error)
        if failure or not is_routine:
            record.log(subject)
        self._ledger.settle(record)
        record.end_span(failure.code if failure else None)
        if record.runs_jobs:
            self._metrics.count(record)
            if failure:
                self._scheduler.report_failure(failure)
        if record.error:  # Its frames hold the body, in a cycle that would outlast the request.
            record.error.__traceback__ = None
            record.error = None

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        record = request.get(RECORD)  # aiohttp answers a bad `Expect` header by itself.
        response.headers["X-Request-Id"] = record.id if record else request_id_of(request)
        if "anthropic-version" in request.headers:  # Where that SDK looks.
            response.headers["request-id"] = response.headers["X-Request-Id"]
        if self._origins:
            cors.add_headers(request, response, self._origins)


def _refuse_unrouted(
    request: web.Request, record: RequestRecord, error: web.HTTPException
) -> web.Response:
    """A wrong base URL is the usual cause, so the answer lists what there is."""
    record.error = error
    routes = (
        f"{route.method} {route.resource.canonical}"
        for route in request.app.router.routes()
        if route.resource and route.method != "HEAD"
    )
    listed = ", ".join(route for route in routes if " /static/" not in route)
    asked = f"{request.method} {request.rel_url.raw_path[:200]}"
    problem = problem_of(error)._replace(message=f"There is no {asked}. The routes are: {listed}.")
    response = error_response(request, problem)
    if "Allow" in error.headers:
        response.headers["Allow"] = error.headers["Allow"]
    return response
