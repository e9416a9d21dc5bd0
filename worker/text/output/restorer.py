"""Undoes the defusing of a prompt's markers, where the model copies one into its answer.

Otherwise an agent could not edit a file that holds one. This comes after stops and parsing, so
such a marker is ordinary text, and the raw output that a continuation starts from stays defused.
"""

import json
import re
from collections.abc import Collection

from worker.text.vocabulary import ZERO_WIDTH_SPACE, any_of

_WEDGES = (ZERO_WIDTH_SPACE, r"\u200b", r"\u200B")  # In JSON, a model may write either.
_WEDGE_START = re.compile(rf"{ZERO_WIDTH_SPACE}|\\")


class Restorer:
    """For one stream of text. How that is split never matters."""

    def __init__(self, markers: Collection[str] = ()) -> None:
        spellings = {
            (spell(marker[0])[-1], rest)
            for marker in markers
            for spell in (str, _in_json, _in_ascii_json)
            for rest in (spell(marker[1:]), spell(marker[1:]).replace("/", r"\/"))
        }
        self._defused = {first + wedge + rest for first, rest in spellings for wedge in _WEDGES}
        self._longest = max(map(len, self._defused), default=0)
        self._wedge = None
        if spellings:
            places = (
                f"(?<={re.escape(first)})(?:{any_of(_WEDGES)})(?={re.escape(rest)})"
                for first, rest in spellings
            )
            self._wedge = re.compile("|".join(places))
        self._before = self._held = ""  # The last character that was passed on, and what waits.

    def feed(self, text: str, is_last: bool = False) -> str:
        """Holds back only from a wedge on, while that may still turn out to be in a marker."""
        if not self._wedge:
            return text
        seen = self._before + self._held + text
        end = len(seen) if is_last else self._undecided_from(seen)
        restored = self._wedge.sub("", seen[:end])[len(self._before) :]
        self._before, self._held = seen[end - 1 : end], seen[end:]
        return restored

    def whole(self, text: str) -> str:
        """For a text apart from the stream."""
        return self._wedge.sub("", text) if self._wedge else text

    def _undecided_from(self, text: str) -> int:
        for wedge in _WEDGE_START.finditer(text, max(1, len(text) - self._longest)):
            ending = text[wedge.start() - 1 :]
            if any(each.startswith(ending) and each != ending for each in self._defused):
                return wedge.start()
        return len(text)


def _in_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _in_ascii_json(text: str) -> str:
    return json.dumps(text)[1:-1]
