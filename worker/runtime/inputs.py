"""Reads users' files however they were saved: UTF-8, -16 or -32, any line ending, BOM or none."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO, TypeVar

import msgspec

from worker.protocol import codec
from worker.runtime.exits import ConfigError

T = TypeVar("T")

_BLOCK = 2**20
_ANY = msgspec.json.Decoder()
_SCANNER = json.JSONDecoder(parse_int=str)  # Only finds where a value ends.
_NOT_TEXT = "is not valid Unicode text; save the file as UTF-8, and not compressed"
_PADDING = " \t\n\ufeff"  # Joined files have BOMs inside.
_BEFORE_ENTRY = re.compile(r"\s*(,|\]\s*\[)\s*")
_BEFORE_FIRST = re.compile(r"\s*\[\s*")
_SPACE = re.compile(r"\s*")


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
        layout = _layout(file)
        file.seek(0)
        if layout == "lines":
            lines = ((f"line {n}", line.strip(_PADDING)) for n, line in enumerate(file, 1))
            texts = ((place, line) for place, line in lines if line.strip())
        else:
            entries = _entries(file, path, is_array=layout == "array")
            texts = ((f"entry {n}", text) for n, text in enumerate(entries, 1))
        for position, (place, text) in enumerate(texts):
            yield Row(position, place, *_parse(text))


def read_all(path: Path, shape: type[T]) -> list[T]:
    """Every row, or ConfigError for the first that does not have the shape."""
    try:
        return [row.to(shape) for row in read_rows(path)]
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def read_lines(path: Path) -> list[str]:
    """Each line with its ending, if it has one, as a line feed. Raises ConfigError."""
    with _open(path) as file:
        lines = [line.lstrip("\ufeff") for line in file]
    for number, line in enumerate(lines, 1):
        if not _is_text(line):
            raise ConfigError(f"{path}: line {number} {_NOT_TEXT}")
    return lines


@contextmanager
def _open(path: Path) -> Iterator[TextIO]:
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} must be a file, not a folder or a pipe.")
        with path.open("rb") as raw:
            # Bad bytes pass as surrogates, so that they cost only their own line.
            yield io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), "surrogateescape")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{path} {_NOT_TEXT}") from None


def _is_text(text: str) -> bool:
    try:
        text.encode()
    except UnicodeError:
        return False
    return "\0" not in text and "\x1a" not in text  # Binary data, and DOS's end of file.


def _parse(text: str) -> tuple[Any, str | None]:
    """The value, or the problem."""
    if not _is_text(text):
        return None, _NOT_TEXT
    try:
        return codec.decode(text, _ANY), None
    except ValueError as error:
        return None, f"is not JSON: {str(error).replace('line 1 ', '')}"


def _layout(file: TextIO) -> Literal["lines", "array", "indented"]:
    filled = (line for line in iter(partial(file.readline, _BLOCK), "") if line.strip(_PADDING))
    opening = next(filled, "")
    first, second = opening.strip(_PADDING), next(filled, "").strip(_PADDING)
    if not first.startswith("["):
        return "indented" if first == "{" and second.startswith('"') else "lines"
    # A stray line above JSONL, such as "[INFO] done", is no array of objects that goes on.
    goes_on = re.match(r"\[\s*(\{|$)", first) and not first.endswith("]")
    is_stray_line = opening.endswith("\n") and second.startswith("{") and not goes_on
    return "lines" if is_stray_line else "array"


def _entries(file: TextIO, path: Path, is_array: bool) -> Iterator[str]:
    """The text of each value, a block at a time. (ijson misreads half an emoji.)"""
    gap, ending = (_BEFORE_FIRST, "[]") if is_array else (_SPACE, "")
    text, line = "", 0
    while True:
        block = file.read(max(_BLOCK, len(text)))
        text, done = text + block, 0
        try:
            while True:
                if not (before := gap.match(text, done)):
                    raise json.JSONDecodeError("Expecting ',' or a last ']'", text, done)
                _, end = _SCANNER.raw_decode(text, before.end())
                if block and len(text) - end < len("e+1"):
                    break  # A number may go on in the next block.
                yield text[before.end() : end]
                done = end
                if is_array:
                    gap, ending = _BEFORE_ENTRY, "]"
        except RecursionError:
            raise ConfigError(f"{path} is nested too deeply.") from None
        except json.JSONDecodeError as error:
            if not block:  # Until the file ends, the next block may complete the value.
                if "".join(text[done:].split(maxsplit=1)).strip() == ending:
                    return
                line += error.lineno
                raise ConfigError(f"{path}: line {line} is not JSON: {error.msg}") from None
        text, line = text[done:], line + text.count("\n", 0, done)
