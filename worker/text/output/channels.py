"""Reads gpt-oss's turn, which is a series of messages. families/formats/harmony.py shows one."""

import re
from enum import Enum, auto

from worker.text.families.family import Family, Markers
from worker.text.families.formats.harmony import END, MESSAGE, RECIPIENT
from worker.text.output.calls import Calls
from worker.text.output.reasoning import Trimmer
from worker.text.output.stop_matcher import StopMatcher
from worker.text.output.tool_calls import ToolCallParser

_HEADER_STARTS = ("<|", "to=")
_ANY_RECIPIENT = re.compile(r"\bto=(?:functions\.)?(?!assistant)")  # The model knows others too.
_BETWEEN_MESSAGES = "\n\n"


class _Place(Enum):
    BETWEEN = auto()
    HEADER = auto()
    THOUGHT = auto()
    TEXT = auto()  # Or a call.


class ChannelParser:
    """A message to a tool is a call, one in the analysis channel is reasoning, the rest is text."""

    passes_text_on = False

    def __init__(self, family: Family, calls: Calls | None, is_in_answer: bool) -> None:
        self._family = family
        self._calls = calls
        self._call: ToolCallParser | None = None
        self._place = _Place.TEXT if is_in_answer else _Place.BETWEEN
        self._marker = StopMatcher([END])
        self._held: list[str] = []  # A header.
        self._trimmer = Trimmer()
        self._has_text = False
        self._gap = ""  # Goes before the next text, which is another message's.

    @property
    def open_thought(self) -> Markers | None:
        return self._family.thought if self._place is _Place.THOUGHT else None

    def feed(self, text: str) -> tuple[str, str]:
        reasoning = answer = ""
        while text := (self._begin_message(text) if self._place is _Place.BETWEEN else text):
            before, marker, text = self._marker.feed(text), self._marker.matched, self._marker.rest
            if self._place is _Place.THOUGHT:
                reasoning += self._trimmer.feed(before + (_BETWEEN_MESSAGES if marker else ""))
            elif self._place is _Place.HEADER:
                self._held.append(before)
            else:
                answer += self._body(before)
            if marker == MESSAGE:
                answer += self._begin_body()
            elif marker:
                answer += self._end_message()
        return reasoning, answer

    def flush(self, is_cut: bool) -> tuple[str, str]:
        rest = self._marker.flush()
        if self._place is _Place.THOUGHT:
            return self._trimmer.feed(rest), ""
        if self._place is _Place.HEADER:
            return "", ""
        return "", self._body("".join(self._held) + rest) + self._end_message(is_cut)

    def _begin_message(self, text: str) -> str:
        """Returns the text once it shows whether a header comes."""
        text = "".join(self._held) + text
        head = text.lstrip()
        if any(start.startswith(head) for start in _HEADER_STARTS):
            self._held = [text]
            return ""
        has_header = head.startswith(_HEADER_STARTS)
        self._place, self._held = _Place.HEADER if has_header else _Place.TEXT, []
        self._marker = StopMatcher([MESSAGE if has_header else END])
        return text

    def _begin_body(self) -> str:
        header, self._marker = "".join(self._held), StopMatcher([END])
        self._place, self._held, recipient = _Place.TEXT, [], _ANY_RECIPIENT.search(header)
        if recipient and self._calls and (call_format := self._family.calls):
            self._call = ToolCallParser(call_format, self._calls)
            return self._body(call_format.start + header[recipient.end() :] + MESSAGE)
        if RECIPIENT in header:  # The request has no tools.
            return self._body(header + MESSAGE)
        if "<|channel|>analysis" in header:
            self._place = _Place.THOUGHT
        return ""

    def _body(self, text: str) -> str:
        return self._text(self._call.feed(text) if self._call else text)

    def _end_message(self, is_cut: bool = False) -> str:
        text = self._text(self._call.flush(is_cut)) if self._call else ""
        self._place, self._call = _Place.BETWEEN, None
        self._gap = _BETWEEN_MESSAGES if self._has_text else ""
        return text

    def _text(self, text: str) -> str:
        if text:
            text, self._gap, self._has_text = self._gap + text, "", True
        return text
