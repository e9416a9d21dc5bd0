"""Decides, for both lanes, what the client gets of each call that the model writes.

    the call                  none of it was sent                some was
    is sound, or was mended   sent                               sent
    is cut by max_tokens      sent as far as it goes             sent as far as it goes
    is bad, and strict        asked for again, else an error     an error
    is bad, and forced        asked for again, else an error     sent as written
    is bad otherwise          asked for again, else as written   sent as written

A call's first moments are held back, so most bad calls fall in the left column.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from worker.protocol.job import DeliveredCall, JobError, fault, invalid
from worker.protocol.to_coordinator import ToolCall
from worker.text.families.written_call import WrittenCall
from worker.text.output.restorer import Restorer
from worker.text.output.schemas import is_json
from worker.text.output.toolbox import Toolbox

HELD_CHARACTERS = 128  # Of a call's arguments: about 30 tokens.
SPARE_TOKENS = 512  # For a call that is written again, beyond one for each of its characters.


@dataclass
class CallCounts:
    """How many of an answer's calls the model did not write well at once."""

    mended: int = 0
    retried: int = 0
    broken: int = 0  # Delivered as they were written, or the cause of an error.


def wrong_shape(problem: str) -> JobError:
    return JobError("failed", f"the model gave {problem}", cause="the answer had the wrong shape")


class Calls:
    """One answer's calls, in order. A bad one holds up the rest until it is settled."""

    def __init__(
        self, toolbox: Toolbox, delivered: Sequence[DeliveredCall] = (), is_streamed: bool = True
    ) -> None:
        """`delivered` came from another worker. It has to be written again, and is then skipped."""
        self.toolbox = toolbox
        self.written: list[WrittenCall] = []
        self.bad: WrittenCall | None = None
        self.counts = CallCounts()
        self.is_over = False  # The model has gone on from forced calls to text.
        self.restorer = Restorer()
        self._delivered = delivered
        self._is_streamed = is_streamed
        self._ready: list[ToolCall] = []
        self._index = 0  # Of the call whose turn it is,
        self._pieces = self._length = 0  # and how much of it was released.
        self._is_named = False

    @property
    def is_full(self) -> bool:
        """A forced answer is only calls, and exactly one if `tool_choice` names the tool."""
        has_one = bool(self.written) and not self.written[0].is_open
        return self.is_over or (self.toolbox.is_single and has_one)

    def add(self, call: WrittenCall) -> None:
        if not (self.toolbox.is_single and self.written):
            self.written.append(call)

    def advance(self, is_stopped: bool = False) -> None:
        """Release what may be. `is_stopped`: by the client's own stop. Raises JobError."""
        while self._index < len(self.written) and not self.bad:
            call = self.written[self._index]
            if call.is_open:
                if self._is_seen or self._may_stream(call):
                    self._release(call)
                return
            is_partial = call.is_cut and not (call.name and is_json(call.arguments))
            if not (problem := self._problem(call)):
                self.counts.mended += call.is_mended and self._index >= len(self._delivered) - 1
                self._pass(call)
            elif is_partial and is_stopped and self.toolbox.is_checked(call.name):
                raise invalid("stop", f"ended the answer too soon, which left {problem}")
            elif is_partial and not (call.name and self.toolbox.allows(call.name)):
                del self.written[self._index :]
            elif is_partial:
                self._pass(call)
            elif self.toolbox.is_strict(call.name) and self._is_seen:
                self.counts.broken += 1
                raise wrong_shape(problem)
            elif self._is_seen or (self._may_stream(call) and not self._is_checked(call)):
                self.counts.broken += 1
                self._pass(call)
            else:
                self.bad = call

    def settle(self, again: WrittenCall | None) -> None:
        """`again` is what came of asking for the bad call again. Raises JobError."""
        assert self.bad
        bad, self.bad = self.bad, None
        if again and not self._problem(again):
            self.counts.retried += 1
            self._pass(again)
            return
        self.counts.broken += 1
        if not bad.name or self._is_checked(bad):
            raise wrong_shape(self._problem(bad) or "a bad call")
        self._pass(bad)

    def require_delivered(self) -> None:
        """For the end of the answer. Raises JobError."""
        if self._index < len(self._delivered):
            raise _came_out_differently()

    def take(self) -> tuple[ToolCall, ...]:
        ready, self._ready = tuple(self._ready), []
        return ready

    @property
    def _is_seen(self) -> bool:
        return self._is_named or self._index < len(self._delivered)

    def _is_checked(self, call: WrittenCall) -> bool:
        return self.toolbox.is_checked(call.name)

    def _may_stream(self, call: WrittenCall) -> bool:
        if call.length <= HELD_CHARACTERS or not (call.name and self.toolbox.allows(call.name)):
            return False
        return self._is_streamed or not self._is_checked(call)

    def _problem(self, call: WrittenCall) -> str | None:
        if call.is_broken or not call.name:
            return "a call that cannot be read"
        return self.toolbox.problem(call.name, self.restorer.whole(call.arguments))

    def _pass(self, call: WrittenCall) -> None:
        self._release(call)
        earlier = self._delivered[self._index : self._index + 1]
        if earlier and self._length < len(earlier[0].arguments):
            raise _came_out_differently()
        self._index += 1
        self._pieces, self._length, self._is_named = 0, 0, False

    def _release(self, call: WrittenCall) -> None:
        if not call.name:
            return
        name = "" if self._is_named else call.name
        arguments = self.restorer.feed("".join(call.pieces[self._pieces :]), not call.is_open)
        length = self._length + len(arguments)
        if self._index < len(self._delivered):
            earlier = self._delivered[self._index]
            repeated = earlier.arguments[self._length : length]
            if call.name != earlier.name or not arguments.startswith(repeated):
                raise _came_out_differently()
            name, arguments = "", arguments[len(repeated) :]
        self._pieces, self._length, self._is_named = len(call.pieces), length, True
        if name or arguments:
            self._ready.append(ToolCall(self._index, name, arguments))


def _came_out_differently() -> JobError:
    return fault("cannot_continue", "a call that was interrupted came out differently")
