"""Splits what a model writes into reasoning, text and calls, by its family's markers."""

from typing import Protocol

from worker.text.families.family import Family, Markers
from worker.text.output.calls import Calls
from worker.text.output.channels import ChannelParser
from worker.text.output.reasoning import ReasoningSplitter
from worker.text.output.stop_matcher import StopMatcher
from worker.text.output.tool_calls import ToolCallParser

Parts = tuple[str, str]  # More reasoning and more text. Calls are written into `Calls`.


class TurnParser(Protocol):
    passes_text_on: bool  # Once it has returned some text, it would return all the rest unchanged.

    @property
    def open_thought(self) -> Markers | None:
        """The thought that the model is in."""

    def feed(self, text: str) -> Parts: ...

    def flush(self, is_cut: bool) -> Parts:
        """`is_cut`: the model did not end its turn itself."""


def turn_parser(
    family: Family, opened: Markers | None, calls: Calls | None, is_in_answer: bool = False
) -> TurnParser:
    """The prompt may end inside an `opened` thought, or after `Family.answer_opening`."""
    if family.has_channels:
        return ChannelParser(family, calls, is_in_answer)
    return MarkerParser(family, opened, calls, is_in_answer)


class MarkerParser:
    """For a turn that is a thought, if any, and then text and blocks of calls."""

    def __init__(
        self, family: Family, opened: Markers | None, calls: Calls | None, is_in_answer: bool
    ) -> None:
        self._calls = ToolCallParser(family.calls, calls) if family.calls and calls else None
        call_start = family.calls.start if family.calls and calls else ""
        self._reasoning = ReasoningSplitter(family.thoughts, opened, call_start)
        self._wraps_every_answer = family.wraps_every_answer
        self._unwrapper = family.answer and _Unwrapper(family.answer, is_in_answer)
        self.passes_text_on = not (self._calls or self._unwrapper)

    @property
    def open_thought(self) -> Markers | None:
        return self._reasoning.thought if self._reasoning.is_thinking else None

    def feed(self, text: str) -> Parts:
        reasoning, text = self._reasoning.feed(text)
        if self.passes_text_on or not text:
            return reasoning, text
        return reasoning, self._read_answer(text)

    def flush(self, is_cut: bool) -> Parts:
        reasoning, text = self._reasoning.flush()
        if unclosed := self._reasoning.take_calls():
            if self._calls and not is_cut:  # A thought that was cut may only have drafted a call.
                unclosed = self._calls.feed(unclosed) + self._calls.flush()
            return reasoning + self._reasoning.trim(unclosed), ""
        text = self._read_answer(text)
        if self._calls:
            text += self._unwrap(self._calls.flush(is_cut))
        return reasoning, text + (self._unwrapper.flush() if self._unwrapper else "")

    def _read_answer(self, text: str) -> str:
        return self._unwrap(self._calls.feed(text) if self._calls else text)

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
