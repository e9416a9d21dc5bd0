"""Reads one completion from a server, as chunks."""

import contextlib
import math
import re
import socket
from collections.abc import Callable, Generator, Iterator
from time import monotonic
from typing import Any, NamedTuple

import gevent
import requests
import urllib3

from worker.engine import failures
from worker.engine.dialects.dialect import Chunk, CompletionRequest, Dialect
from worker.engine.servers.rush import RUSH
from worker.protocol.job import decline
from worker.protocol.to_coordinator import Logprob

Chunks = Generator[Chunk, None, None]

_MAX_EVENT_BYTES = 32 * 2**20
_READS_PER_TURN = 64  # A stream that never blocks would otherwise starve the others.
_SMALL_READ_BYTES = 4096
_CHUNK_HEAD = re.compile(rb"([0-9a-fA-F]{1,4})\r\n")
_WIND_DOWN_SECONDS = 0.2
_UNSEEN_TOKENS = 8  # An answer may hold a few that have no text, such as its end.


class Timeouts(NamedTuple):
    first_token: float
    token: float


class Expired(BaseException):
    """Not an Exception, so that no library between the socket and us takes it for its own."""


class HiddenOutput(failures.ServerError):
    def __init__(self) -> None:
        super().__init__(failures.Kind.TRANSIENT, "it counted output that it did not show")


class _Deadline:
    """Raises Expired in its greenlet once the clock passes `at`. Cheap to move for every token.

    `at` may be moved to any time at least `shortest` seconds ahead.
    """

    def __init__(self, seconds: float, shortest: float) -> None:
        self.at = monotonic() + seconds
        self._shortest = shortest
        self._owner = gevent.getcurrent()
        self._arm()

    def close(self) -> None:
        self._timer.close()

    def _arm(self) -> None:
        seconds = max(0.001, min(self.at - monotonic(), self._shortest))
        self._timer: Any = gevent.get_hub().loop.timer(seconds)
        self._timer.start(self._check)

    def _check(self) -> None:
        self._timer.close()
        if monotonic() < self.at:
            self._arm()
        else:
            self._owner.throw(Expired())


def read(
    post: Callable[[], requests.Response],
    dialect: Dialect,
    parse: Callable[[str], Chunk],
    timeouts: Timeouts,
) -> Chunks:
    """Yield chunks, one of which has `finish`, or raise ServerError. Closing aborts the request."""
    total = 0
    has_finished = False
    held_socket = None
    try:
        with (
            contextlib.closing(_Deadline(timeouts.first_token, min(timeouts))) as deadline,
            post() as response,
        ):
            if response.status_code != 200:
                raise failures.from_response(response)
            if dialect.hang_up_delay:  # However urllib3 closes its own, the server sees no end yet.
                held_socket = socket.dup(response.raw.fileno())
            body = _Body(response.raw)
            for event in dialect.events(iter(body)):
                body.event_bytes = 0
                if not event:
                    continue
                try:
                    chunk = parse(event)
                except ValueError:
                    raise failures.broken("an unreadable event", event) from None
                if chunk.is_reading:
                    deadline.at = math.inf
                    yield chunk
                    deadline.at = monotonic() + timeouts.first_token
                    continue
                if chunk.total_tokens is not None:
                    chunk.tokens = chunk.total_tokens - total
                if chunk.tokens or chunk.text or chunk.finish or _has_more(chunk):
                    total += chunk.tokens
                    has_finished = has_finished or chunk.finish is not None
                    body.tokens = 0 if has_finished else total
                    deadline.at = math.inf  # A slow reader is not a slow server.
                    yield chunk
                    deadline.at = monotonic() + timeouts.token
    except failures.ServerError as error:
        raise dialect.correct_error(error, total > 0) from None
    except Expired:
        if not total:
            raise failures.SilenceError(timeouts.first_token) from None
        raise failures.timed_out(f"no token for {timeouts.token:g} s (TOKEN_TIMEOUT)") from None
    except (requests.RequestException, urllib3.exceptions.HTTPError, OSError) as error:
        raise failures.from_exception(error) from None
    finally:
        if held_socket is not None:  # Nothing may block here: an Expired would go uncaught.
            gevent.spawn(_close_later, held_socket, dialect.hang_up_delay)
    if not has_finished:
        raise failures.broken("the stream ended without a finish reason")


def _close_later(descriptor: int, seconds: float) -> None:
    gevent.sleep(seconds)
    socket.close(descriptor)


def _has_more(chunk: Chunk) -> bool:
    has_counts = chunk.prompt_tokens is not None or chunk.cached_tokens is not None
    return has_counts or bool(chunk.reasoning or chunk.calls or chunk.logprobs)


