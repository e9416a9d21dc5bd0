"""The body of a text completion request, as an order."""

from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from worker.coordinator.frontends import fields
from worker.coordinator.frontends.completions.order import (
    MAX_CHOICES,
    Order,
    Positive,
    Request,
    note,
)
from worker.coordinator.frontends.completions.writers import TextWriter, Writer
from worker.protocol.job import MAX_TOP_LOGPROBS, invalid

OPENING_CHARACTERS = 1024


class TextRequest(Request, kw_only=True):
    prompt: Annotated[str | list[str], note("Reaches the model as it is. Each gets `n` choices.")]
    max_tokens: Positive | None = 16  # As at OpenAI.
    logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None = None


def parse(body: bytes, truncate_by_default: bool) -> Order:
    """Raises JobError."""
    request = fields.convert(fields.supported(fields.decode(body), TextRequest), TextRequest)
    prompts = [request.prompt] if isinstance(request.prompt, str) else request.prompt
    if not 0 < len(prompts) * request.n <= MAX_CHOICES:
        raise invalid("prompt", f"times n must make between 1 and {MAX_CHOICES} choices")
    base = replace(request.base_job(truncate_by_default), top_logprobs=request.logprobs)
    jobs = [job for prompt in prompts for job in request.fan_out(replace(base, prompt=prompt))]
    writers: list[Writer[Any]] = [
        TextWriter(index, len(job.prompt or ""), request.logprobs is not None)
        for index, job in enumerate(jobs)
    ]
    conversation = request.conversation(prompts[0][:OPENING_CHARACTERS], has_history=False)
    return Order(request, jobs, writers, conversation)
