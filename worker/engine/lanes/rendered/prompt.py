"""A job's prompt on this worker: fitted to the context, and stamped for a hand-over."""

import time

from msgspec.structs import replace

from worker.engine.lanes.lane import require_known_ids, stamped
from worker.engine.model.renderer import Renderer
from worker.engine.model.templates import CLOCK
from worker.protocol.job import GenerateJob, JobError, PromptStamp
from worker.protocol.limits import Context
from worker.text.prompt.budget import Fit, TooLongError
from worker.text.prompt.builder import Opening
from worker.text.vocabulary import Prompt

MAX_COUNTED_TOKENS = 2**18  # Bounds the work on a prompt that is counted though it does not fit.


class FittedPrompt:
    """Raises JobError if the job does not fit, or would fit better on a larger worker."""

    def __init__(
        self, renderer: Renderer, context: Context, job: GenerateJob, opening: Opening
    ) -> None:
        # Keeping `opening`, the generation's method, would keep both alive until a collection.
        wanted, earlier = job.sampling.max_new_tokens, job.dispatch.prompt
        # To the minute, so that a request's choices can share one build.
        self._time = (earlier and earlier.local_time) or time.strftime("%Y-%m-%dT%H:%M")
        if renderer.format.name == "template" or job.user_template is not None:
            job = replace(job, template_kwargs=job.template_kwargs | {CLOCK: self._time})
        self._renderer, self._job, self.context = renderer, job, context
        if earlier:
            self._budget = earlier.budget
        elif job.is_count:
            self._budget = max(context.max_input, MAX_COUNTED_TOKENS)
        else:
            self._budget = context.prompt_budget(wanted) if job.truncate else context.max_input
        require_known_ids("logit_bias", list(job.sampling.logit_bias), renderer.vocabulary.size)
        try:
            if job.prompt_ids:
                self._fit = self._from_ids(job.prompt_ids)
            else:
                self._fit = renderer.build(job, self._budget, opening=opening)
        except TooLongError as error:
            raise error.in_context(context.total) from None
        self.is_truncated = self._fit.truncated
        if job.is_count:
            return

        length = len(self.prompt.ids)
        needed = length + (wanted or (job.resume.tokens + 1 if job.resume else 1))
        would_cut = (self.is_truncated and not earlier) or needed > context.total
        if length > context.max_input:
            raise TooLongError(length, context.max_input).in_context(context.total)
        if would_cut and job.dispatch.may_decline:
            problem = f"the request does not fit this worker's context of {context.total} tokens"
            raise JobError("context_length_exceeded", problem, "messages")

    @property
    def prompt(self) -> Prompt:
        return self._fit.prompt

    def instruct(self, instruction: str, opening: Opening) -> None:
        # Start from what was judged, so that the model sees nothing that the safety server did not.
        judged = replace(self._job, messages=list(self._fit.messages))
        self._fit = self._renderer.build(judged, self._budget, instruction, opening)
        self.is_truncated |= self._fit.truncated

    def stamp(self) -> PromptStamp:
        """Raises JobError if the answer began from another prompt, or was read another way."""
        family, (text, ids) = self._renderer.family, self.prompt
        facts = f"{family.name} {sorted(family.markers)} {len(ids)} {text}"
        return stamped(self._job, facts.encode(errors="replace"), self._budget, self._time)

    def continued(self, prompt: Prompt, output: str) -> Prompt:
        """The prompt with the answer so far."""
        whole = self._renderer.tokenize(prompt.text + output)
        if not self._job.prompt_ids:
            return whole
        # The client's ids need not be those that their text would get.
        head = self._renderer.tokenize(prompt.text).ids
        is_clean_seam = whole.ids[: len(head)] == head
        tail = whole.ids[len(head) :] if is_clean_seam else self._renderer.vocabulary.encode(output)
        return Prompt(whole.text, prompt.ids + tail)

    def _from_ids(self, ids: list[int]) -> Fit:
        kept = ids[-self._budget :]
        if len(kept) < len(ids) and not self._job.truncate:
            raise TooLongError(len(ids), self._budget, "prompt")
        require_known_ids("prompt", kept, self._renderer.vocabulary.size)
        return Fit(Prompt(self._renderer.vocabulary.decode(kept), kept), (), len(kept) < len(ids))
