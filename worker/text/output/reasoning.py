"""Separates a leading <think> block from the answer."""

from enum import Enum, auto

from worker.text.output.stop_matcher import StopMatcher
from worker.text.tags import END_THINK, THINK


class _Stage(Enum):
    UNDECIDED = auto()
    THINKING = auto()
    BEFORE_ANSWER = auto()
    ANSWER = auto()


class ReasoningSplitter:
    """Drops the tags, and the white space on either side of each."""

    def __init__(self, opened_by_prompt: bool) -> None:
        self._stage = _Stage.THINKING if opened_by_prompt else _Stage.UNDECIDED
        self._end = StopMatcher([END_THINK])
        self._space: list[str] = []  # Dropped if it turns out to stand beside a tag.
        self._start = ""  # What may become the opening tag.
        self._has_reasoned = False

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
            reasoning = self._trimmed(self._end.feed(text))
            text = self._end.rest
            if self._end.matched:
                self._stage = _Stage.BEFORE_ANSWER
        if self._stage is _Stage.BEFORE_ANSWER and (text := text.lstrip()):
            self._stage = _Stage.ANSWER
        return reasoning, text

    def flush(self) -> tuple[str, str]:
        if self._stage is _Stage.UNDECIDED:
            return "", "".join(self._space) + self._start
        return self._trimmed(self._end.flush()), ""

    def _decide(self, text: str) -> str:
        text = self._start + text
        start = text.lstrip()
        self._space.append(text[: len(text) - len(start)])
        if start.startswith(THINK):
            self._stage = _Stage.THINKING
            return start.removeprefix(THINK)
        if THINK.startswith(start):
            self._start = start
            return ""
        self._stage = _Stage.ANSWER
        return "".join(self._space) + start

    def _trimmed(self, text: str) -> str:
        if not (reasoning := text.rstrip()):
            self._space.append(text)
            return ""
        space, self._space = "".join(self._space), [text[len(reasoning) :]]
        if self._has_reasoned:
            return space + reasoning
        self._has_reasoned = True
        return reasoning.lstrip()
