"""An answer that has to be JSON or a call, whatever happens to the servers under it.

A server's grammar can only start at the beginning of an answer. So:

- While the client has seen nothing, the coordinator starts an interrupted answer again.
- After that it goes on without the grammar. The rest is held back, and is sent only if the whole
  has the right shape.
- If it never has, the grammar writes the answer again. That helps if it begins with what was sent.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from worker.engine.lanes.rendered.generation import RenderedGeneration, RenderedModel
from worker.engine.servers.server import Server
from worker.protocol.job import GenerateJob, Resume, fault, invalid
from worker.protocol.to_coordinator import Progress, Token
from worker.text.output.constraints import Approach, Constraint, Draft
from worker.text.output.toolbox import Toolbox

_MAX_TRIES = 3  # To finish an answer without the grammar.


class ConstrainedGeneration(RenderedGeneration):
    """Writes drafts, one for each approach and then a few more, until one can be delivered."""

    def __init__(
        self,
        shared: RenderedModel,
        request_id: str,
        job: GenerateJob,
        toolbox: Toolbox | None,
        constraint: Constraint,
    ) -> None:
        self._constraint = constraint
        self._approaches: Sequence[Approach] = ()
        self._sent: list[Token] = []
        self._tries = 0
        super().__init__(shared, request_id, job, toolbox)

    def attempt(self, server: Server) -> Iterator[Token | Progress]:
        if self._tries == _MAX_TRIES:
            yield from self._write_again(server)
            return
        self._is_by_grammar = self._grammar(server) is not None
        if self._is_whole_already():
            self._answer.finish("eos_token")
            return
        is_streamed = self._is_by_grammar and self._constraint.is_streamed
        for frame in super().attempt(server):
            if isinstance(frame, Progress):
                yield frame
            elif is_streamed and not frame.finish_reason:
                yield self._note_sent(frame)
            else:
                self._held.append(frame)
                if self._is_progress_due():
                    yield Progress(self._id)
        if self.is_done and (last := self._conclude()):
            yield self._note_sent(last)

    def _opening(self, rendered: str) -> str:
        """The prompt has to leave room for the longest."""
        self._approaches = self._constraint.approaches(rendered)
        return max((approach.opening for approach in self._approaches), key=len)

    def _begin(self) -> None:
        self._use(self._approaches[0])
        self._prompt_tokens = len(self._prompt.ids)
        if self._job.resume and self._job.resume.raw:  # Only the last approach streams.
            self._use(self._approaches[-1])
        self._new_draft()

    def _grammar(self, server: Server) -> dict[str, Any] | None:
        schema = self._approach.schema
        if schema is None or self._answer.raw or server.dialect.schema_problem(schema):
            return None
        return schema

    def _note_sent(self, frame: Token) -> Token:
        """Keeps a copy, as the outbox merges later frames into one that waits."""
        self._sent.append(replace(frame, logprobs=()))  # They take kilobytes for each token.
        return frame

    def _text(self) -> str:
        return "".join(frame.text for frame in self._sent)

    def _use(self, approach: Approach) -> None:
        self._approach, self._prompt = approach, self._fitted.prompt
        longest = max((each.opening for each in self._approaches), key=len)
        if approach.opening != longest:
            text = self._prompt.text.removesuffix(longest) + approach.opening
            self._prompt = self._renderer.tokenize(text)

    def _new_draft(self) -> None:
        """Go back to the end of what was sent."""
        earlier = self._job.resume or Resume("", 0)
        raw = "".join(frame.text if frame.raw is None else frame.raw for frame in self._sent)
        tokens = sum(frame.tokens for frame in self._sent)
        self._delivered = Resume(earlier.raw + raw, earlier.tokens + tokens, earlier.finish_reason)
        parser = None  # A forced call is read at its end.
        if self._constraint.is_streamed:
            is_free = self._approach.schema is None
            parser = self._parser(self._toolbox if is_free else None, is_in_answer=not is_free)
        self._text_before_draft = self._new_answer(parser, self._delivered)
        self._held: list[Token] = []

    def _is_whole_already(self) -> bool:
        """The interruption came after the last bracket. Going on could only spoil the answer."""
        text = self._text_before_draft
        if self._answer.raw != self._delivered.raw or not text.rstrip().endswith(("}", "]")):
            return False
        return self._constraint.fulfil(Draft(text), self._approach, by_grammar=True) is not None

    def _conclude(self) -> Token | None:
        """Deliver the finished draft, or start another. Raises JobError."""
        answer = self._answer
        calls = tuple(call for frame in self._held for call in frame.tool_calls)
        draft = Draft(self._text_before_draft + answer.text, calls, answer.is_cut)
        if output := self._constraint.fulfil(draft, self._approach, self._is_by_grammar):
            return self._last_frame(output)
        is_trusted = self._is_by_grammar or (self._delivered.raw and not self._held)
        if answer.finish_reason == "length" and is_trusted:
            return self._last_frame(draft)
        if answer.finish_reason == "length" and self._tries == _MAX_TRIES - 1:
            return None  # It was too long each time. What nothing vouches for stays back.
        self._prepare_another_draft()
        self._new_draft()
        return None

    def _prepare_another_draft(self) -> None:
        answer, param = self._answer, self._constraint.param
        if self._approach is not self._approaches[-1]:
            self._use(self._approaches[self._approaches.index(self._approach) + 1])
            return
        if answer.is_cut and answer.stop in self._job.stop:
            raise invalid("stop", f"ended the answer before it had the shape that {param} asks for")
        if self._is_by_grammar:
            problem = f"the generation server did not enforce {param}: the answer breaks its schema"
            raise fault("failed", problem)
        self._tries += 1
        if self._sampling.seed is not None:  # The same seed would go wrong the same way.
            self._sampling = replace(self._sampling, seed=(self._sampling.seed + 1) % 2**63)

    def _write_again(self, server: Server) -> Iterator[Token | Progress]:
        """The last try. A greedy or seeded answer mostly comes out as it began. Raises JobError."""
        failure = fault("cannot_continue", f"no way to finish it fitted {self._constraint.param}")
        sent = self._delivered
        if not sent.raw or self._job.top_logprobs is not None:  # They could not be told apart.
            raise failure
        self._sampling = replace(self._sampling, seed=self._job.sampling.seed)
        self._new_answer(None, None)
        again = self._answer
        try:
            for frame in super().attempt(server):
                if isinstance(frame, Progress) or self._is_progress_due():
                    yield Progress(self._id)
        finally:
            self._new_draft()
        if not (again.finish_reason and again.raw.startswith(sent.raw)):
            raise failure
        answer = self._answer
        frames = [answer.add(again.raw.removeprefix(sent.raw), max(0, again.tokens - sent.tokens))]
        frames.append(None if answer.finish_reason else answer.finish(again.finish_reason))
        self._held = list(filter(None, frames))
        whole = Draft(self._text_before_draft + answer.text)
        if not self._constraint.fulfil(whole, self._approach, by_grammar=True):
            raise failure
        if last := self._last_frame(whole):
            yield self._note_sent(last)

    def _last_frame(self, output: Draft) -> Token | None:
        """All that was held, as one frame: a hand-over must never start from a part of it."""
        held, answer = self._held, self._answer
        if not held:
            return None
        raw = "".join(frame.text if frame.raw is None else frame.raw for frame in held)
        return Token(
            self._id,
            "" if output.calls else "".join(frame.text for frame in held),
            token_id=-1,
            log_prob=None,
            reasoning="".join(frame.reasoning for frame in held),
            tool_calls=output.calls,
            logprobs=tuple(logprob for frame in held for logprob in frame.logprobs),
            raw=raw,
            tokens=sum(frame.tokens for frame in held),
            finish_reason=answer.finish_reason,
        )
