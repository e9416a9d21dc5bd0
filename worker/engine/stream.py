"""Reads one completion from a server, as chunks."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from time import monotonic
from typing import Any, NamedTuple

import gevent
import requests
import sseclient
import urllib3

from worker.engine import failures
from worker.engine.deadline import Deadline, Expired
from worker.engine.dialects.dialect import Chunk, CompletionRequest, Dialect

Chunks = Generator[Chunk, None, None]

_MAX_EVENT_BYTES = 32 * 2**20
_READS_PER_TURN = 64  # A stream that never blocks would otherwise starve the others.
_WIND_DOWN_SECONDS = 0.2


class Timeouts(NamedTuple):
    first_token: float
    token: float


def read(
    post: Callable[[], requests.Response],
    dialect: Dialect,
    request: CompletionRequest,
    timeouts: Timeouts,
) -> Chunks:
    """Yield chunks, one of which has `finish`, or raise ServerError. Closing aborts the request."""
    total = 0
    has_finished = False
    try:
        with Deadline(timeouts.first_token, timeouts.token) as deadline, post() as response:
            if response.status_code != 200:
                raise failures.from_response(response)
            body = _Body(response.raw)
            for event in sseclient.SSEClient(iter(body)).events():
                body.event_bytes = 0
                if event.event == "error":
                    raise failures.from_event(event.data)
                if event.event != "message" or not event.data:
                    continue
                try:
                    chunk = dialect.parse(event.data, request)
                except ValueError:
                    raise failures.broken("an unreadable event", event.data) from None
                if chunk.total_tokens is not None:
                    chunk.tokens = chunk.total_tokens - total
                if chunk.tokens or chunk.text or chunk.finish:
                    total += chunk.tokens
                    has_finished = has_finished or chunk.finish is not None
                    deadline.at = Deadline.NEVER  # A slow reader is not a slow server.
                    yield chunk
                    deadline.at = monotonic() + timeouts.token
    except Expired:
        waited = f"token for {timeouts.token:g}" if total else f"first token in {timeouts[0]:g}"
        raise failures.broken(f"timed out: no {waited} s") from None
    except (requests.RequestException, urllib3.exceptions.HTTPError, OSError) as error:
        raise failures.from_exception(error) from None
    if not has_finished and body.beginning.startswith(b"{"):  # JSON instead of a stream.
        raise failures.from_event(body.beginning.decode(errors="replace"))
    if not has_finished:
        raise failures.broken("the stream ended without a finish reason")


def wind_down(chunks: Chunks) -> int:
    """Read a finished stream's last events, so that its connection can be used again.

    Returns the tokens that they add to the count. Gives up if the server is still generating.
    """
    tokens = 0
    with contextlib.suppress(failures.ServerError), gevent.Timeout(_WIND_DOWN_SECONDS, Expired):
        for chunk in chunks:
            if chunk.text:
                break
            tokens += chunk.tokens
    return tokens


class _Body:
    """A response's bytes, as soon as they arrive."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        self.event_bytes = 0
        self.beginning = b""

    def __iter__(self) -> Iterator[bytes]:
        raw = self._raw
        if raw.chunked:
            reads = raw.read_chunked(2**16, decode_content="content-encoding" in raw.headers)
        else:
            reads = iter(lambda: raw.read1(2**16, decode_content=True), b"")
        for count, data in enumerate(reads, 1):
            if count == 1:
                self.beginning = data
            self.event_bytes += len(data)
            if self.event_bytes > _MAX_EVENT_BYTES:
                raise failures.broken("an endless event")
            yield data
            if count % _READS_PER_TURN == 0 or len(data) > 4096:
                gevent.sleep(0)
