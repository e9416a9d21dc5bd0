"""The body of a text completion request. A chat request shares most of its fields."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from worker.coordinator.frontends import fields
from worker.coordinator.frontends.common_fields import GenerationFields, Stops
from worker.coordinator.frontends.completions import writer
from worker.coordinator.frontends.completions.writer import ChoiceWriter
from worker.coordinator.frontends.fields import Prompts, note
from worker.coordinator.frontends.frontend import ParsedRequest, ParseOptions
from worker.protocol.job import MAX_TOP_LOGPROBS, GenerateJob, invalid

MAX_CHOICES = 32
MAX_COPIED_BYTES = 32 * 2**20  # Each choice is a job that carries the whole prompt.

TokenLimit = Annotated[int, Meta(ge=-1)]


class StreamOptions(Struct, frozen=True):
    include_usage: Annotated[bool, note("Adds a last chunk with the usage.")] = False


class CompletionFields(GenerationFields, kw_only=True):
    """What a chat request and a text request both take."""

    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES), note("Choice i has the seed `seed + i`.")] = 1
    stop: Annotated[str | Stops, note("Texts that end the answer, beside the model's own.")] = []
    aux_info: Annotated[bool, note("Report timings and lengths.")] = True

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def fan_out(self, job: GenerateJob, body_bytes: int) -> list[GenerateJob]:
        """One job for each of the `n` choices. Raises JobError."""
        if self.n * body_bytes > MAX_COPIED_BYTES:
            raise invalid("n", f"times the body's size may be {MAX_COPIED_BYTES // 2**20} MiB")
        jobs = [job]
        for index in range(1, self.n):
            seed = None if self.seed is None else self.seed + index
            if seed is not None and seed >= 2**64:
                seed -= 2**64
            jobs.append(replace(job, sampling=replace(job.sampling, seed=seed), debug=False))
        return jobs

    def completion(self, jobs: list[GenerateJob], choices: Sequence[ChoiceWriter]) -> ParsedRequest:
        """Raises JobError."""
        usage = self.stream_options.include_usage or not self.stream
        completion = writer.CompletionWriter(self.model, choices, self.n, usage, self.aux_info)
        return self.parsed(jobs, completion, self.n)


class TextRequest(CompletionFields, kw_only=True):
    prompt: Annotated[Prompts, note("A text, token ids, or a list of either. Passed as it is.")]
    max_tokens: Annotated[TokenLimit, note("-1: all that the context leaves. 0 needs `echo`.")] = 16
    echo: Annotated[bool, note("Start with the prompt, and its log probabilities.")] = False
    logprobs: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None,
        note("Report log probabilities, with so many alternatives."),
    ] = None


def parse(body: bytes, options: ParseOptions) -> ParsedRequest:
    """Raises JobError."""
    request = fields.read(fields.decode(body), TextRequest, options.ignored_fields)
    prompts = fields.prompts_of(request.prompt, "prompt")
    if not 0 < len(prompts) * request.n <= MAX_CHOICES:
        raise invalid("prompt", f"times n must make between 1 and {MAX_CHOICES} choices")
    if request.max_tokens == 0 and not request.echo:
        raise invalid("max_tokens", "may be 0 only with echo")
    base = request.base_job(options, request.max_tokens, request.stops)
    base = replace(base, top_logprobs=request.logprobs)
    if request.echo:
        base = replace(base, echo="first" if request.max_tokens else "only")

    jobs = []
    for prompt in prompts:
        field = "prompt" if isinstance(prompt, str) else "prompt_ids"
        jobs += request.fan_out(replace(base, **{field: prompt}), len(body))
    has_logprobs = request.logprobs is not None
    choices = [
        writer.TextChoiceWriter(index, 0 if job.echo else len(job.prompt or ""), has_logprobs)
        for index, job in enumerate(jobs)
    ]
    return request.completion(jobs, choices)
