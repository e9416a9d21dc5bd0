"""A prompt that the server builds: counted and cut to fit by its own template and tokenizer."""

import bisect
from typing import Any

from msgspec.structs import replace

from worker.engine.failures import as_job_errors
from worker.engine.lanes.lane import stamped
from worker.engine.servers.server import Server
from worker.protocol import codec
from worker.protocol.job import GenerateJob, JobError, PromptStamp, decline
from worker.protocol.limits import Context
from worker.text.prompt.budget import TooLongError

_TEMPLATE_TOKENS = 256  # What a template may add to a chat, beyond its messages and tools.


class ServerPrompt:
    """Asks the server only if the job wants a count, or may have to be cut. Raises JobError."""

    def __init__(self, job: GenerateJob, context: Context, server: Server, model: str) -> None:
        self.job, self.is_truncated = job, False
        self.ids: list[int] = []  # Empty if it was not counted.
        self._context, self._server, self._model = context, server, model
        wanted, earlier = job.sampling.max_new_tokens, job.dispatch.prompt
        self._budget = context.prompt_budget(wanted) if job.truncate else context.max_input
        if earlier:
            self._budget = earlier.budget
        needs_count = job.render_only or job.debug or job.is_raw
        has_images = any(message.parts for message in job.messages)
        needs_count |= server.info.cuts_prompts and not has_images and self._may_overflow()
        if has_images:
            if needs_count:
                raise decline("image_url", "cannot be counted before the server has read it")
        elif server.dialect.tokenizer and (needs_count or (job.truncate and self._may_overflow())):
            try:
                self._fit()
            except JobError as error:
                # Behind a gateway, or in an older release, it may render only to answer.
                if needs_count or error.code not in ("declined", "refused"):
                    raise

    def stamp(self, instruction: str) -> PromptStamp:
        """Raises JobError if the answer began from another prompt, or in the rendered lane."""
        kept = len(self.job.prompt or self.job.messages)
        facts = codec.encode(["native", kept, instruction, self._server.info.preset])
        return stamped(self.job, facts, self._budget)

    def describe(self) -> dict[str, Any]:
        text = self._decode(self.ids)
        return {"input_prompt": text, "input_ids": self.ids, "max_seq_len": self._context.total}

    def _may_overflow(self) -> bool:
        """No token is shorter than a byte."""
        size = len(codec.encode([self.job.messages, self.job.tools]))
        return size + _TEMPLATE_TOKENS > self._budget

    def _fit(self) -> None:
        job = self.job
        self.ids = self._count(job)
        if job.is_count or len(self.ids) <= self._budget:
            return
        param = "prompt" if job.is_raw else "messages"
        if not job.truncate or (job.dispatch.may_decline and not job.dispatch.prompt):
            raise TooLongError(len(self.ids), self._budget, param).in_context(self._context.total)
        self.job = self._end_of_text() if job.is_raw else self._newest_turns()
        self.ids, self.is_truncated = self._count(self.job), self.job is not job
        if len(self.ids) > self._context.max_input:
            error = TooLongError(len(self.ids), self._context.max_input, param)
            raise error.in_context(self._context.total)

    def _count(self, job: GenerateJob) -> list[int]:
        with as_job_errors():
            if job.prompt is None:
                return self._server.render(job, self._model)
            return self._server.encode(job.prompt, self._model, is_prompt=True)

    def _decode(self, ids: list[int]) -> str:
        with as_job_errors():
            return self._server.decode(ids, self._model)

    def _end_of_text(self) -> GenerateJob:
        room = max(1, self._budget - 2)  # For a BOS, and for the first word, which may be split.
        return replace(self.job, prompt=self._decode(self.ids[-room:]))

    def _newest_turns(self) -> GenerateJob:
        """Keeps the system prompt and the newest turn, then as many whole earlier turns as fit."""
        messages = self.job.messages
        first = next((i for i, each in enumerate(messages) if each.role != "system"), 0)
        starts = [i for i, each in enumerate(messages) if i > first and each.role == "user"]

        def kept(start: int) -> GenerateJob:
            return replace(self.job, messages=[*messages[:first], *messages[start:]])

        def fits(start: int) -> bool:
            return len(self._count(kept(start))) <= self._budget

        if not starts:
            return self.job
        return kept(starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)])
