"""One row of input to one record: its new answers, or why there are none."""

from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Lock
from typing import Any, NamedTuple

import msgspec

from worker.clients.batch.dataset import prompts_of
from worker.clients.batch.records import Answered, FailedRow, Rejected, Truncated, Turn
from worker.clients.client import (
    ApiError,
    Client,
    ConnectionFailed,
    GenerationFailed,
    RetryForbidden,
    TimedOut,
    is_transient,
    with_retries,
)
from worker.clients.response_bodies import ReceivedChoice
from worker.clients.terminal import remark
from worker.runtime.inputs import Row

CONNECTION_ERROR = "connection_error"


class RawPrompt(NamedTuple):
    text: str
    to_send: str  # Without a BOS that the server adds itself.


class _EmptySample(GenerationFailed):
    """Another sample may hold an answer."""


_ERROR_TYPES = {
    ConnectionFailed: CONNECTION_ERROR,
    TimedOut: "timeout",
    GenerationFailed: "generation_failed",
    _EmptySample: "empty_answer",
}


@dataclass(frozen=True)
class Regenerator:
    """Called with a row, asks the server each of its user turns. Threads share one."""

    client: Client
    fields: dict[str, Any]  # Of every request.
    retries: int
    system_prompt: str
    render: Callable[[list[Turn]], RawPrompt] | None  # None asks for chats.
    _warned: Lock = field(default_factory=Lock)

    def __call__(self, row: Row) -> Answered | FailedRow:
        """Raises ApiError for a failure that every other row would meet too."""
        try:
            return self._answer(row, self._with_system_prompt(prompts_of(row)))
        except Rejected as error:
            return FailedRow(row.position, False, error.error_type, str(error))
        except ApiError as error:
            is_the_rows_fault = error.status in (400, 422) or isinstance(error, RetryForbidden)
            if not (is_transient(error) or is_the_rows_fault):
                # The id tells which row to mend if, as with 413, it is the cause after all.
                raise ApiError(f"Conversation {row.position} stopped the run: {error}") from None
            error_type = _ERROR_TYPES.get(type(error), f"http_{error.status}")
            return FailedRow(row.position, is_transient(error), error_type, str(error))

    def _with_system_prompt(self, turns: list[Turn]) -> list[Turn]:
        if not self.system_prompt:
            return turns
        others = [turn for turn in turns if turn.role != "system"]
        if len(others) < len(turns) and self._warned.acquire(blocking=False):
            remark("Warning: --system_prompt overrides the system messages of the input.")
        return [Turn("system", self.system_prompt), *others]

    def _answer(self, row: Row, turns: list[Turn]) -> Answered:
        questions = [index for index, turn in enumerate(turns) if turn.role == "user"]
        if not questions:
            return Answered(row.position, row.value.get("id"))
        if self.render:
            prompt = self.render(turns[: questions[0] + 1])
            choice = self._ask(prompt=prompt.to_send)
            return _record(row, choice, text=prompt.text + choice.content.strip())
        history: list[Turn] = []
        for turn in turns:
            history.append(turn)
            if turn.role == "user":
                choice = self._ask(messages=msgspec.to_builtins(history))
                reasoning = choice.reasoning.strip() or None
                history.append(Turn("assistant", choice.content.strip(), reasoning))
                if _is_cut_short(choice):
                    break
        return _record(row, choice, conversations=history)

    def _ask(self, **question: Any) -> ReceivedChoice:
        body = self.fields | question
        return with_retries(lambda: self._checked(self.client.ask(body)), self.retries)

    def _checked(self, choice: ReceivedChoice) -> ReceivedChoice:
        if choice.calls_tools or choice.finish_reason in ("tool_calls", "function_call"):
            raise Rejected("tool_call", "The model answered with a tool call.")
        if choice.finish_reason == "content_filter":
            raise Rejected("content_filter", "The server's content filter cut the answer.")
        if choice.content.strip() or _is_cut_short(choice):
            return choice
        if self.fields["temperature"] == 0:
            raise Rejected("empty_answer", "The answer is empty at temperature 0.")
        raise _EmptySample("The answer is empty.")


def _is_cut_short(choice: ReceivedChoice) -> bool:
    is_looping = choice.stop_reason == "repetition_detected"
    return is_looping or choice.finish_reason in ("length", "repetition")


def _record(row: Row, last: ReceivedChoice, **content: Any) -> Answered:
    content |= {"conversation_id": row.position, "id": row.value.get("id")}
    if not _is_cut_short(last):
        return Answered(**content)
    return Truncated(
        **content, truncated=True, finish_reason=last.finish_reason, stop_reason=last.stop_reason
    )
