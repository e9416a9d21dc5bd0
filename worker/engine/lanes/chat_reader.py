"""Turns the events of a server's chat route into an answer's reasoning, text and calls."""

from worker.engine.dialects.dialect import CallDelta, Chunk
from worker.protocol.job import FinishReason
from worker.protocol.to_coordinator import Token
from worker.text.families.written_call import WrittenCall
from worker.text.output.answer import Answer
from worker.text.output.schemas import is_json


class ChatReader:
    def __init__(self, answer: Answer, split_reasoning: bool) -> None:
        self._answer = answer
        self._split_reasoning = split_reasoning
        self._is_in_thought = False  # Only where reasoning goes into the text.
        self._calls: dict[int | None, WrittenCall] = {}  # By the server's index.
        # Text and reasoning that come during a call wait, as they would end it for the client.
        self._late: list[tuple[str, str]] = []

    def add(self, chunk: Chunk) -> Token | None:
        text, reasoning = chunk.text, chunk.reasoning.replace("\0", "")
        if not self._split_reasoning:
            text, reasoning = self._inline(reasoning, text), ""
        if self._calls:
            self._late.append((text, reasoning))
            text = reasoning = ""
        for delta in chunk.calls:
            self._add_to_call(delta)
        return self._answer.add(text, chunk.tokens, logprobs=chunk.logprobs, reasoning=reasoning)

    def finish(self, reason: FinishReason) -> list[Token]:
        answer = self._answer
        for call in answer.calls.written if answer.calls else ():
            call.close(is_cut=reason == "length")
        text, reasoning = ("".join(pair[side] for pair in self._late) for side in (0, 1))
        late = answer.add(text, 0, reasoning=reasoning)
        last = None if answer.finish_reason else answer.finish(reason)
        return [frame for frame in (late, last) if frame]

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
            call = self._calls[delta.index] = WrittenCall(delta.name)
            calls.add(call)
        call.write(delta.arguments if call.length else delta.arguments.lstrip())

    def _inline(self, reasoning: str, text: str) -> str:
        """For a client that has no place for reasoning but the text."""
        if reasoning and not self._is_in_thought:
            reasoning, self._is_in_thought = "<think>" + reasoning, True
        if text and self._is_in_thought:
            text, self._is_in_thought = "</think>" + text, False
        return reasoning + text


def _is_whole(call: WrittenCall) -> bool:
    return bool(call.pieces) and call.pieces[-1].rstrip().endswith("}") and is_json(call.arguments)
