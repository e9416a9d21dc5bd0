"""A block of calls while it arrives. A format reads it as if it were whole.

A format's reader is a generator. Each step yields until enough text has come to decide it, so how
the text was split never matters. For that, a pattern must not end with an optional part.
"""

import functools
from collections.abc import Callable, Collection, Generator
from typing import Any, Protocol, TypeVar

import regex

from worker.text.families.written_call import WrittenCall

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

OVER = "\0"  # Follows the end of the turn. No answer has one of its own.
SPACE = r"\s{0,256}"  # For looking ahead, which holds text back.

_compiled = functools.lru_cache(1024)(regex.compile)


class MalformedError(ValueError):
    """The text is not in the format's syntax, and cannot be mended."""


class Schemas(Protocol):
    """What a format whose values are plain text has to know about the tools."""

    def keys_of(self, tool: str) -> Collection[str]: ...

    def typed(self, tool: str, key: str, text: str) -> Any: ...


class Block:
    """The unread text, and the calls that were read since `restart`."""

    def __init__(self, start: str, end: str, schemas: Schemas | None = None) -> None:
        self.schemas = schemas
        # Patterns. In a format without a closing marker, the next block ends this one.
        self.start = regex.escape(start)
        self.end = f"(?:{regex.escape(end or start)}|{OVER})"
        self.is_cut = False
        self._text, self._at = "", 0
        self.restart()

    def restart(self) -> None:
        self.calls: list[WrittenCall] = []
        self._taken: list[str] = []
        self._call_starts = 0  # Where in `_taken` the last call does.

    def rewind(self) -> None:
        """Go back to `restart`, as what followed it was no block."""
        self._text, self._at = "".join(self._taken) + self._text[self._at :], 0
        self.restart()

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    # Reading. No step reads past `OVER`.

    def peek(self, pattern: str) -> Reading[Any]:
        """The match that comes next, or None."""
        while True:
            may_grow = not self._text.endswith(OVER)
            found = _compiled(pattern).match(self._text, self._at, partial=may_grow)
            if not (found and found.partial):
                return found
            yield

    def take(self, pattern: str) -> Reading[Any]:
        if found := (yield from self.peek(pattern)):
            self._advance(found.end())
        return found

    def expect(self, pattern: str) -> Reading[Any]:
        if found := (yield from self.take(pattern)):
            return found
        raise MalformedError(pattern)

    def character(self) -> Reading[str]:
        found = yield from self.expect(f"[^{OVER}]")
        return str(found[0])

    def copy_until(self, characters: str, write: Write) -> Reading[None]:
        """Pass text on as it comes, up to one of `characters`: the inside of a character class."""
        while True:
            found = _compiled(f"[{characters}{OVER}]").search(self._text, self._at)
            if text := self._advance(found.start() if found else len(self._text)):
                write(text)
            if found:
                return
            yield

    def copy_to_end(self, write: Write) -> Reading[None]:
        while not (yield from self.peek(self.end)):
            write((yield from self.character()))

    def skip_space(self) -> Reading[None]:
        return self.copy_until(r"\S", len)

    def _advance(self, to: int) -> str:
        text, self._at = self._text[self._at : to], to
        self._taken.append(text)
        return text

    # Writing.

    @property
    def call(self) -> WrittenCall:
        return self.calls[-1]

    def begin(self, name: str = "") -> None:
        """A new call. Should it be bad, the model is asked to write it again from here."""
        self.close()
        self.calls.append(WrittenCall())
        self._call_starts = len(self._taken)
        if self.is_cut:
            self.call.close(is_cut=True)
        self.name(name)

    def name(self, name: str) -> None:
        if self.call.is_open:
            self.call.name = name

    def mend(self) -> None:
        self.call.is_mended = True

    def close(self) -> None:
        if self.calls and self.call.is_open:
            self.call.source = "".join(self._taken[self._call_starts :])
            self.call.close(self.is_cut)

    def cut(self) -> None:
        """The text is about to end, though not by the model's choice, so its end means nothing."""
        self.is_cut = True
        self.close()
