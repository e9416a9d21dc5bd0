"""Turns the events of a server's chat route into an answer's reasoning, text and calls.

In the answer's raw output, a NUL parts reasoning from text, for the worker that continues it.
"""

from msgspec.structs import replace

from worker.engine.dialects.dialect import CallDelta, Chunk
from worker.engine.lanes.continuation import Written
from worker.protocol.job import FinishReason, Resume
from worker.protocol.to_coordinator import Logprob, Token
from worker.text.families.family import THINK, CallFormat
from worker.text.families.literals import as_json
from worker.text.families.written_call import WrittenCall
from worker.text.output.answer import Answer
from worker.text.output.schemas import is_json
from worker.text.output.tool_calls import ToolCallParser


class _RelayedCall(WrittenCall):
    """Escapes a raw line break or tab in a string, which some servers pass on."""

    _is_in_string = _is_escaped = False

    def write(self, arguments: str) -> None:
        super().write("".join(map(self._mended, arguments)))

    def _mended(self, character: str) -> str:
        if self._is_escaped:
            self._is_escaped = False
        elif character == "\\":
            self._is_escaped = True
        elif character == '"':
            self._is_in_string = not self._is_in_string
        elif character < " " and self._is_in_string:
            self.is_mended = True
            return as_json(character)[1:-1]
        return character


class ChatReader:
    def __init__(
        self, answer: Answer, split_reasoning: bool, call_format: CallFormat | None = None
    ) -> None:
        """`call_format` is for calls that the server leaves in a thought."""
        self._answer, self._call_format = answer, call_format
        self._split_reasoning = split_reasoning
        # A client that has no place for reasoning gets it in the text.
        self._start, self._end = ("", "") if split_reasoning else THINK
        self._is_in_thought = False
        self._raw: list[str] = []
        self._framed = 0  # How much of `_raw` frames have reported.
        self._has_delivered_calls = False
        self._calls: dict[int | None, WrittenCall] = {}  # By the server's index.
        # Text and reasoning that come during a call wait, as they would end it for the client.
        self._late: list[tuple[str, str]] = []

    @property
    def written(self) -> Written:
        sections = "".join(self._raw).split("\0")
        thoughts = (s.removeprefix(self._start).removesuffix(self._end) for s in sections[1::2])
        return Written("".join(thoughts), "".join(sections[::2]))

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def replay(self, resume: Resume) -> None:
        """Catch up with what another worker has delivered."""
        self._raw, self._framed = [resume.raw], 1
        self._has_delivered_calls = bool(resume.calls)
        self._is_in_thought = resume.raw.count("\0") % 2 == 1
        text = self.written.text if self._split_reasoning else resume.raw
        self._answer.replay(replace(resume, raw=text))

    def add(self, chunk: Chunk) -> Token | None:
        text, reasoning = chunk.text, chunk.reasoning
        if self._calls or self._has_delivered_calls:
            self._late.append((text, reasoning))
            text = reasoning = ""
        for delta in chunk.calls:
            self._add_to_call(delta)
        return self._write(text, reasoning, chunk.tokens, chunk.logprobs)

    def finish(self, reason: FinishReason) -> list[Token]:
        answer = self._answer
        for call in self._calls.values():
            call.close(is_cut=reason == "length")
        text, reasoning = ("".join(pair[side] for pair in self._late) for side in (0, 1))
        late = self._write(text, reasoning)
        if reason != "length" and not answer.finish_reason:  # A cut thought may hold only a draft.
            self._find_calls_in_thought()
        last = None if answer.finish_reason else self._with_raw(answer.finish(reason))
        return [frame for frame in (late, last) if frame]

    def _find_calls_in_thought(self) -> None:
        """A thought that nothing follows was never closed."""
        calls, call_format, written = self._answer.calls, self._call_format, self.written
        if calls and call_format and not (calls.written or written.text.strip()):
            _, start, rest = written.reasoning.partition(call_format.start)
            parser = ToolCallParser(call_format, calls)
            parser.feed(start + rest)
            parser.flush()

    def _add_to_call(self, delta: CallDelta) -> None:
        """A name starts a call: some servers give every call the same index, or none."""
        calls = self._answer.calls
        if calls is None or not (delta.name or delta.arguments):  # Such as only the call's id.
            return
        call = self._calls.get(delta.index)
        if call is None or (delta.name and (delta.name != call.name or _is_whole(call))):
            # One that is not whole may yet go on, as servers can interleave their calls.
            for earlier in self._calls.values():
                if earlier is call or (earlier.is_open and _is_whole(earlier)):
                    earlier.close()
            call = self._calls[delta.index] = _RelayedCall(delta.name)
            calls.add(call)
        call.write(delta.arguments if call.length else delta.arguments.lstrip())

    def _write(
        self, text: str, reasoning: str, tokens: int = 0, logprobs: tuple[Logprob, ...] = ()
    ) -> Token | None:
        text, reasoning = text.replace("\0", ""), reasoning.replace("\0", "")
        raw_text, raw_reasoning = text, reasoning
        if reasoning and not self._is_in_thought:
            raw_reasoning, self._is_in_thought = f"\0{self._start}{reasoning}", True
        if text and self._is_in_thought:
            raw_text, self._is_in_thought = f"{self._end}\0{text}", False
        self._raw.append(raw_reasoning + raw_text)
        if not self._split_reasoning:
            text, reasoning = self._raw[-1].replace("\0", ""), ""
        return self._with_raw(
            self._answer.add(text, tokens, logprobs=logprobs, reasoning=reasoning)
        )

    def _with_raw(self, frame: Token | None) -> Token | None:
        if frame:
            raw, self._framed = "".join(self._raw[self._framed :]), len(self._raw)
            frame.raw = None if raw == frame.text else raw
        return frame


def _is_whole(call: WrittenCall) -> bool:
    return bool(call.pieces) and call.pieces[-1].rstrip().endswith("}") and is_json(call.arguments)
