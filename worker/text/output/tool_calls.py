"""Finds the blocks of calls in an answer.

A call is released only when its block is complete: a malformed one has to come back as text.
"""

from worker.protocol.to_coordinator import ToolCall
from worker.text.families.family import Call, CallFormat
from worker.text.output.stop_matcher import StopMatcher
from worker.text.output.toolbox import Toolbox

_MAX_FAILED_READINGS = 64  # In one answer. Each reads a whole block again.


class ToolCallParser:
    """A closing marker ends a block that can be read there. Otherwise it may be in a value."""

    def __init__(self, call_format: CallFormat, toolbox: Toolbox) -> None:
        self._format = call_format
        self._toolbox = toolbox
        self._calls: list[ToolCall] = []
        self._released = 0
        self._may_be_bare = call_format.bare != "never"  # Until the answer's first character.
        self._bare: list[str] | None = None  # An answer that starts as JSON does.
        self._marker = StopMatcher([call_format.start])
        self._block: list[str] | None = None  # The text after an opening marker.
        self._failed_readings = 0
        self._space: list[str] = []  # Dropped if it turns out to stand beside a call.
        self._follows_call = False

    def feed(self, text: str) -> tuple[str, tuple[ToolCall, ...]]:
        """Return more text and more calls."""
        if self._may_be_bare and (start := text.lstrip()):
            self._may_be_bare = False
            if start[0] == "{" or start[0] == self._format.before_name[:1] == "[":
                self._bare = []
        if self._bare is not None:
            self._bare.append(text)
            return "", ()
        return self._scan(text), self._new_calls()

    def flush(self, is_cut: bool = False) -> tuple[str, tuple[ToolCall, ...]]:
        """`is_cut`: the model did not end its turn itself."""
        text = ""
        if self._bare is not None:
            bare, self._bare = "".join(self._bare), None
            text = "" if self._take(self._toolbox.read(bare, self._format)) else self._scan(bare)
        while self._block is not None:
            text += self._give_up("".join(self._block) + self._marker.flush(), is_cut)
        text += self._prose(self._marker.flush())
        return text + ("" if self._follows_call else "".join(self._space)), self._new_calls()

    def _scan(self, text: str) -> str:
        released = []
        while text:
            before, marker, text = self._marker.feed(text), self._marker.matched, self._marker.rest
            if self._block is None:
                released.append(self._prose(before))
                self._block = [] if marker else None
            else:
                self._block.append(before)
                if marker:
                    released.append(self._close(self._block))
            if marker:
                self._watch()
        return "".join(released)

    def _watch(self) -> None:
        self._marker = StopMatcher(
            [self._format.start if self._block is None else self._format.end]
        )

    def _close(self, parts: list[str]) -> str:
        start, end = self._format.start, self._format.end
        if self._failed_readings < _MAX_FAILED_READINGS:
            if calls := self._toolbox.read(block := "".join(parts), self._format):
                self._block = None
                return "" if self._take(calls) else self._prose(start + block + end)
            self._failed_readings += 1
        parts.append(end)
        return ""

    def _give_up(self, block: str, is_cut: bool) -> str:
        """The answer is over, and the block is still open."""
        start, end = self._format.start, self._format.end
        self._block = None
        self._watch()
        # Models often leave out the closing marker. But values in tags may be cut between any two.
        may_be_whole = not is_cut or self._format.has_json_arguments
        inside = block.rstrip().removesuffix(end)
        if may_be_whole and self._take(self._toolbox.read(inside, self._format)):
            return ""
        if not end or self._failed_readings >= _MAX_FAILED_READINGS:
            return self._prose(start + block)
        malformed, closing, rest = block.partition(end)
        return self._prose(start + malformed + closing) + self._scan(rest)

    def _prose(self, text: str) -> str:
        if not (prose := text.rstrip()):
            self._space.append(text)
            return ""
        space, self._space = "".join(self._space), [text[len(prose) :]]
        self._follows_call = False
        return space + prose

    def _take(self, calls: list[Call]) -> bool:
        if accepted := self._toolbox.accept(calls, len(self._calls)):
            self._calls += accepted
            self._space, self._follows_call = [], True
        return bool(accepted)

    def _new_calls(self) -> tuple[ToolCall, ...]:
        if self._released == len(self._calls):
            return ()
        calls, self._released = tuple(self._calls[self._released :]), len(self._calls)
        return calls
