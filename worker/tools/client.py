"""A streaming client for any OpenAI-compatible server."""

import ipaddress
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
import requests
import sseclient
import urllib3
from msgspec import Struct

from worker.exits import ConfigError, ExitError
from worker.protocol import codec

T = TypeVar("T")

CONNECT_TIMEOUT = 10
READ_TIMEOUT = 600  # Of silence. Covers a wait in the queue and a long prompt.


class ApiError(ExitError):
    """The message may hold the server's words: pass it through `printable` for a terminal."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Model(Struct):
    id: str


class ModelList(Struct):
    data: list[Model]
    extensions: list[str] = []  # Request fields beyond OpenAI's. Our coordinator lists its own.


class Delta(Struct, frozen=True):
    content: str | None = None
    reasoning_content: str | None = None


class Choice(Struct):
    index: int = 0
    delta: Delta = Delta()
    finish_reason: str | None = None


class Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Chunk(Struct):
    choices: list[Choice] = []
    usage: Usage | None = None
    truncated: bool | None = None
    error: Any = None


_MODELS = msgspec.json.Decoder(ModelList)
_CHUNK = msgspec.json.Decoder(Chunk)


class Client:
    """Calls raise ApiError. Use one client per thread."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = _base_url(url)
        self._session = requests.Session()
        self._session.trust_env = not _is_loopback(self.url)  # No proxy can reach our loopback.
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise ConfigError("The API key must be printable ASCII characters.")
            # As `auth`, because .netrc would override a plain header.
            self._session.auth = partial(_authorize, api_key)

    def models(self) -> ModelList:
        with self._request("GET", "/models") as response:
            return _decode(response.content, _MODELS)

    def chat(self, body: dict[str, Any]) -> Generator[Chunk, None, None]:
        """Stream one answer, and raise unless it is whole. Closing the generator hangs up."""
        is_whole = False
        with self._request("POST", "/chat/completions", body | {"stream": True}) as response:
            # read1 returns what has arrived, whether or not the server uses chunked encoding.
            blocks = iter(partial(response.raw.read1, 2**16, decode_content=True), b"")
            for event in sseclient.SSEClient(blocks).events():
                if event.data == "[DONE]":
                    break
                chunk = _decode(event.data, _CHUNK)
                if chunk.error:
                    raise ApiError(_explanation(chunk.error))
                is_whole = is_whole or any(choice.finish_reason for choice in chunk.choices)
                yield chunk
        if not is_whole:
            raise ApiError("The stream ended before the answer did.")

    @contextmanager
    def _request(self, method: str, route: str, body: Any = None) -> Iterator[requests.Response]:
        timeout = (CONNECT_TIMEOUT, READ_TIMEOUT)
        try:
            with self._session.request(
                method, self.url + route, json=body, stream=True, timeout=timeout
            ) as response:
                if not response.ok:
                    raise _refusal(response)
                yield response
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            host = urlsplit(self.url).netloc.rpartition("@")[2]
            raise ApiError(f"The connection to {host} failed: {_root_cause(error)}") from None


def _authorize(api_key: str, request: requests.PreparedRequest) -> requests.PreparedRequest:
    request.headers["Authorization"] = f"Bearer {api_key}"
    return request


def _decode(data: bytes | str, decoder: msgspec.json.Decoder[T]) -> T:
    try:
        return codec.decode(data, decoder)
    except ValueError as error:
        raise ApiError(f"The server's reply is not in OpenAI's format: {error}") from None


def _refusal(response: requests.Response) -> ApiError:
    try:
        explanation = _explanation(response.json())
    except ValueError:
        explanation = response.text[:200].strip() or response.reason
    return ApiError(f"HTTP {response.status_code}: {explanation}", response.status_code)


def _explanation(error: Any) -> str:
    for name in ("error", "message", "detail"):
        if isinstance(error, dict) and error.get(name):
            return _explanation(error[name])
    return str(error)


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
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
