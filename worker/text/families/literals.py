"""Turns a value into JSON while it is written: in JSON, in Python's syntax or in Gemma's.

Where JSON was due, what is unambiguous in the other two is mended.
"""

import ast
import json
import warnings
from collections.abc import Callable
from typing import Literal

import regex

from worker.protocol.codec import storable
from worker.protocol.job import MAX_DEPTH
from worker.text.families.block import Block, MalformedError, Reading, Write

Syntax = Literal["json", "python", "gemma"]

GEMMA_QUOTE = '<|"|>'
_QUOTES = {"json": "\"|'", "python": "\"\"\"|'''|\"(?=[^\"]|\"[^\"])|'(?=[^']|'[^'])"}
_QUOTES["gemma"] = f'"|{regex.escape(GEMMA_QUOTE)}'
_GEMMA_KEY = r'([^{}\[\],"<\0]{1,256})(?=:[^{}\[\],"<:\0]{0,256}[{}\[\],"<\0])'
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_JSON_WORD = regex.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_HEX = "[0-9a-fA-F]"
_JSON_ESCAPE = rf'\\(?:["\\/bfnrt]|u{_HEX}{{4}})'
_PYTHON_ESCAPE = rf"\\(?:x{_HEX}{{2}}|U{_HEX}{{8}}|[^xUu\0])"


def as_json(value: object) -> str:
    return storable(json.dumps(value, ensure_ascii=False))


def escaping(write: Write) -> Write:
    """For the inside of a JSON string."""
    return lambda text: write(as_json(text)[1:-1])


class Literals:
    def __init__(self, block: Block, syntax: Syntax = "json") -> None:
        self._block, self._syntax = block, syntax

    def value(self, write: Write, depth: int = 0) -> Reading[None]:
        block = self._block
        yield from block.skip_space()
        if depth > MAX_DEPTH:
            raise MalformedError("nested too deeply")
        if quote := (yield from block.take(_QUOTES[self._syntax])):
            write('"')
            yield from self._string(quote[0], escaping(write))
            write('"')
        elif (yield from block.take(r"\{")):
            yield from self.members(r"\}", lambda: self._member(write, depth), write, "{}")
        elif opened := (yield from block.take(r"[\[(]" if self._syntax == "python" else r"\[")):
            end = r"\]" if opened[0] == "[" else r"\)"
            yield from self.members(end, lambda: self.value(write, depth + 1), write, "[]")
        else:
            found = yield from block.peek(r"[-+.\w]{1,4096}(?=[^-+.\w])")
            word = _PYTHON_WORDS.get(found[0], found[0]) if found else ""
            if not _JSON_WORD.fullmatch(word):
                raise MalformedError("not a value")
            self._note(is_json=word == found[0])
            yield from block.take(r"[-+.\w]+")
            write(word)

    def members(
        self, end: str, member: Callable[[], Reading[None]], write: Write, brackets: str
    ) -> Reading[None]:
        """What follows an opening bracket."""
        block, separator = self._block, ""
        write(brackets[0])
        yield from block.skip_space()
        while not (yield from block.take(end)):
            if separator:
                yield from block.expect(",")
                yield from block.skip_space()
                if (yield from block.take(end)):
                    self._note(is_json=False)
                    break
            write(separator)
            yield from member()
            yield from block.skip_space()
            separator = ", "
        write(brackets[1])

    def text(self) -> Reading[str]:
        """A whole string."""
        pieces: list[str] = []
        quote = yield from self._block.expect(_QUOTES[self._syntax])
        yield from self._string(quote[0], pieces.append)
        return storable("".join(pieces))

    def _member(self, write: Write, depth: int) -> Reading[None]:
        block = self._block
        if self._syntax == "gemma" and (bare := (yield from block.take(_GEMMA_KEY))):
            write(as_json(bare[1].strip()))
        else:
            write(as_json((yield from self.text())))
        yield from block.skip_space()
        yield from block.expect(":")
        write(": ")
        yield from self.value(write, depth + 1)

    def _string(self, quote: str, write: Write) -> Reading[None]:
        block, is_raw = self._block, quote == GEMMA_QUOTE
        self._note(is_json=quote == '"')
        while True:
            yield from block.copy_until("<" if is_raw else rf"{quote[0]}\\\x01-\x1f", write)
            if (yield from block.take(regex.escape(quote))):
                return
            if not is_raw and (yield from block.peek(r"\\")):
                write((yield from self._escape()))
            else:
                character = yield from block.character()
                self._note(is_json=character >= " ")
                write(character)

    def _escape(self) -> Reading[str]:
        block = self._block
        if self._syntax == "python" and (found := (yield from block.take(_PYTHON_ESCAPE))):
            try:
                with warnings.catch_warnings(action="ignore"):
                    return str(ast.literal_eval(f'"{found[0]}"'))
            except SyntaxError:
                raise MalformedError("not an escape") from None
        if (yield from block.take(r"\\'")):
            self._note(is_json=False)
            return "'"
        # No other is mended: if `C:\dir` is meant as it stands, so may `C:\new` have been.
        escape = (yield from block.expect(_JSON_ESCAPE))[0]
        if "\ud800" <= json.loads(f'"{escape}"') < "\udc00":
            low = yield from block.take(rf"\\u[dD][c-fC-F]{_HEX}{{2}}")
            escape += low[0] if low else ""
        return str(json.loads(f'"{escape}"'))

    def _note(self, is_json: bool) -> None:
        if self._syntax == "json" and not is_json:
            self._block.mend()
