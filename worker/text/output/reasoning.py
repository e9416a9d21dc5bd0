"""Separates a leading thought from the answer."""

from collections.abc import Sequence
from enum import Enum, auto

from worker.text.families.family import Markers
from worker.text.output.stop_matcher import StopMatcher


class _Stage(Enum):
    UNDECIDED = auto()
    THINKING = auto()
    BEFORE_ANSWER = auto()
    ANSWER = auto()


class Trimmer:
    """Drops the white space at both ends of a text that comes in pieces."""

    def __init__(self) -> None:
        self._space: list[str] = []
        self._has_begun = False

    def feed(self, text: str) -> str:
        if not (words := text.rstrip()):
            self._space.append(text)
            return ""
        space, self._space = "".join(self._space), [text[len(words) :]]
        if self._has_begun:
            return space + words
        self._has_begun = True
        return words.lstrip()


class ReasoningSplitter:
    """Drops the markers, and the white space on either side of each.

    From `call_start` on, a thought is held back: if it never ends, that was a call.
    """

    def __init__(
        self, thoughts: Sequence[Markers], opened: Markers | None = None, call_start: str = ""
    ) -> None:
        self._thoughts = thoughts
        self._stage = _Stage.THINKING if opened else _Stage.UNDECIDED
        self.thought = opened  # The one that the answer began with.
        self._end = StopMatcher([opened.end] if opened else [])
        self._call = StopMatcher([call_start])
        self._since_call: list[str] = []
        self._trimmer = Trimmer()
        self._space: list[str] = []  # Before the first character.
        self._start = ""  # What may become an opening marker.

    @property
    def is_thinking(self) -> bool:
        return self._stage is _Stage.THINKING

    def feed(self, text: str) -> tuple[str, str]:
        """Return more reasoning and more answer."""
        if self._stage is _Stage.ANSWER:
            return "", text
        reasoning = ""
        if self._stage is _Stage.UNDECIDED:
            text = self._decide(text)
        if self._stage is _Stage.THINKING:
            reasoning, text = self._before_call(self._end.feed(text)), self._end.rest
            if self._end.matched:
                reasoning += self._call.flush() + self.take_calls()
                self._stage = _Stage.BEFORE_ANSWER
            reasoning = self._trimmer.feed(reasoning)
        if self._stage is _Stage.BEFORE_ANSWER and (text := text.lstrip()):
            self._stage = _Stage.ANSWER
        return reasoning, text

    def take_calls(self) -> str:
        """What was held back because it may be calls. Ask after `flush`."""
        calls, self._since_call = "".join(self._since_call), []
        return calls

    def flush(self) -> tuple[str, str]:
        if self._stage is _Stage.UNDECIDED:
            return "", "".join(self._space) + self._start
        return self.trim(self._before_call(self._end.flush()) + self._call.flush()), ""

    def trim(self, reasoning: str) -> str:
        return self._trimmer.feed(reasoning)

    def _before_call(self, text: str) -> str:
        if self._since_call:
            self._since_call.append(text)
            return ""
        text = self._call.feed(text)
        if self._call.matched and self._stage is _Stage.THINKING:
            self._since_call = [self._call.matched, self._call.rest]
        return text

    def _decide(self, text: str) -> str:
        text = self._start + text
        start = text.lstrip()
        self._space.append(text[: len(text) - len(start)])
        for thought in self._thoughts:
            if start.startswith(thought.start):
                self._stage, self.thought = _Stage.THINKING, thought
                self._end = StopMatcher([thought.end])
                return start.removeprefix(thought.start)
        if any(thought.start.startswith(start) for thought in self._thoughts):
            self._start = start
            return ""
        self._stage = _Stage.ANSWER
        return "".join(self._space) + start
