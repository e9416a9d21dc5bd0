"""Reads gpt-oss's turn, which is a series of messages. families/formats/harmony.py shows one."""

from enum import Enum, auto

from worker.protocol.to_coordinator import ToolCall
from worker.text.families.family import Family, Markers
from worker.text.families.formats.harmony import END, MESSAGE, RECIPIENT
from worker.text.output.reasoning import Trimmer
from worker.text.output.stop_matcher import StopMatcher
from worker.text.output.toolbox import Toolbox

_HEADER_STARTS = ("<|", "to=")
_BETWEEN_MESSAGES = "\n\n"


class _Place(Enum):
    BETWEEN = auto()
    HEADER = auto()
    THOUGHT = auto()
    TEXT = auto()
    CALL = auto()


class ChannelParser:
    """A message to a tool is a call, one in the analysis channel is reasoning, the rest is text."""

    passes_text_on = False

    def __init__(self, family: Family, toolbox: Toolbox | None, is_in_answer: bool) -> None:
        self._family = family
        self._toolbox = toolbox
        self._place = _Place.TEXT if is_in_answer else _Place.BETWEEN
        self._marker = StopMatcher([END])
        self._held: list[str] = []  # A header, and a call's arguments.
        self._trimmer = Trimmer()
        self._has_text = False
        self._gap = ""  # Goes before the next text, which is another message's.
        self._call_count = 0

    @property
    def open_thought(self) -> Markers | None:
        return self._family.thought if self._place is _Place.THOUGHT else None

    def feed(self, text: str) -> tuple[str, str, tuple[ToolCall, ...]]:
        reasoning, answer, calls = "", "", tuple[ToolCall, ...]()
        while text := (self._begin_message(text) if self._place is _Place.BETWEEN else text):
            before, marker, text = self._marker.feed(text), self._marker.matched, self._marker.rest
            if self._place is _Place.THOUGHT:
                reasoning += self._trimmer.feed(before + (_BETWEEN_MESSAGES if marker else ""))
            elif self._place is _Place.TEXT:
                answer += self._text(before)
            else:
                self._held.append(before)
            if marker == MESSAGE:
                self._begin_body()
            elif marker:
                unread, call = self._end_message()
                answer, calls = answer + unread, calls + call
        return reasoning, answer, calls

    def flush(self, is_cut: bool) -> tuple[str, str, tuple[ToolCall, ...]]:
        rest = self._marker.flush()
        if self._place is _Place.THOUGHT:
            return self._trimmer.feed(rest), "", ()
        if self._place is _Place.HEADER:
            return "", "", ()
        self._held.append(rest)
        return "", *self._end_message()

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

    def _begin_body(self) -> None:
        header, self._marker = "".join(self._held), StopMatcher([END])
        if RECIPIENT in header:
            self._place, self._held = _Place.CALL, [header, MESSAGE]
        else:
            self._place = _Place.THOUGHT if "<|channel|>analysis" in header else _Place.TEXT
            self._held = []

    def _end_message(self) -> tuple[str, tuple[ToolCall, ...]]:
        held, calls = "".join(self._held), tuple[ToolCall, ...]()
        if self._place is _Place.CALL and self._toolbox and self._family.calls:
            found = self._toolbox.read(held.partition(RECIPIENT)[2], self._family.calls)
            calls = self._toolbox.accept(found, self._call_count)
            self._call_count += len(calls)
        text = "" if calls else self._text(held)
        self._place, self._held = _Place.BETWEEN, []
        self._gap = _BETWEEN_MESSAGES if self._has_text else ""
        return text, calls

    def _text(self, text: str) -> str:
        if text:
            text, self._gap, self._has_text = self._gap + text, "", True
        return text
