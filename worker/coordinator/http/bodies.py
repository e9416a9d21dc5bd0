"""Reads queries, and bodies within their limits and their share of the budget."""

import asyncio
import zlib
from collections.abc import AsyncIterator
from typing import TypeVar

import msgspec
from aiohttp import web

from worker.coordinator.http.budget import Share
from worker.coordinator.http.errors import RefusalError

QueryT = TypeVar("QueryT")

MAX_BODY_BYTES = 16 * 2**20
MAX_VALUES = 1_000_000  # And strings. A prompt of token ids has a value for each token.
MAX_CONTAINERS = 200_000  # Objects and arrays, which cost far more to read than other values.
BODY_TIMEOUT = 60

_VALUE_BYTES = 32  # What a value adds to its body's share.
_FEW_VALUES, _MANY_VALUES = 1000, 20_000
_PROSE_BYTES_PER_MARK = 32
_ALL_BUT_MARKS = bytes(byte for byte in range(256) if byte not in b",[{")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_BARE = -zlib.MAX_WBITS
_GZIP_FIRST_BYTE = 0x1F


def read_query(request: web.Request, shape: type[QueryT]) -> QueryT:
    """Raises RefusalError."""
    try:
        return msgspec.convert(dict(request.query), shape, strict=False)
    except msgspec.ValidationError as error:
        message = f"The query is not valid: {str(error)[:200]!r}."
        raise RefusalError(400, "invalid_request", message) from None


async def read_body(request: web.Request, share: Share) -> bytes:
    """The body, decompressed. Raises RefusalError."""

    def reserve(size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise _too_large(f"The body is over {MAX_BODY_BYTES // 2**20} MiB.")
        share.grow_to(size)

    reserve(request.content_length or 0)
    pieces, size = [], 0
    try:
        async with asyncio.timeout(None if request.content.is_eof() else BODY_TIMEOUT):
            async for piece in _pieces(request):
                reserve(size := size + len(piece))
                pieces.append(piece)
    except TimeoutError:
        raise RefusalError(
            408, "request_timeout", f"The body took over {BODY_TIMEOUT} s."
        ) from None
    except (web.RequestPayloadError, ConnectionError, zlib.error):
        raise RefusalError(400, "bad_request", "The body could not be read.") from None
    body = b"".join(pieces)
    share.grow_to(size + _VALUE_BYTES * count_values(body))
    return body


def count_values(body: bytes) -> int:
    """About how many values this JSON has, without building any. Raises RefusalError."""
    marks = len(body.translate(None, _ALL_BUT_MARKS))
    if marks < min(_FEW_VALUES + len(body) // _PROSE_BYTES_PER_MARK, _MANY_VALUES):
        return marks  # Perhaps too many, but by too little to be worth a closer look.
    # Commas and brackets inside strings are only text. Once escapes are gone, quotes alternate.
    plain = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if plain.count(b'"') <= 2 * MAX_VALUES:
        outside = b"".join(plain.split(b'"')[::2])
        containers = outside.count(b"[") + outside.count(b"{")
        values = outside.count(b",") + containers
        if values <= MAX_VALUES and containers <= MAX_CONTAINERS:
            return values
    raise _too_large(
        f"The body has over {MAX_VALUES:,} values or strings, "
        f"or over {MAX_CONTAINERS:,} objects and arrays."
    )


def _pieces(request: web.Request) -> AsyncIterator[bytes]:
    encoding = request.headers.get("Content-Encoding", "identity").lower()
    if encoding in ("gzip", "deflate"):
        return _decompressed(request.content.iter_any())
    if encoding in ("br", "zstd"):
        raise RefusalError(415, "unsupported_media_type", "Compress the body with gzip, or not.")
    return request.content.iter_any()


async def _decompressed(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """aiohttp could do this, but goes on decompressing what is left of a refused body."""
    decompressor = None
    async for piece in pieces:
        # Some clients send deflate without its zlib header, whose first byte ends in 8.
        has_header = piece[0] & 0xF == 8 or piece[0] == _GZIP_FIRST_BYTE
        decompressor = decompressor or zlib.decompressobj(_GZIP_OR_ZLIB if has_header else _BARE)
        yield decompressor.decompress(piece, MAX_BODY_BYTES + 1)
        if decompressor.unused_data:
            break
    if not decompressor or decompressor.unused_data or not decompressor.eof:
        raise zlib.error("the body is not one whole stream")


def _too_large(message: str) -> RefusalError:
    return RefusalError(413, "request_entity_too_large", message)
