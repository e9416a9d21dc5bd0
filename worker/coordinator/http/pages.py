"""Serves the status page and the API's documentation from `static/`."""

from importlib import resources

from aiohttp import web

_ADDRESSES = {"status.html": "/", "docs.html": "/docs"}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Cache-Control": "no-cache",
    # Even if a worker's or a model's text did become markup, it could neither run nor call out.
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
}


def routes() -> list[web.RouteDef]:
    return [
        _route(_ADDRESSES.get(file.name, f"/static/{file.name}"), file.read_bytes(), content_type)
        for file in (resources.files(__package__) / "static").iterdir()
        if (content_type := _TYPES.get(file.name.rpartition(".")[2]))
    ]


def _route(path: str, body: bytes, content_type: str) -> web.RouteDef:
    async def serve(request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)

    return web.get(path, serve)
