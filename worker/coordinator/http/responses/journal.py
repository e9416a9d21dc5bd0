"""A background response as its journal has it. Any coordinator can rebuild it from there."""

import msgspec
from msgspec import Struct

from worker.coordinator.frontends.blocks import encode_named_event
from worker.coordinator.frontends.frontend import ParsedRequest, ParseOptions, RequestStats
from worker.coordinator.frontends.responses.request import ResponseRequest, build
from worker.coordinator.frontends.responses.shapes import ResponseBody, ResponseEvent
from worker.coordinator.frontends.responses.writer import OutputWriter
from worker.coordinator.http.responses.archive import split
from worker.coordinator.service import Begun, Event, Opening, Written
from worker.coordinator.store.store import Step
from worker.protocol import codec
from worker.protocol.to_coordinator import Token


class Order(Struct):
    """The first entry. It depends on no other response, and on no setting."""

    response_id: str
    created_at: int
    request_id: str
    key_name: str
    model: str
    request: ResponseRequest  # Its input is the whole conversation.
    trace_context: dict[str, str] = {}


class Entry(Struct, omit_defaults=True):
    """Each later one."""

    events: int = 0  # How many there are with it.
    opening: Opening | None = None  # The answer begins, or begins again.
    tokens: list[Token] = []
    has_failed: bool = False  # Workers had the job, and the scheduler gave up on it.


class _Heading(Struct):
    key_name: str
    model: str


_read_order = msgspec.json.Decoder(Order).decode
_read_entry = msgspec.json.Decoder(Entry).decode


def key_and_model(entries: list[bytes]) -> tuple[str, str]:
    """Of the order, without reading its conversation."""
    heading = msgspec.json.decode(entries[0], type=_Heading)
    return heading.key_name, heading.model


class Journal:
    """Takes in what happens to the job, and gives the steps that keep it. It does no I/O."""

    def __init__(self, order: Order) -> None:
        self.order = order
        self.parsed, self.writer = self._build()
        self.written: Written | None = None
        self.is_seen = False  # Some output is in events, so it cannot be taken back.
        self.failed_runs = 0  # Since the answer last got further.
        self._furthest = 0
        self._position = self._events = 0
        self._entry = Entry()
        created, queued = self.writer.queued()
        self.queued = created.response
        self._chunks: list[ResponseEvent] = [created, queued]

    @classmethod
    def read(cls, entries: list[bytes]) -> "Journal":
        journal = cls(_read_order(entries[0]))
        journal.step("")
        for entry in map(_read_entry, entries[1:]):
            if entry.opening:
                journal.open(entry.opening)
            for token in entry.tokens:
                journal.add(token)
            journal.failed_runs += entry.has_failed
            # Their stored count holds, even if another release would have made other events.
            journal._chunks, journal._events = [], entry.events
        journal._entry, journal._position = Entry(), len(entries)
        return journal

    def open(self, opening: Opening) -> None:
        if self.written and not self.order.request.stream:
            _, self.writer = self._build()
        self.written = Written(opening, [])
        self._entry.opening, self._entry.tokens = opening, []
        self.write(Begun("", opening.started.truncated))

    def add(self, token: Token) -> None:
        assert self.written
        token = msgspec.structs.replace(token, request_id="")
        if self.write(token) and self.order.request.stream:
            self.is_seen = True
        self.written.tokens.append(token)
        self._entry.tokens.append(token)
        if self.written.opening.started.can_continue and len(self.written.tokens) > self._furthest:
            self._furthest, self.failed_runs = len(self.written.tokens), 0

    def note_failed_run(self) -> None:
        self.failed_runs += 1
        self._entry.has_failed = True

    def write(self, event: Event) -> list[ResponseEvent]:
        return self.show(self.writer.write(0, event, RequestStats()))

    def show(self, chunks: list[ResponseEvent]) -> list[ResponseEvent]:
        self._chunks += chunks
        return chunks

    def step(self, runner: str) -> Step:
        """All that has happened since the last."""
        chunks, self._chunks = self._chunks, []
        entry, self._entry = self._entry, Entry()
        responses: list[ResponseBody] = [it.response for it in chunks if hasattr(it, "response")]
        body, output = split(responses[-1]) if responses and self._position else (b"", b"")
        events = []
        for chunk in chunks if self.order.request.stream else ():
            chunk.sequence_number = self._events
            self._events += 1
            events.append(encode_named_event(chunk))
        entry.events = self._events
        data = codec.encode(entry if self._position else self.order)
        self._position += 1
        return Step(runner, self._position - 1, data, events, body, output)

    def _build(self) -> tuple[ParsedRequest, OutputWriter]:
        order = self.order
        return build(order.request, ParseOptions(), order.response_id, order.created_at)
