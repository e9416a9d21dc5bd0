"""An answer that has to be JSON, whatever happens to the servers under it.

A server's grammar can only start at the beginning of an answer. So:

- While the client has seen nothing, the coordinator starts an interrupted answer again.
- After that it goes on without the grammar. The rest is held back, and is sent only if the whole
  has the right shape.
- If it never has, the grammar writes the answer again. That helps if it begins with what was sent.

Beside tools, the model is first left free. Calls, or JSON that fits, are the answer then.
"""

from collections.abc import Generator, Iterator

from msgspec.structs import replace

from worker.engine.lanes.rendered.generation import RenderedModel
from worker.engine.lanes.rendered.steered import SteeredGeneration
from worker.engine.servers.server import Server
from worker.protocol.job import GenerateJob, Resume, fault, invalid
from worker.protocol.to_coordinator import Progress, Token
from worker.text.output.constraints import JsonFormat
from worker.text.output.toolbox import Toolbox
from worker.text.vocabulary import Prompt

_MAX_TRIES = 3  # To finish an answer without the grammar.


class ConstrainedGeneration(SteeredGeneration):
    """Writes drafts until one can be delivered."""

    def __init__(
        self,
        shared: RenderedModel,
        request_id: str,
        job: GenerateJob,
        toolbox: Toolbox | None,
        wanted: JsonFormat,
    ) -> None:
        self._wanted = wanted
        self._tries = 0
        resume = job.resume or Resume("", 0)
        self._is_calling = bool(resume.calls)
        # A free draft sends nothing before a call.
        self._is_free = toolbox is not None and (self._is_calling or not resume.raw)
        super().__init__(shared, request_id, job, toolbox)

    def attempt(self, server: Server) -> Generator[Token | Progress, None, None]:
        if self._is_thinking:
            yield from super().attempt(server)
            return
        if self._tries == _MAX_TRIES:
            yield from self._write_again(server)
            return
        is_by_grammar = self._grammar(server) is not None
        if self._is_whole_already():
            self._answer.finish("eos_token")
            return
        for frame in super().attempt(server):
            if isinstance(frame, Progress):
                yield frame
            elif is_by_grammar and not frame.finish_reason:
                yield self._note_sent(frame)
            else:
                self._held.append(frame)
                self._is_calling |= bool(frame.tool_calls)
                if self._is_calling:
                    yield from self._send_held()
                elif self._is_progress_due():
                    yield Progress(self._id)
        if self.is_done and not self._is_calling:
            yield from self._conclude(is_by_grammar)

    def _opening(self, rendered: str) -> str:
        self._json_opening = "" if self._thinks_first else self._family.answer_opening(rendered)
        return self._json_opening

    def _answer_start(self) -> str:
        family = self._family
        return family.answer.start if family.answer and family.wraps_every_answer else ""

    def _first_prompt(self) -> Prompt:
        prompt = self._fitted.prompt
        if self._is_free and self._json_opening:  # The prompt has left room for it.
            return self._renderer.tokenize(prompt.text.removesuffix(self._json_opening))
        return prompt

    def _start(self) -> None:
        self._schema = None if self._is_free else self._wanted.schema
        super()._start()
        self._is_thinking &= not self._is_free  # A free draft has its thought anyway.
        if self._thinks_first:
            self._lead = self._answer.raw[: self._answer.raw.rfind(self._text_before_draft)]

    def _rewind(self) -> None:
        toolbox = self._toolbox if self._is_free else None
        is_in_answer = not (self._is_free or self._thinks_first)
        self._text_before_draft = self._new_answer(self._delivered(), toolbox, is_in_answer)
        self._raw_before_draft = self._answer.raw
        self._held: list[Token] = []

    def _text(self) -> str:
        return "".join(frame.text for frame in self._sent)

    def _is_whole_already(self) -> bool:
        """The interruption came after the last bracket. Going on could only spoil the answer."""
        text = self._text_before_draft
        if self._is_calling or self._answer.raw != self._raw_before_draft:
            return False
        return text.rstrip().endswith(("}", "]")) and self._wanted.fits(text)

    def _conclude(self, is_by_grammar: bool) -> Iterator[Token]:
        """Deliver the finished draft, or start another. Raises JobError."""
        answer = self._answer
        is_too_long = answer.finish_reason == "length"
        is_trusted = is_by_grammar or (self._raw_before_draft and not self._held)
        fits = self._wanted.fits(self._text_before_draft + answer.text, is_by_grammar)
        if fits or (is_too_long and is_trusted):
            yield from self._send_held()
        elif self._is_free:
            self._is_free, self._prompt = False, self._fitted.prompt
            self._start()
        elif answer.is_cut and answer.stop in self._job.stop:
            raise invalid("stop", "ended the answer before it fitted response_format")
        elif is_by_grammar:
            problem = "did not enforce response_format: the answer breaks its schema"
            raise fault("failed", f"the generation server {problem}")
        # If it was too long each time, it ends here. What nothing vouches for stays back.
        elif not (is_too_long and self._tries == _MAX_TRIES - 1):
            self._tries += 1
            if self._sampling.seed is not None:  # The same seed would go wrong the same way.
                self._sampling = replace(self._sampling, seed=(self._sampling.seed + 1) % 2**63)
            self._rewind()

    def _write_again(self, server: Server) -> Iterator[Token | Progress]:
        """The last try. A greedy or seeded answer mostly comes out as it began. Raises JobError."""
        failure = fault("cannot_continue", "no way to finish it fitted response_format")
        sent = self._delivered()
        if not sent.raw or self._job.top_logprobs is not None:  # They could not be told apart.
            raise failure
        self._sampling = replace(self._sampling, seed=self._job.sampling.seed)
        self._new_answer(Resume(self._lead, sent.reasoning_tokens), is_parsed=False)
        again = self._answer
        try:
            for frame in super().attempt(server):
                if isinstance(frame, Progress) or self._is_progress_due():
                    yield Progress(self._id)
        finally:
            self._rewind()
        if not (again.finish_reason and again.raw.startswith(sent.raw)):
            raise failure
        answer = self._answer
        frames = [answer.add(again.raw.removeprefix(sent.raw), max(0, again.tokens - sent.tokens))]
        frames.append(None if answer.finish_reason else answer.finish(again.finish_reason))
        self._held = list(filter(None, frames))
        if not self._wanted.fits(self._text_before_draft + answer.text):
            raise failure
        yield from self._send_held()

    def _send_held(self) -> Iterator[Token]:
        """As one frame: a hand-over must never start from a part of it."""
        held, self._held = self._held, []
        if not held:
            return
        frame = Token(
            self._id,
            "" if self._is_calling else "".join(frame.text for frame in held),
            token_id=-1,
            log_prob=None,
            reasoning="".join(frame.reasoning for frame in held),
            tool_calls=tuple(call for frame in held for call in frame.tool_calls),
            logprobs=tuple(logprob for frame in held for logprob in frame.logprobs),
            raw="".join(frame.output for frame in held),
            tokens=sum(frame.tokens for frame in held),
            finish_reason=self._answer.finish_reason if self.is_done else None,
        )
        yield self._note_sent(frame)
