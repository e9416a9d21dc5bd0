"""One answer from a server's chat route, which has told text, reasoning and calls apart itself."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from worker.protocol.job import FinishReason, GenerateJob, JobError, invalid
from worker.protocol.to_coordinator import Logprob, Token, ToolCall
from worker.text.output.schemas import Checker
from worker.text.output.stop_matcher import StopMatcher
from worker.text.output.toolbox import Toolbox

_NOT_JSON = object()


class Expectations:
    """What a job asks of its answer. A server may take a field and ignore it, so this checks."""

    def __init__(self, job: GenerateJob, tool_names: Sequence[str], checker: Checker) -> None:
        """Raises JobError for a strict tool that cannot be checked, or too costly a schema."""
        self._names = [job.tool_name] if job.tool_name else tool_names
        self._needs_call = job.tool_choice == "required"
        self._schema, self._checker = job.json_schema, checker
        self._toolbox = Toolbox((tool["function"] for tool in job.tools if tool_names), checker)
        self._toolbox.require_checkable_schemas(self._needs_call)
        if self._schema is not None:
            checker.problem(self._schema, "response_format")  # Too costly a one is refused now.

    def call_problem(self, name: str, arguments: str) -> str | None:
        if name not in self._names:
            return "a call of a tool that it may not use"
        if not isinstance(_parsed(arguments), dict):
            return "a call whose arguments are not a JSON object"
        if not self._toolbox.fits(name, arguments, self._needs_call):
            return "a call that does not fit its schema"
        return None

    def text_problem(self, text: str) -> str | None:
        """For a whole answer without calls."""
        if self._needs_call:
            return "no call, though tool_choice requires one"
        if self._schema is None:
            return None
        # Where the schema cannot be checked, the server's grammar is the only check.
        fits = (
            _parsed(text) is not _NOT_JSON
            and self._checker.fits(self._schema, text, "response_format") is not False
        )
        return None if fits else "an answer that does not fit response_format"


class ChatAnswer:
    """Matches stops in the text, and holds calls back until they are whole and checked."""

    def __init__(
        self,
        request_id: str,
        stops: Mapping[str, FinishReason],
        expected: Expectations,
        split_reasoning: bool,
    ) -> None:
        self._request_id = request_id
        self._reasons = stops
        self._stops = StopMatcher(stops)
        self._expected = expected
        self._split_reasoning = split_reasoning
        self._is_in_thought = False  # Only where reasoning goes into the text.
        self._text: list[str] = []
        self._waiting_text = ""
        self._waiting_logprobs: list[Logprob] = []
        self._calls: list[tuple[str, list[str]]] = []
        self._open_calls: dict[int | None, list[str]] = {}

        self.tokens = 0
        self._sent_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.was_cut = False  # The worker ended it, not the server.

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def has_sent(self) -> bool:
        return bool(self._text)

    @property
    def stop(self) -> str | None:
        return self._stops.matched

    def add_to_call(self, index: int | None, name: str, arguments: str) -> None:
        """A name starts a call: some servers give every call the same index, or none."""
        if not (name or arguments):  # Such as a part that has only the call's id.
            return
        is_open = index in self._open_calls
        repeats_name = is_open and name == self._calls[-1][0] and not self._is_whole(index)
        if not is_open or (name and not repeats_name):
            self._open_calls[index] = []
            self._calls.append((name, self._open_calls[index]))
        self._open_calls[index].append(arguments)

    def add(
        self, text: str, reasoning: str, tokens: int, logprobs: Sequence[Logprob] = ()
    ) -> Token | None:
        """Returns a frame if this releases anything. A stop finishes the answer."""
        self.tokens += tokens
        if not self._split_reasoning:
            text, reasoning = self._inline(reasoning, text), ""
        self._waiting_text += self._stops.feed(text.replace("\0", ""))
        self._waiting_logprobs += logprobs
        reasoning = reasoning.replace("\0", "")
        if stop := self._stops.matched:
            cut = len(stop + self._stops.rest)
            while self._waiting_logprobs and len(self._waiting_logprobs[-1].token) <= cut:
                cut -= len(self._waiting_logprobs.pop().token)
            return self.cut(self._reasons[stop], reasoning)
        if self._stops.held and self._waiting_logprobs and not reasoning:
            return None  # A token's text and its probability travel together.
        return self._frame(reasoning)

    def cut(self, reason: FinishReason, reasoning: str = "") -> Token | None:
        self.was_cut = True
        return self.finish(reason, reasoning)

    def finish(self, reason: FinishReason, reasoning: str = "") -> Token | None:
        """Returns a frame with what was held back. Raises JobError for a wrong answer."""
        self._waiting_text += self._stops.flush()
        is_whole = reason != "length" and not self.was_cut
        calls: list[ToolCall] = []
        for name, pieces in self._calls:
            arguments = "".join(pieces).strip() or ("{}" if is_whole else "")
            if not (problem := self._expected.call_problem(name, arguments)):
                calls.append(ToolCall(len(calls), name, arguments))
            elif is_whole:  # Otherwise the finish reason explains why it is missing.
                raise _wrong(problem)
        text = self.text + self._waiting_text
        if reason != "length" and not calls and (problem := self._expected.text_problem(text)):
            if self.was_cut:
                raise invalid("stop", f"ended the answer too soon, which left {problem}")
            raise _wrong(problem)
        self.finish_reason = reason
        return self._frame(reasoning, tuple(calls))

    def _is_whole(self, index: int | None) -> bool:
        arguments = self._open_calls[index]
        return arguments[-1].rstrip().endswith("}") and _parsed("".join(arguments)) is not _NOT_JSON

    def _inline(self, reasoning: str, text: str) -> str:
        """For a client that has no place for reasoning but the text."""
        if reasoning and not self._is_in_thought:
            reasoning, self._is_in_thought = "<think>" + reasoning, True
        if text and self._is_in_thought:
            text, self._is_in_thought = "</think>" + text, False
        return reasoning + text

    def _frame(self, reasoning: str, calls: tuple[ToolCall, ...] = ()) -> Token | None:
        text, logprobs = self._waiting_text, tuple(self._waiting_logprobs)
        if not (text or reasoning or calls or logprobs):
            return None
        frame = Token(self._request_id, text, -1, None, reasoning, calls, logprobs)
        frame.tokens, frame.finish_reason = self.tokens - self._sent_tokens, self.finish_reason
        self._text.append(text)
        self._waiting_text, self._waiting_logprobs, self._sent_tokens = "", [], self.tokens
        return frame


def _parsed(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return _NOT_JSON


def _wrong(problem: str) -> JobError:
    return JobError("failed", f"the model gave {problem}", cause="the answer had the wrong shape")
