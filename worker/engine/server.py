"""One generation server: finding out what it is, checking its health, and streaming from it."""

import dataclasses
import functools
from typing import Any, Protocol

import gevent
import requests

from worker.daemon.settings import Settings
from worker.engine import failures, stream
from worker.engine.dialects import llamacpp, openai, tgi, transformers_serve, vllm
from worker.engine.dialects.dialect import (
    SAMPLE_TEXT,
    CompletionRequest,
    Dialect,
    GetJson,
    ServerInfo,
)
from worker.protocol import codec
from worker.runtime import network

# In the order of detection: TGI and llama.cpp answer OpenAI's routes too.
DIALECTS = {
    module.DIALECT.name: module.DIALECT
    for module in (tgi, llamacpp, vllm, transformers_serve, openai)
}

_CONNECT_SECONDS = 5
_HEALTH_SECONDS = 10
_NO_SUCH_ROUTE = (400, 404, 405, 501)
_WRONG_KEY = (401, 403)


class Server(Protocol):
    url: str
    dialect: Dialect
    info: ServerInfo

    def identify(self) -> None:
        """Set `dialect` and `info`. Raises ServerError unless the server is healthy."""

    def check_health(self) -> None:
        """Raises ServerError."""

    def stream(self, request: CompletionRequest, model: str) -> stream.Chunks: ...


class HttpServer:
    def __init__(self, url: str, settings: Settings) -> None:
        self.url = url
        self.dialect = tgi.DIALECT
        self.info = ServerInfo()
        self._api = settings.inference_server_api
        self._dialects = DIALECTS | {
            "tgi": dataclasses.replace(tgi.DIALECT, route=settings.inference_server_route)
        }
        self._timeouts = stream.Timeouts(settings.first_token_timeout, settings.token_timeout)
        self._health_route = "/health"
        self._session = network.http_session(url)
        self._blank_post = requests.PreparedRequest()
        self._session.headers["Content-Type"] = "application/json"
        if settings.bearer_token:
            token = settings.bearer_token.get_secret_value()
            self._session.headers["Authorization"] = f"Bearer {token}"
        if settings.basic_auth_username and settings.basic_auth_password:
            password = settings.basic_auth_password.get_secret_value()
            self._session.auth = requests.auth.HTTPBasicAuth(
                settings.basic_auth_username.encode(), password.encode()
            )

    def identify(self) -> None:
        has_health_route = self._ask("/health").status_code not in _NO_SUCH_ROUTE
        self._health_route = "/health" if has_health_route else "/v1/models"
        self.check_health()
        try:
            dialect, info = self._detect(functools.cache(self._get_json))
        except (AttributeError, KeyError, TypeError):
            raise failures.broken("it describes itself in an unknown way") from None
        if dialect.takes_ids:
            info = dataclasses.replace(info, sample_ids=self._tokenize(SAMPLE_TEXT))
        self.dialect, self.info = dialect, info
        # Prepared once: that is a fifth of what starting a request costs.
        blank = requests.Request("POST", self.url + dialect.route)
        self._blank_post = self._session.prepare_request(blank)

    def check_health(self) -> None:
        response = self._ask(self._health_route)
        if response.status_code != 200:
            raise _unexpected(self._health_route, response)

    def stream(self, request: CompletionRequest, model: str) -> stream.Chunks:
        prompt = request.ids if request.ids and self.dialect.takes_ids else request.text
        message = self._blank_post.copy()
        message.prepare_body(codec.encode(self.dialect.body(request, prompt, model)), files=None)
        post = functools.partial(
            self._session.send,
            message,
            stream=True,
            allow_redirects=False,
            timeout=(_CONNECT_SECONDS, None),  # The stream keeps the other deadlines.
        )
        return stream.read(post, self.dialect, request, self._timeouts)

    def _detect(self, get: GetJson) -> tuple[Dialect, ServerInfo]:
        named = self._dialects.get(self._api)
        refusal = info = None
        for dialect in (named, openai.DIALECT) if named else self._dialects.values():
            try:
                if info := dialect.describe(get):
                    break
            except failures.ServerError as error:
                if error.kind is not failures.Kind.FATAL:
                    raise
                refusal = error  # A gateway may let only some routes through.
        if refusal and not (named or info):
            raise refusal
        dialect = named or (dialect if info else self._dialects["tgi"])
        # llama.cpp lists its models to anyone, so only the route that generates can tell.
        if refusal and (response := self._ask(dialect.route, {})).status_code in _WRONG_KEY:
            raise _unexpected(dialect.route, response)
        return dialect, info or ServerInfo()

    def _tokenize(self, text: str) -> list[int] | None:
        # llama.cpp reads the first key, vLLM the others.
        body = {"content": text, "prompt": text, "add_special_tokens": False}
        tokens = _json_object(self._ask("/tokenize", body)).get("tokens")
        return tokens if isinstance(tokens, list) else None

    def _get_json(self, route: str) -> dict[str, Any]:
        response = self._ask(route)
        if response.status_code != 200 and response.status_code not in _NO_SUCH_ROUTE:
            raise _unexpected(route, response)
        return _json_object(response)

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
