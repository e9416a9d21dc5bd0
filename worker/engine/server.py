"""One generation server: finding out what it is, checking its health, and streaming from it."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import gevent
import requests

from worker.engine import dialects, failures, stream
from worker.engine.dialects.dialect import (
    SAMPLE_TEXT,
    CompletionRequest,
    Dialect,
    GetJson,
    ServerInfo,
)
from worker.protocol import codec
from worker.runtime import network

_CONNECT_SECONDS = 5
_HEALTH_SECONDS = 10
_NO_SUCH_ROUTE = (400, 404, 405, 501)
_WRONG_KEY = (401, 403)


@dataclasses.dataclass(frozen=True, repr=False)  # It holds secrets.
class ServerOptions:
    api: str  # A dialect's name, or "auto".
    tgi_route: str
    timeouts: stream.Timeouts
    bearer_token: str | None = None
    basic_auth: tuple[str, str] | None = None


class Server(Protocol):
    """A generation server, as the replica pool and the lanes use it."""

    url: str
    dialect: Dialect
    info: ServerInfo

    def identify(self) -> None:
        """Set `dialect` and `info`. Raises ServerError unless the server is healthy."""

    def check_health(self) -> None:
        """Raises ServerError."""

    def stream(self, request: CompletionRequest, model: str) -> stream.Chunks: ...


class HttpServer:
    def __init__(self, url: str, options: ServerOptions) -> None:
        self.url = url
        self._options = options
        self._dialects = dialects.by_name(options.tgi_route)
        self.dialect, self.info = self._dialects[dialects.FALLBACK], ServerInfo()
        self._health_route = self.dialect.health_routes[0]
        self._blank_post = requests.PreparedRequest()
        self._session = network.http_session(url)
        self._session.headers["Content-Type"] = "application/json"
        if options.bearer_token:
            self._session.headers["Authorization"] = f"Bearer {options.bearer_token}"
        if options.basic_auth:
            self._session.auth = requests.auth.HTTPBasicAuth(*map(str.encode, options.basic_auth))

    def identify(self) -> None:
        ask = functools.cache(self._ask)
        # Health comes first, because a server that is still loading cannot say what it is.
        self._find_health_route(ask, self._dialects.values())
        try:
            dialect, info = self._detect(lambda route: _description(route, ask(route)))
        except (AttributeError, KeyError, TypeError):
            raise failures.broken("it describes itself in an unknown way") from None
        self._find_health_route(ask, [dialect])
        ids = dialect.tokenize(self._post_json, SAMPLE_TEXT) if dialect.tokenize else None
        info = dataclasses.replace(info, sample_ids=ids if isinstance(ids, list) else None)
        self.dialect, self.info = dialect, info
        # Prepared once: that is a fifth of what starting a request costs.
        blank = requests.Request("POST", self.url + dialect.route)
        self._blank_post = self._session.prepare_request(blank)

    def check_health(self) -> None:
        response = self._ask(self._health_route)
        if response.status_code != 200:
            raise _unexpected(self._health_route, response)

    def stream(self, request: CompletionRequest, model: str) -> stream.Chunks:
        prompt = request.ids if request.ids and self.dialect.tokenize else request.text
        message = self._blank_post.copy()
        message.prepare_body(codec.encode(self.dialect.body(request, prompt, model)), files=None)
        post = functools.partial(
            self._session.send,
            message,
            stream=True,
            allow_redirects=False,
            timeout=(_CONNECT_SECONDS, None),  # The stream keeps the other deadlines.
        )
        return stream.read(post, self.dialect, request, self._options.timeouts)

    def _detect(self, get: GetJson) -> tuple[Dialect, ServerInfo]:
        known = self._dialects
        named = known.get(self._options.api)
        refusal = info = None
        for dialect in (named, known[dialects.GENERIC]) if named else known.values():
            try:
                if info := dialect.describe(get):
                    break
            except failures.ServerError as error:
                if error.kind is not failures.Kind.FATAL:
                    raise
                refusal = error  # A gateway may let only some routes through.
        if refusal and not (named or info):
            raise refusal
        dialect = named or (dialect if info else known[dialects.FALLBACK])
        # llama.cpp lists its models to anyone, so only the route that generates can tell.
        if refusal and (response := self._ask(dialect.route, {})).status_code in _WRONG_KEY:
            raise _unexpected(dialect.route, response)
        return dialect, info or ServerInfo()

    def _find_health_route(
        self, ask: Callable[[str], requests.Response], candidates: Iterable[Dialect]
    ) -> None:
        for route in (route for dialect in candidates for route in dialect.health_routes):
            if (response := ask(route)).status_code not in _NO_SUCH_ROUTE:
                break
        self._health_route = route
        if response.status_code != 200:
            raise _unexpected(route, response)

    def _post_json(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        return _json_object(self._ask(route, body))

    def _ask(self, route: str, body: object = None) -> requests.Response:
        method = "GET" if body is None else "POST"
        silence = failures.broken(f"{route} did not answer in {_HEALTH_SECONDS} s")
        try:
            with gevent.Timeout(_HEALTH_SECONDS, silence):
                return self._session.request(
                    method, self.url + route, json=body, allow_redirects=False
                )
        except requests.RequestException as error:
            raise failures.from_exception(error) from None


def _description(route: str, response: requests.Response) -> dict[str, Any]:
    if response.status_code != 200 and response.status_code not in _NO_SUCH_ROUTE:
        raise _unexpected(route, response)
    return _json_object(response)


def _json_object(response: requests.Response) -> dict[str, Any]:
    try:
        value = response.json() if response.status_code == 200 else None
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _unexpected(route: str, response: requests.Response) -> failures.ServerError:
    summary = f"{route} answered HTTP {response.status_code}"
    if response.status_code in _WRONG_KEY:
        summary += "; check BEARER_TOKEN, or BASIC_AUTH_USERNAME and BASIC_AUTH_PASSWORD"
    return failures.ServerError(failures.from_response(response).kind, summary)
