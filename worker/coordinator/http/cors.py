"""The headers that let the pages of COORDINATOR_ALLOWED_ORIGINS read our responses."""

from aiohttp import web

from worker.coordinator.access.origins import is_allowed
from worker.coordinator.http.errors import RefusalError

_EXPOSED = "X-Request-Id, request-id, X-Worker-Name, Retry-After, x-should-retry"
_PREFLIGHT_SECONDS = "600"


def is_preflight(request: web.Request) -> bool:
    return request.method == "OPTIONS" and "Origin" in request.headers


def answer_preflight(request: web.Request, allowed: frozenset[str]) -> web.Response:
    """Raises RefusalError. It needs no key, as a browser sends none with it."""
    if not is_allowed(request.headers["Origin"], allowed):
        raise origin_refusal()
    asked = request.headers.get("Access-Control-Request-Headers", "")  # Each SDK adds its own.
    headers = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": asked if asked.isascii() else "",
        "Access-Control-Allow-Private-Network": "true",
        "Access-Control-Max-Age": _PREFLIGHT_SECONDS,
    }
    return web.Response(status=204, headers=headers)


def add_headers(
    request: web.Request, response: web.StreamResponse, allowed: frozenset[str]
) -> None:
    response.headers.add("Vary", "Origin")
    origin = request.headers.get("Origin", "")
    if origin and origin.isascii() and is_allowed(origin, allowed):
        response.headers["Access-Control-Allow-Origin"] = origin
        response.headers["Access-Control-Expose-Headers"] = _EXPOSED


def origin_refusal() -> RefusalError:
    message = "This page may not call the API. Add its origin to COORDINATOR_ALLOWED_ORIGINS."
    return RefusalError(403, "origin_not_allowed", message)
