"""Splits what a model writes into reasoning, text and calls, by its family's markers."""

from typing import Protocol

from worker.protocol.to_coordinator import ToolCall
from worker.text.families.family import Family, Markers
from worker.text.output.channels import ChannelParser
from worker.text.output.reasoning import ReasoningSplitter
from worker.text.output.stop_matcher import StopMatcher
from worker.text.output.tool_calls import ToolCallParser
from worker.text.output.toolbox import Toolbox

Parts = tuple[str, str, tuple[ToolCall, ...]]  # More reasoning, more text and more calls.


class TurnParser(Protocol):
    passes_text_on: bool  # Once it has returned some text, it would return all the rest unchanged.

    @property
    def open_thought(self) -> Markers | None:
        """The thought that the model is in."""

    def feed(self, text: str) -> Parts: ...

    def flush(self, is_cut: bool) -> Parts:
        """`is_cut`: the model did not end its turn itself."""


def turn_parser(
    family: Family, opened: Markers | None, toolbox: Toolbox | None, is_in_answer: bool = False
) -> TurnParser:
    """The prompt may end inside an `opened` thought, or after `Family.answer_opening`."""
    if family.has_channels:
        return ChannelParser(family, toolbox, is_in_answer)
    return MarkerParser(family, opened, toolbox, is_in_answer)


class MarkerParser:
    """For a turn that is a thought, if any, and then text and blocks of calls."""

    def __init__(
        self, family: Family, opened: Markers | None, toolbox: Toolbox | None, is_in_answer: bool
    ) -> None:
        calls = family.calls if toolbox else None
        self._reasoning = ReasoningSplitter(family.thoughts, opened, calls.start if calls else "")
        self._calls = ToolCallParser(calls, toolbox) if calls and toolbox else None
        self._wraps_every_answer = family.wraps_every_answer
        self._unwrapper = family.answer and _Unwrapper(family.answer, is_in_answer)
        self.passes_text_on = not (self._calls or self._unwrapper)

    @property
    def open_thought(self) -> Markers | None:
        return self._reasoning.thought if self._reasoning.is_thinking else None

    def feed(self, text: str) -> Parts:
        reasoning, text = self._reasoning.feed(text)
        if self.passes_text_on or not text:
            return reasoning, text, ()
        return reasoning, *self._read_answer(text)

    def flush(self, is_cut: bool) -> Parts:
        reasoning, text = self._reasoning.flush()
        if unclosed := self._reasoning.take_calls():
            calls: tuple[ToolCall, ...] = ()
            if self._calls and not is_cut:  # A thought that was cut may only have drafted a call.
                (head, calls), (tail, last) = self._calls.feed(unclosed), self._calls.flush()
                unclosed, calls = head + tail, calls + last
            return reasoning + self._reasoning.trim(unclosed), "", calls
        text, calls = self._read_answer(text)
        if self._calls:
            tail, last = self._calls.flush(is_cut)
            text, calls = text + self._unwrap(tail), calls + last
        return reasoning, text + (self._unwrapper.flush() if self._unwrapper else ""), calls

    def _read_answer(self, text: str) -> tuple[str, tuple[ToolCall, ...]]:
        text, calls = self._calls.feed(text) if self._calls else (text, ())
        return self._unwrap(text), calls

    def _unwrap(self, text: str) -> str:
        if self._unwrapper and (self._wraps_every_answer or self._reasoning.thought):
            return self._unwrapper.feed(text)
        return text


class _Unwrapper:
    """Drops the marker that an answer starts with, and the one that it then ends with."""

    def __init__(self, markers: Markers, is_open: bool) -> None:
        self._markers = markers
        self._head: str | None = None if is_open else ""  # While it may become the first marker.
        self._end = StopMatcher([markers.end])
        self._tail: list[str] = []  # The last marker and white space, unless more text follows.

    def feed(self, text: str) -> str:
        if self._head is not None:
            self._head += text
            head, start = self._head.lstrip(), self._markers.start
            if head.startswith(start):
                text = head.removeprefix(start)
            elif start.startswith(head):
                return ""
            else:
                text, self._end = self._head, StopMatcher([])
            self._head = None
        released = []
        while text:
            if self._tail and text.isspace():
                self._tail.append(text)
                break
            released += [*self._tail, self._end.feed(text)]
            self._tail, text = [], self._end.rest
            if self._end.matched:
                self._tail, self._end = [self._end.matched], StopMatcher([self._markers.end])
        return "".join(released)

    def flush(self) -> str:
        return self._head or self._end.flush()
