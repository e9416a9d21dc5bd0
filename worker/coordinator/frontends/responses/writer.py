"""How a job's events become a response's."""

import hashlib
from itertools import count
from typing import Any

from msgspec.structs import replace

from worker.coordinator.frontends.blocks import BlockKind, BlockWriter, whole_arguments
from worker.coordinator.frontends.frontend import Problem, RequestStats
from worker.coordinator.frontends.openai_common import error_body
from worker.coordinator.frontends.responses import shapes
from worker.coordinator.frontends.responses.shapes import ItemStatus, ResponseBody, ResponseEvent
from worker.coordinator.service import Begun, Event, Finished
from worker.protocol.to_coordinator import Usage

OwnName = tuple[str | None, str]  # A function's namespace and name, as its client knows them.


class OutputWriter(BlockWriter[ResponseEvent]):
    """The ResponseWriter of /v1/responses. Each block is one item of the output.

    The same events always give the same items and ids, so a background response can be rebuilt.
    """

    def __init__(self, empty: ResponseBody, own_names: dict[str, OwnName]) -> None:
        super().__init__(empty.parallel_tool_calls)
        self._response = empty
        self._own_names = own_names  # By the name that the model sees.
        self._numbers = count()
        self._items: list[shapes.OutputItem] = []  # Those that are done.
        self._item_id = ""
        self._call_id, self._called = "", ""  # Of the latest call.
        self._is_created = False

    def write(self, index: int, event: Event, stats: RequestStats) -> list[ResponseEvent]:
        return self._numbered(super().write(index, event, stats))

    def queued(self) -> tuple[shapes.ResponseCreated, shapes.ResponseQueued]:
        """The first events of a background response, which are numbered as they are stored."""
        self._is_created, response = True, replace(self._response, status="queued")
        return shapes.ResponseCreated(response), shapes.ResponseQueued(response)

    def cancel(self) -> list[ResponseEvent]:
        """The last events of one. The API has none that is only for this."""
        chunks = self._leave(is_cut=True)
        response = replace(self._response, status="cancelled", output=self._items)
        return [*chunks, shapes.ResponseIncomplete(response)]

    def keep_alive(self) -> list[ResponseEvent]:
        """Real events, because Codex's idle timeout does not count comments."""
        return self._numbered(self._in_progress())

    def fail(self, problem: Problem) -> ResponseEvent:
        failure = shapes.ResponseFailure("server_error", problem.message)
        if problem.code == "context_length_exceeded":
            failure.code = "context_length_exceeded"
        elif problem.status in (400, 429):
            failure.code = "invalid_prompt" if problem.status == 400 else "rate_limit_exceeded"
        response = replace(self._response, status="failed", output=self._items, error=failure)
        response.store = response.background
        error = error_body(problem).error
        return shapes.ResponseFailed(response, error, sequence_number=next(self._numbers))

    def fold(self, chunks: list[ResponseEvent]) -> ResponseBody:
        last = chunks[-1]  # This API's stream ends with its own fold.
        assert isinstance(last, shapes.ResponseCompleted | shapes.ResponseIncomplete)
        return last.response

    def begin(self, begun: Begun) -> list[ResponseEvent]:
        self._response.truncated = begun.truncated
        self._response.model = begun.fallback or self._response.model
        return self._in_progress()

    def open(self, kind: BlockKind, name: str) -> list[ResponseEvent]:
        if kind == "call":
            self._item_id, self._called = item_id("fc", self._response.id, self.index), name
            self._call_id = f"call_{hashlib.sha256(self._item_id.encode()).hexdigest()[:24]}"
            return [shapes.ItemAdded(self.index, self._call("in_progress", ""))]
        self._item_id = item_id("msg" if kind == "text" else "rs", self._response.id, self.index)
        part = shapes.OutputText("") if kind == "text" else shapes.ReasoningText("")
        return [
            shapes.ItemAdded(self.index, self._item(kind, "in_progress", [])),
            shapes.PartAdded(self._item_id, self.index, part),
        ]

    def delta(self, kind: BlockKind, text: str) -> list[ResponseEvent]:
        if kind == "call":
            return [shapes.ArgumentsDelta(self._item_id, self.index, text)]
        shape = shapes.OutputTextDelta if kind == "text" else shapes.ReasoningTextDelta
        return [shape(self._item_id, self.index, text)]

    def close(self, kind: BlockKind, text: str, is_cut: bool) -> list[ResponseEvent]:
        if kind == "call":
            is_partial = is_cut and whole_arguments(text) is None
            call = self._call("incomplete" if is_partial else "completed", text)
            self._items.append(call)
            return [
                shapes.ArgumentsDone(call.id, self.index, call.name, text),
                shapes.ItemDone(self.index, call),
            ]
        part = shapes.OutputText(text) if kind == "text" else shapes.ReasoningText(text)
        done = shapes.OutputTextDone if kind == "text" else shapes.ReasoningTextDone
        self._items.append(self._item(kind, "incomplete" if is_cut else "completed", [part]))
        return [
            done(self._item_id, self.index, text),
            shapes.PartDone(self._item_id, self.index, part),
            shapes.ItemDone(self.index, self._items[-1]),
        ]

    def end(self, finished: Finished) -> list[ResponseEvent]:
        is_cut = finished.reason == "length"
        chunks = []
        if not self._items:  # Agent frameworks take an empty output for a reason to ask again.
            self.index = 0
            chunks = self.open("text", "") + self.close("text", "", is_cut)
        usage = _usage(finished.usage) if finished.usage else None
        response = replace(self._response, status="completed", output=self._items, usage=usage)
        if not is_cut:
            return [*chunks, shapes.ResponseCompleted(response)]
        response.status = "incomplete"
        response.incomplete_details = shapes.IncompleteDetails("max_output_tokens")
        return [*chunks, shapes.ResponseIncomplete(response)]

    def _in_progress(self) -> list[ResponseEvent]:
        in_progress = shapes.ResponseInProgress(self._response)
        if self._is_created:
            return [in_progress]
        self._is_created = True
        return [shapes.ResponseCreated(self._response), in_progress]

    def _numbered(self, chunks: list[ResponseEvent]) -> list[ResponseEvent]:
        for chunk in chunks:
            chunk.sequence_number = next(self._numbers)
        return chunks

    def _call(self, status: ItemStatus, arguments: str) -> shapes.OutputCall:
        namespace, name = self._own_names.get(self._called, (None, self._called))
        return shapes.OutputCall(self._item_id, status, self._call_id, name, arguments, namespace)

    def _item(self, kind: BlockKind, status: ItemStatus, parts: list[Any]) -> shapes.OutputItem:
        shape = shapes.OutputMessage if kind == "text" else shapes.OutputReasoning
        return shape(self._item_id, status, parts)


def item_id(prefix: str, response_id: str, place: int | str) -> str:
    """It holds its response's id, so a reference to it needs no index in the store."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{place}"


def response_id_of(item_id: str) -> str:
    return f"resp_{item_id.partition('_')[2][:24]}"


def _usage(usage: Usage) -> shapes.ResponseUsage:
    return shapes.ResponseUsage(
        usage.prompt_tokens,
        shapes.InputTokensDetails(usage.cached_tokens or 0),
        usage.completion_tokens,
        shapes.OutputTokensDetails(usage.reasoning_tokens),
        usage.prompt_tokens + usage.completion_tokens,
    )
