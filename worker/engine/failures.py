"""The one place that says what a generation server's failure means."""

import contextlib
import email.utils
import json
import re
import time
from collections.abc import Iterator
from enum import Enum
from typing import Any

import requests
import urllib3

from worker.protocol.job import ErrorCode, JobError
from worker.runtime import network

_MAX_WORDS = 1000
_MAX_RETRY_AFTER = 3600

_OUT_OF_MEMORY = re.compile(
    r"out of memory|outofmemory|\boom\b|failed to allocate|not enough memory|alloc_failed"
    r"|context size has been exceeded",  # llama.cpp, when its slots share a cache that is full.
    re.IGNORECASE,
)
_FULL_QUEUE = re.compile(r"queue|overload|too many|\bbusy\b|capacity|no slot", re.I)
_ENGINE_DIED = re.compile(  # Ollama's words. It starts a new runner, and never looks down.
    r"runner (process )?(has terminated|no longer running|has unexpectedly stopped)"
)
_REFUSAL_TYPES = re.compile(r"validation|invalid_request|bad_?request|exceed_context", re.I)
_TOO_LONG = re.compile(
    r"context (size|length)|max-model-len|must have less than|too large to process"
    r"|longer than the model's context|maximum (model|allowed) length",
    re.IGNORECASE,
)
_DEEDS: dict[ErrorCode, str] = {
    "refused": "refused the request",
    "context_length_exceeded": "refused the request as too long",
}


class Kind(Enum):
    REFUSAL = "refusal"  # The request's fault.
    FATAL = "fatal"  # The set-up's fault: a wrong key, route or model name.
    TRANSIENT = "transient"
    TIMEOUT = "timeout"
    OVERLOAD = "overload"
    OUT_OF_MEMORY = "out of memory"
    LOADING = "loading"
    UNREACHABLE = "unreachable"


class ServerError(Exception):
    """`summary` is safe to log. The server's own `words` may quote the prompt."""

    def __init__(self, kind: Kind, summary: str, words: str = "", retry_after: float = 0) -> None:
        super().__init__(f"{summary}: {words[:_MAX_WORDS]}" if words else summary)
        self.kind = kind
        self.summary = summary
        self.words = words
        self.retry_after = retry_after

    @property
    def may_be_death(self) -> bool:
        """Whether a server that died under the request could look like this."""
        if self.kind is Kind.LOADING:  # A gateway says 503 too, when its server has crashed.
            return "loading" not in self.words.lower()
        return self.kind in (Kind.TRANSIENT, Kind.TIMEOUT, Kind.OUT_OF_MEMORY)

    @property
    def admits_death(self) -> bool:
        return self.may_be_death and bool(_ENGINE_DIED.search(self.words))

    @property
    def is_about_length(self) -> bool:
        return self.kind is Kind.REFUSAL and bool(_TOO_LONG.search(str(self)))

    @property
    def means_not_now(self) -> bool:
        """It says nothing about whether the server can do what was asked."""
        return self.kind in (Kind.UNREACHABLE, Kind.LOADING, Kind.OVERLOAD, Kind.TIMEOUT)

    def as_job_error(self, code: ErrorCode) -> JobError:
        what = f"the generation server {_DEEDS.get(code, 'failed')}"
        return JobError(code, f"{what}: {self}", None, f"{what}: {self.summary}", self.retry_after)


class SilenceError(ServerError):
    """No first token came. Asking again would only have the prompt read again."""

    def __init__(self, seconds: float) -> None:
        super().__init__(Kind.TIMEOUT, f"no first token in {seconds:g} s (FIRST_TOKEN_TIMEOUT)")


class CutError(ServerError):
    """The connection broke, as all of them do when the server's process ends."""

    def __init__(self, summary: str) -> None:
        super().__init__(Kind.TRANSIENT, summary)


def broken(summary: str, words: str = "") -> ServerError:
    return ServerError(Kind.TRANSIENT, summary, words)


def timed_out(summary: str) -> ServerError:
    return ServerError(Kind.TIMEOUT, summary)


@contextlib.contextmanager
def as_job_errors() -> Iterator[None]:
    """For what a job asks of a server before its attempt."""
    try:
        yield
    except ServerError as error:
        is_refusal = error.kind is Kind.REFUSAL
        raise error.as_job_error("refused" if is_refusal else "server_error") from None


def from_response(response: requests.Response) -> ServerError:
    status = response.status_code
    body = next(response.iter_content(16384), b"").decode(errors="replace")
    words, error_type, _ = _describe(body)
    retry_after = _seconds_until(response.headers.get("Retry-After", ""))
    return ServerError(_kind(status, error_type, words), f"HTTP {status}", words, retry_after)


def from_event(data: str) -> ServerError:
    """For an error inside a 200 stream."""
    words, error_type, status = _describe(data)
    return ServerError(_kind(status, error_type, words), "an error in the stream", words)


def from_exception(error: Exception) -> ServerError:
    """For anything that requests or urllib3 raise."""
    wrapped = getattr(error.args[0], "reason", None) if error.args else None
    cause = wrapped if isinstance(wrapped, Exception) else error  # OpenSSL's `reason` is a word.
    not_connected = (
        urllib3.exceptions.ConnectTimeoutError,  # And its subclasses: refused, unknown host.
        urllib3.exceptions.ProxyError,
    )
    if isinstance(cause, not_connected):
        return ServerError(Kind.UNREACHABLE, f"cannot connect ({cause.__cause__ or cause})")
    for reason in cause.args:
        if advice := network.explain_tls(reason):
            return ServerError(Kind.UNREACHABLE, advice)
    return CutError(f"the connection broke ({type(cause).__name__})")


def _kind(status: int | None, error_type: str, words: str) -> Kind:
    if status == 429 or error_type == "overloaded":
        return Kind.OVERLOAD
    if status in (400, 413, 422) or (status is None and _REFUSAL_TYPES.search(error_type)):
        return Kind.REFUSAL
    if _OUT_OF_MEMORY.search(words):
        return Kind.OUT_OF_MEMORY
    if status == 503:
        return Kind.OVERLOAD if _FULL_QUEUE.search(f"{error_type} {words}") else Kind.LOADING
    if status is None or status in (408, 409, 424, 425) or (status >= 500 and status != 501):
        return Kind.TRANSIENT
    return Kind.FATAL


def _describe(body: str) -> tuple[str, str, int | None]:
    """The message, type and status in any dialect's error body."""
    try:
        error: Any = json.loads(body)
    except (ValueError, RecursionError):
        error = None
    if not isinstance(error, dict):
        return body.strip(), "", None
    if isinstance(error.get("error"), dict):
        error = error["error"]
    words = error.get("message") or error.get("error") or error.get("detail") or ""
    code = error.get("code")
    status = code if isinstance(code, int) and 400 <= code < 600 else None
    return str(words), str(error.get("error_type") or error.get("type") or ""), status


def _seconds_until(retry_after: str) -> float:
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after.strip()):
        return min(float(retry_after), _MAX_RETRY_AFTER)
    try:
        date = email.utils.parsedate_tz(retry_after)
        seconds = email.utils.mktime_tz(date) - time.time() if date else 0
    except (ValueError, OverflowError):
        return 0
    return min(max(seconds, 0), _MAX_RETRY_AFTER)
