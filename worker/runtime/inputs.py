"""Reads users' files however they were saved: UTF-8, -16 or -32, any line ending, BOM or none."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeVar

import ijson
import msgspec

from worker.protocol import codec
from worker.runtime.exits import ConfigError

T = TypeVar("T")

_BLOCK = 2**20
_ANY = msgspec.json.Decoder()
_ENCODER = msgspec.json.Encoder(decimal_format="number")
_NOT_TEXT = "is not valid Unicode text; save the file as UTF-8"
_PADDING = " \t\n\ufeff\x1a"  # Joined files have BOMs inside, and `copy` ends one with Ctrl-Z.
_PACKED = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip", b"PAR1": "Parquet", b"(\xb5/\xfd": "zstd"}
# An escaped backslash, a surrogate pair, or half of one.
_ESCAPE = re.compile(r"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f]\w\w))", re.IGNORECASE)
# No decoder yields a lone surrogate, so one can mark bad bytes and cost only their line.
_BAD_BYTES = "\udcff"
codecs.register_error("mark", lambda error: (_BAD_BYTES, error.end))


class Row(NamedTuple):
    """One JSON value of a file, or the reason why its line holds none."""

    position: int  # From 0. Broken lines count, blank lines do not.
    place: str  # For messages, such as "line 3".
    value: Any
    problem: str | None = None

    def to(self, shape: type[T]) -> T:
        """Raises ValueError with the place and the cause."""
        if self.problem:
            raise ValueError(f"{self.place} {self.problem}")
        try:
            return msgspec.convert(self.value, shape, strict=False)  # pandas writes 32 as 32.0.
        except msgspec.ValidationError as error:
            raise ValueError(f"{self.place}: {error}") from None


def read_rows(path: Path) -> Iterator[Row]:
    """Stream JSONL, a JSON array or indented objects, whichever the content is.

    A broken line of JSONL is a row with a problem. Any other fault raises ConfigError.
    """
    with _open(path) as file:
        prefix = _document_prefix(file)
        file.seek(0)
        if prefix is None:
            yield from _line_rows(file)
        else:
            for position, value in enumerate(_document_values(file, prefix, path)):
                yield _entry_row(position, value)


def read_all(path: Path, shape: type[T]) -> list[T]:
    """Every row, or ConfigError for the first that does not have the shape."""
    try:
        return [row.to(shape) for row in read_rows(path)]
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def read_lines(path: Path) -> list[str]:
    """Each line with its ending, if it has one, as a line feed. Raises ConfigError."""
    with _open(path) as file:
        lines = [line.lstrip("\ufeff").rstrip("\x1a") for line in file]
    for number, line in enumerate(lines, 1):
        if _BAD_BYTES in line:
            raise ConfigError(f"{path}: line {number} {_NOT_TEXT}")
    return lines


@contextmanager
def _open(path: Path) -> Iterator[TextIO]:
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} must be a file, not a folder or a pipe.")
        with path.open("rb") as raw:
            head = raw.peek(4)[:4]
            for magic, kind in _PACKED.items():
                if head.startswith(magic):
                    raise ConfigError(f"{path} is a {kind} file. Unpack or export it as text.")
            yield io.TextIOWrapper(raw, _encoding(head), errors="mark")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}") from None


def _encoding(head: bytes) -> str:
    for name in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        # Without a BOM, the zero bytes around a first ASCII character tell.
        if re.match("[\ufeff\t-~]", head.decode(name, "replace")):
            return name
    return "utf-8"


def _document_prefix(file: TextIO) -> str | None:
    """Where ijson finds the rows, or None for JSONL."""
    filled = (line for line in iter(partial(file.readline, _BLOCK), "") if line.strip(_PADDING))
    opening = next(filled, "")
    first, second = opening.strip(_PADDING), next(filled, "").strip(_PADDING)
    if first == "{" and second.startswith('"'):
        return ""
    if not first.startswith("["):
        return None
    # A stray line above JSONL, such as "[INFO] done", is no array of objects that goes on.
    goes_on = re.match(r"\[\s*(\{|$)", first) and not first.endswith("]")
    is_stray_line = opening.endswith("\n") and second.startswith("{") and not goes_on
    return None if is_stray_line else "item"


def _line_rows(file: TextIO) -> Iterator[Row]:
    lines = ((number, line.strip(_PADDING)) for number, line in enumerate(file, 1))
    filled = ((number, line) for number, line in lines if line.strip())
    for position, (number, line) in enumerate(filled):
        value, problem = None, None
        if _BAD_BYTES in line:
            problem = _NOT_TEXT
        else:
            try:
                value = codec.decode(line, _ANY)
            except ValueError as error:
                problem = f"is not JSON: {str(error).replace('line 1 ', '')}"
        yield Row(position, f"line {number}", value, problem)


def _entry_row(position: int, value: Any) -> Row:
    place = f"entry {position + 1}"
    try:
        # ijson gives fractions as Decimal. Decoded again, they are floats, as in JSONL.
        return Row(position, place, _ANY.decode(_ENCODER.encode(value)))
    except (msgspec.MsgspecError, RecursionError) as error:
        return Row(position, place, None, f"cannot be read: {error}")


def _document_values(file: TextIO, prefix: str, path: Path) -> Iterator[Any]:
    values = ijson.sendable_list()
    parser = ijson.items_coro(values, prefix, multiple_values=True)
    number, is_line_start = 0, True
    try:
        # Line by line, because the parser does not say where it failed.
        for piece in _mended_pieces(file):
            number += is_line_start
            parser.send((piece.lstrip("\ufeff\x1a") if is_line_start else piece).encode() or b" ")
            is_line_start = piece.endswith("\n")
            yield from values
            values.clear()
        parser.close()
    except UnicodeError:
        raise ConfigError(f"{path}: line {number} {_NOT_TEXT}") from None
    except ijson.JSONError as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"{path}: line {number} is not JSON: {cause}") from None
    yield from values


def _mended_pieces(file: TextIO) -> Iterator[str]:
    """Lines, or parts of long ones. Half an emoji, which ijson misreads, becomes U+FFFD."""
    while piece := file.readline(_BLOCK):
        while "\\" in piece[-6:] and piece[-1] != "\n" and (more := file.readline(64)):
            piece += more  # Never end within an escape or a pair.
        yield _ESCAPE.sub(lambda match: "\ufffd" if match[1] else match[0], piece)
