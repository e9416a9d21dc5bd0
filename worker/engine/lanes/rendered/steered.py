"""An answer that the worker steers: into a call, back to a bad call, or past a thought.

A forced call is opened in the model's own syntax, and is then written freely. A grammar forbids
some of the tokens that a model ends a value with, and so makes it ramble. Only a bad call gets one.
"""

import contextlib
import copy
import json
from collections.abc import Generator, Iterator
from typing import Any

from msgspec.structs import replace

from worker.engine.failures import Kind, ServerError
from worker.engine.lanes.rendered.generation import RenderedGeneration, RenderedModel
from worker.engine.servers.server import Server
from worker.protocol.job import GenerateJob, Resume, invalid
from worker.protocol.to_coordinator import Progress, Token
from worker.text.families.family import CallFormat, Markers
from worker.text.families.formats import CALL_FORMATS
from worker.text.families.written_call import WrittenCall
from worker.text.output.calls import SPARE_TOKENS, Calls
from worker.text.output.schemas import Schema, call_schema
from worker.text.output.tool_calls import ToolCallParser
from worker.text.output.toolbox import Toolbox


class SteeredGeneration(RenderedGeneration):
    """If the client asked for thinking, the model thinks freely before the answer is opened."""

    def __init__(
        self, shared: RenderedModel, request_id: str, job: GenerateJob, toolbox: Toolbox | None
    ) -> None:
        self._sent: list[Token] = []
        self._schema: Schema | None = None  # For the server's grammar.
        self._lead = ""  # The output before the answer's own: a thought, and the opening after it.
        self._thinks_first = job.is_constrained and _asks_for_thinking(job)
        super().__init__(shared, request_id, job, toolbox)

    def attempt(self, server: Server) -> Generator[Token | Progress, None, None]:
        answer = self._answer
        if self._is_thinking:
            yield from self._think(server)
            return
        if not answer.finish_reason:
            yield from super().attempt(server)
        if not (answer.finish_reason and (calls := answer.calls)):
            return
        while calls.bad:
            if frame := answer.settle((yield from self._ask_again(server, calls, calls.bad))):
                yield frame
        if calls.toolbox.is_forced and answer.finish_reason != "length" and not calls.written:
            raise invalid("stop", "ended the answer before the call that tool_choice asks for")

    def _opening(self, rendered: str) -> str:
        if self._job.tool_choice != "required":
            return super()._opening(rendered)
        if self._thinks_first:
            return ""
        return self._family.skip_thought(rendered) + self._answer_start()

    def _answer_start(self) -> str:
        """What the worker writes for the model, once any thought is over."""
        if not (self._toolbox and self._toolbox.is_forced and self._family.calls):
            return ""
        first, *others = self._toolbox.names
        return self._family.calls.opening(None if others else first)

    def _start(self) -> None:
        self._rewind()
        answer = self._answer
        self._is_thinking = self._thinks_first and bool(answer.open_thought or not answer.raw)

    def _rewind(self) -> None:
        """Go back to the end of what was sent."""
        opening = "" if self._thinks_first else self._answer_start()
        self._new_answer(self._delivered(), self._toolbox, self._job.partial, opening)

    def _grammar(self, server: Server) -> dict[str, Any] | None:
        """A grammar can only start at the beginning of an answer."""
        schema, dialect = self._schema, server.dialect
        if schema is None or self._is_thinking or self._answer.raw != self._lead:
            return None
        return None if "json_schema" in dialect.lacks or dialect.schema_problem(schema) else schema

    def _note_sent(self, frame: Token) -> Token:
        """Keeps a copy, as the outbox merges later frames into one that waits."""
        self._sent.append(replace(frame, logprobs=()))  # They take kilobytes for each token.
        return frame

    def _delivered(self) -> Resume:
        earlier, sent = self._job.resume or Resume("", 0), self._sent
        return replace(
            earlier,
            raw=earlier.raw + "".join(frame.output for frame in sent),
            tokens=earlier.tokens + sum(frame.tokens for frame in sent),
            reasoning_tokens=earlier.reasoning_tokens + sum(f.tokens for f in sent if f.reasoning),
        )

    # Thinking first.

    def _think(self, server: Server) -> Iterator[Token | Progress]:
        """Sends the thought. What the model goes on to write is dropped."""
        answer, thought = self._answer, self._answer.open_thought
        with contextlib.closing(super().attempt(server)) as frames:
            for frame in frames:
                thought = thought or answer.open_thought
                if isinstance(frame, Progress):
                    yield frame
                elif answer.open_thought and answer.finish_reason in (None, "length"):
                    yield self._note_sent(frame)
                else:
                    break
        if answer.open_thought and answer.finish_reason in (None, "length"):
            return
        if answer.open_thought and answer.stop in self._job.stop:
            raise invalid("stop", "ended the answer while the model was still thinking")
        self._lead, self._is_thinking = self._closed(answer.raw, thought), False
        self._lead += self._answer_start()
        self._rewind()
        if rest := self._lead.removeprefix(self._answer.raw):
            # In one frame, so that a successor finds the thought either open or led past.
            tokens = answer.tokens - self._answer.tokens
            frame = self._answer.insert(rest) or Token(self._id, "", -1, None)
            yield self._note_sent(replace(frame, raw=rest, tokens=tokens))
            self._rewind()

    def _closed(self, raw: str, thought: Markers | None) -> str:
        """The thought that the output starts with, if any, up to where an answer would open."""
        family = self._family
        thought = thought or next((t for t in family.thoughts if t.start in raw[:200]), None)
        if thought is None:
            return ""
        written, end, _ = raw.partition(thought.end)
        if not end:  # The model went on to a call, or ended its turn, without closing it.
            sent = self._delivered().raw
            written = written.removesuffix(self._answer.stop or "").removeprefix(sent)
            written = sent + (written.partition(family.calls.start)[0] if family.calls else written)
        after = family.thought_closing(thought).partition(thought.end)[2]
        return (
            written + thought.end + after.removesuffix(family.answer.start if family.answer else "")
        )

    # Asking again.

    def _ask_again(
        self, server: Server, calls: Calls, bad: WrittenCall
    ) -> Generator[Progress, None, WrittenCall | None]:
        """The model writes the call once more, in its place, under the server's grammar."""
        toolbox, call_format = calls.toolbox, self._family.calls
        assert call_format
        is_known = bad.name in toolbox.names
        if bad.name and not (is_known or toolbox.is_forced):
            return None
        prompt, whole = self._prompt.text, self._prompt.text + self._answer.raw
        at = whole.rfind(bad.source) if bad.source else -1
        before = (
            whole[:at] if at >= 0 else "".join(whole.rpartition(call_format.start)[:2]) or prompt
        )

        names = [bad.name] if is_known else toolbox.names
        key = "parameters" if "parameters" in (call_format.after_name or "") else "arguments"
        schema, opening = call_schema({name: toolbox.parameters(name) for name in names}, key), ""
        is_named_first = call_format.has_json_arguments and "{" not in call_format.before_name
        if is_known and is_named_first and at >= 0:
            schema = toolbox.parameters(bad.name)
            opening = f'{{"name": {json.dumps(bad.name)}, "arguments": '
        elif not server.dialect.schema_problem(listed := _listed(schema)):
            # A model ends a value and its call with one token, such as `"}}\n` or `"}}]`. Most
            # grammars allow nothing after their last bracket, so the call is put in a list.
            if before.rstrip().endswith("["):
                before, schema = before.rstrip()[:-1], listed
            else:
                schema = listed | {"maxItems": 1}

        again = copy.copy(self)
        again._prompt = self._continued(self._prompt, before[len(prompt) :])
        if len(before) < len(prompt):
            again._prompt = self._renderer.tokenize(before)
        most = min(self._max_tokens(), len(bad.source) + SPARE_TOKENS)
        again._sampling = replace(self._sampling, max_new_tokens=most, min_tokens=0)
        again._schema, again._lead = schema, ""
        again._new_answer(None, is_parsed=False)
        try:
            for frame in RenderedGeneration.attempt(again, server):
                if isinstance(frame, Progress) or self._is_progress_due():
                    yield Progress(self._id)
        except ServerError as error:
            if error.kind is not Kind.REFUSAL:
                raise
            return None  # Such as of a schema that its grammars cannot express.
        if again._answer.is_cut:
            return None
        text = opening + again._answer.text
        found = (_first_call(text, each, toolbox) for each in (CALL_FORMATS["hermes"], call_format))
        return next((call for call in found if call and call.name in names), None)


def _first_call(text: str, call_format: CallFormat, toolbox: Toolbox) -> WrittenCall | None:
    calls = Calls(toolbox)
    parser = ToolCallParser(call_format, calls)
    parser.feed(call_format.start + text)
    parser.flush()
    return calls.written[0] if calls.written else None


def _listed(schema: Schema) -> Schema:
    item = {key: rule for key, rule in schema.items() if key != "$defs"}
    definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
    return {"type": "array", "items": item, "minItems": 1} | definitions


def _asks_for_thinking(job: GenerateJob) -> bool:
    switches = [job.template_kwargs.get(name) for name in ("enable_thinking", "thinking")]
    if job.partial or False in switches or job.max_thinking_tokens == 0:
        return False
    has_effort = job.reasoning_effort not in (None, "none")
    return any(switches) or has_effort or job.max_thinking_tokens is not None