def split_echo(chunks: Chunks, request: CompletionRequest) -> Chunks:
    """Give the prompt's log probabilities a chunk of their own. Servers join them to a token's."""
    length = len(request.ids or ())
    with contextlib.closing(chunks):
        first = next(chunks)
        echoed, first.logprobs = first.logprobs[:length], first.logprobs[length:]
        if len(echoed) < length:
            raise decline("echo", "was ignored by this server")
        yield Chunk(prompt_logprobs=(Logprob(echoed[0].token, None), *echoed[1:]))
        if request.sampling.max_new_tokens == 0:  # They generate a token all the same.
            yield Chunk(finish="length")
            return
        own_text = "".join(entry.token for entry in first.logprobs)
        if len(first.text) > len(own_text):  # Some repeat the prompt's text, too.
            first.text = own_text if first.text.endswith(own_text) else ""
        yield first
        yield from chunks


def require_shown(chunks: Chunks, count: Callable[[str], int] | None = None) -> Chunks:
    """Raises HiddenOutput in place of the end, if the server has kept a part of the answer back.

    Without `count`, which gives a text's tokens, only a lost call or a wholly lost answer shows.
    """
    texts, has_call, counted = [], False, 0
    with contextlib.closing(chunks):
        for chunk in chunks:
            if text := chunk.text + chunk.reasoning:
                texts.append(text)
            has_call = has_call or bool(chunk.calls)
            counted += chunk.tokens
            if not chunk.finish:
                yield chunk
                continue
            counts = last_counts(chunks)
            surplus = counted + counts.tokens - _UNSEEN_TOKENS
            if count:  # The margin is for a model that splits a text otherwise than its tokenizer.
                is_hidden = surplus > len(texts) and surplus > 1.25 * count("".join(texts))
            else:
                is_hidden = surplus > 0 and not texts and chunk.finish == "eos_token"
            if (is_hidden or chunk.ends_in_call) and not has_call:
                raise HiddenOutput()
            yield chunk
            yield counts
            return


def last_counts(chunks: Chunks) -> Chunk:
    """Read a finished stream's last events, so that its connection can be used again.

    Returns their counts: `tokens` adds to the answer's. Gives up if the server is still generating.
    """
    counts = Chunk()
    with contextlib.suppress(failures.ServerError), gevent.Timeout(_WIND_DOWN_SECONDS, Expired):
        for chunk in chunks:
            if chunk.text:
                break
            counts.tokens += chunk.tokens
            if chunk.prompt_tokens is not None or chunk.cached_tokens is not None:
                counts.prompt_tokens, counts.cached_tokens = (
                    chunk.prompt_tokens,
                    chunk.cached_tokens,
                )
    return counts


class _Body:
    """A response's bytes, as soon as they arrive, or in a rush as they have gathered."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        self.event_bytes = 0
        self.tokens = 0  # So far, while more are to come.

    def __iter__(self) -> Iterator[bytes]:
        raw, counted, began_at = self._raw, 0, 0.0
        may_pause = raw.chunked and "content-encoding" not in raw.headers
        if may_pause:
            reads = _waiting_chunks(raw)
        elif raw.chunked:
            reads = raw.read_chunked(2**16, decode_content=True)
        else:
            reads = iter(lambda: raw.read1(2**16, decode_content=True), b"")
        for count, data in enumerate(reads, 1):
            self.event_bytes += len(data)
            if self.event_bytes > _MAX_EVENT_BYTES:
                raise failures.broken("an endless event")
            yield data
            pause, is_behind = 0.0, len(data) > _SMALL_READ_BYTES
            if self.tokens > counted:
                now = monotonic()
                RUSH.count(self.tokens - counted, now)
                counted, began_at = self.tokens, began_at or now
                pause = RUSH.pause(counted, began_at, now) if may_pause and not is_behind else 0
            if pause or is_behind or count % _READS_PER_TURN == 0:
                gevent.sleep(pause)


def _waiting_chunks(raw: Any) -> Iterator[bytes]:
    """Joins the HTTP chunks that have come whole, which urllib3 would give one at a time.

    All else is left to urllib3: a part of a chunk, the last one, and any that is malformed.
    """
    singles, buffer = raw.read_chunked(2**16, decode_content=False), raw._fp.fp
    while True:
        waiting, pieces, taken = buffer.peek(), [], 0
        while head := _CHUNK_HEAD.match(waiting, taken):
            start = head.end()
            end = start + int(head[1], 16)
            if end == start or not waiting.startswith(b"\r\n", end):
                break
            pieces.append(waiting[start:end])
            taken = end + 2
        if taken:
            buffer.read(taken)
            yield b"".join(pieces)
        elif single := next(singles, None):
            yield single
            while raw.chunk_left:  # Of one that is larger than a read.
                yield next(singles)
        else:
            return
