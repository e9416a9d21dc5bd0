"""A client for any OpenAI-compatible server, and which of its failures are worth a retry."""

import ipaddress
import json
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
import requests
import sseclient
import urllib3

from worker.clients.response_bodies import ModelListing, ReceivedBody, ReceivedChoice
from worker.clients.terminal import printable
from worker.protocol import codec
from worker.runtime.backoff import backoff
from worker.runtime.exits import ConfigError, ExitError
from worker.runtime.network import explain_tls, http_session

T = TypeVar("T")

CONNECT_TIMEOUT = 10
READ_TIMEOUT = 600  # Of silence. Covers a wait in the queue and a long prompt.
DEFAULT_RETRIES = 4

_FIRST_WAIT = 0.5
_LONGEST_WAIT = 60
_LONGEST_EXPLANATION = 1000  # Some servers repeat the whole request in an error.

_ANY = msgspec.json.Decoder()
_MODELS = msgspec.json.Decoder(ModelListing)
_BODY = msgspec.json.Decoder(ReceivedBody)


class ApiError(ExitError):
    """The message is safe for a terminal, although it may hold the server's words."""

    def __init__(self, message: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(printable(message))
        self.status = status
        self.retry_after = retry_after


class ConnectionFailed(ApiError):
    """The server could not be reached, or hung up."""


class TimedOut(ApiError):
    """The answer took too long."""


class GenerationFailed(ApiError):
    """The server accepted the request, and then gave up on it."""


class RetryForbidden(ApiError):
    """The server says that sending this request again would do harm."""


class Client:
    """How every client command talks to an OpenAI-compatible server. Calls raise ApiError.

    Threads may share a client: each gets its own connection.
    A body with a `prompt` is a raw completion, and any other a chat.
    """

    def __init__(self, url: str, api_key: str | None = None, timeout: float | None = None) -> None:
        """`timeout` bounds a whole request. Without it, only silence does."""
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ConfigError("The API key must be printable ASCII characters.")
        self.url = _base_url(url)
        self._api_key = api_key
        self._timeout = timeout
        self._per_thread = threading.local()

    def models(self) -> ModelListing:
        with self._request("GET", "/models") as blocks:
            return _decode(b"".join(blocks), _MODELS)

    def first_model(self) -> str:
        try:
            listed = self.models().data
        except ApiError as error:
            if error.status not in (404, 405, 501):
                raise
            raise ApiError(f"The server has no list of models ({error}). Pass --model.") from None
        if not listed:
            raise ApiError("The server lists no model. Is a worker connected?")
        return listed[0].id

    def extensions(self, retries: int) -> list[str]:
        """The request fields beyond OpenAI's that the server says it takes."""
        try:
            return with_retries(self.models, retries).extensions
        except ApiError:  # The requests that follow will say what is wrong, if anything is.
            return []

    def ask(self, body: dict[str, Any]) -> ReceivedChoice:
        """One whole answer."""
        with self._request("POST", _route(body), body) as blocks:
            data = b"".join(blocks)
        if _is_cut_off(data):
            raise ConnectionFailed("The reply ended before the answer did.")
        reply = _reply(data)
        if not reply.choices:
            raise GenerationFailed("The server's reply holds no answer.")
        return reply.choices[0]

    def stream(self, body: dict[str, Any]) -> Generator[ReceivedBody, None, None]:
        """Stream one answer, and raise unless it is whole. Closing the generator hangs up."""
        is_whole = False
        with self._request("POST", _route(body), body | {"stream": True}) as blocks:
            for event in sseclient.SSEClient(blocks).events():
                if event.data.strip() == "[DONE]":
                    break
                if event.event == "error":
                    raise GenerationFailed(_explanation_in(event.data))
                if event.event == "ping" or not event.data.strip():
                    continue
                chunk = _reply(event.data)
                is_whole = is_whole or any(choice.finish_reason for choice in chunk.choices)
                yield chunk
        if not is_whole:
            raise ConnectionFailed("The stream ended before the answer did.")

    @contextmanager
    def _request(self, method: str, route: str, body: Any = None) -> Iterator[Iterator[bytes]]:
        silence = self._timeout or READ_TIMEOUT
        deadline = time.monotonic() + (self._timeout or math.inf)
        try:
            with self._session().request(
                method,
                self.url + route,
                data=None if body is None else json.dumps(body).encode(),
                headers={"Content-Type": "application/json"},
                stream=True,
                timeout=(min(CONNECT_TIMEOUT, silence), silence),
            ) as response:
                if not response.ok:
                    raise _refusal(response)
                yield _blocks(response, deadline, silence)
        except (OSError, urllib3.exceptions.HTTPError) as error:
            host = urlsplit(self.url).netloc.rpartition("@")[2]
            cause = _root_cause(error)
            if isinstance(cause, TimeoutError) and not isinstance(error, requests.ConnectTimeout):
                raise TimedOut(f"The request to {host} timed out after {silence:g} s.") from None
            problem = explain_tls(cause) or cause
            raise ConnectionFailed(f"The connection to {host} failed: {problem}") from None

    def _session(self) -> requests.Session:
        session: requests.Session | None = getattr(self._per_thread, "session", None)
        if session is None:
            session = self._per_thread.session = http_session(self.url)
            if _is_loopback(self.url):
                session.proxies = {}  # No proxy can reach our loopback.
            if self._api_key:
                # As `auth`, because a password in the URL would override a plain header.
                session.auth = partial(_authorize, self._api_key)
        return session


def _route(body: dict[str, Any]) -> str:
    return "/completions" if "prompt" in body else "/chat/completions"


def _blocks(response: requests.Response, deadline: float, silence: float) -> Iterator[bytes]:
    while (remaining := deadline - time.monotonic()) > 0:
        if socket := getattr(response.raw.connection, "sock", None):
            socket.settimeout(min(remaining, silence))
        # read1 returns what has arrived, whether or not the server uses chunked encoding.
        if not (block := response.raw.read1(2**16, decode_content=True)):
            return
        yield block
    raise TimeoutError


def _is_cut_off(data: bytes) -> bool:
    """Without a length or chunks, only its content shows that a body is not whole."""
    if data.lstrip()[:1] not in (b"", b"{"):
        return False
    try:
        codec.decode(data, _ANY)
    except ValueError:
        return True
    return False


def _reply(data: bytes | str) -> ReceivedBody:
    reply = _decode(data, _BODY)
    if reply.error:
        raise GenerationFailed(_explanation(reply.error))
    if any(choice.finish_reason in ("abort", "error") for choice in reply.choices):
        raise GenerationFailed("The server aborted the answer.")
    return reply


def _authorize(api_key: str, request: requests.PreparedRequest) -> requests.PreparedRequest:
    request.headers["Authorization"] = f"Bearer {api_key}"
    return request


def _decode(data: bytes | str, decoder: msgspec.json.Decoder[T]) -> T:
    try:
        return codec.decode(data, decoder)
    except ValueError as error:
        raise ApiError(f"The server's reply is not in OpenAI's format: {error}") from None


def _refusal(response: requests.Response) -> ApiError:
    explanation = _explanation_in(response.content) or response.reason
    status, wait = response.status_code, response.headers.get("Retry-After", "")
    is_forbidden = status >= 500 and response.headers.get("X-Should-Retry") == "false"
    kind = RetryForbidden if is_forbidden else ApiError
    return kind(f"HTTP {status}: {explanation}", status, float(wait) if wait.isdecimal() else 0)


def _explanation_in(body: bytes | str) -> str:
    try:
        return _explanation(codec.decode(body, _ANY))
    except ValueError:
        text = body if isinstance(body, str) else body.decode(errors="replace")
        return text[:200].strip()  # Most likely a page of HTML.


def _explanation(error: Any) -> str:
    for name in ("error", "message", "detail"):
        if isinstance(error, dict) and error.get(name):
            return _explanation(error[name])
    return str(error)[:_LONGEST_EXPLANATION]


def _root_cause(error: BaseException) -> BaseException:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error


def _base_url(url: str) -> str:
    """A URL as people type it. `/v1` is added only where it has no path."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ConfigError("Expected a URL such as http://host:port.")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_transient(error: ApiError) -> bool:
    if isinstance(error, RetryForbidden):
        return False
    if error.status is None:
        return isinstance(error, ConnectionFailed | GenerationFailed | TimedOut)
    return error.status in (408, 409, 429) or error.status >= 500


def with_retries(request: Callable[[], T], retries: int) -> T:
    """Raises the first ApiError that is not transient, or the last."""
    for wait in islice(backoff(_FIRST_WAIT, _LONGEST_WAIT), retries):
        try:
            return request()
        except ApiError as error:
            if not is_transient(error):
                raise
            time.sleep(wait + min(error.retry_after, _LONGEST_WAIT))
    return request()
