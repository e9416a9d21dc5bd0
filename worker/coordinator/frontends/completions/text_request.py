"""The body of a text completion request. A chat request shares most of its fields."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from worker.coordinator.frontends import fields
from worker.coordinator.frontends.completions import writer
from worker.coordinator.frontends.completions.writer import ChoiceWriter
from worker.coordinator.frontends.fields import Positive, note
from worker.coordinator.frontends.frontend import (
    SAFETY_LEVEL,
    ParsedRequest,
    ParseOptions,
    affinity_key,
)
from worker.protocol.job import MAX_TOP_LOGPROBS, Job, Sampling, invalid

MAX_CHOICES = 32
OPENING_CHARACTERS = 1024


class StreamOptions(Struct, frozen=True):
    include_usage: Annotated[bool | None, note("Adds a last chunk with the usage.")] = False


class CompletionFields(Struct, kw_only=True):
    """What a chat request and a text request both take."""

    model: Annotated[str, note("A name from /v1/models.")]
    stream: Annotated[bool, note("Answer with server-sent events.")] = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES), note("Choice i has the seed `seed + i`.")] = 1
    max_tokens: Annotated[Positive | None, note("Unset: all that the context leaves.")] = None
    stop: Annotated[str | list[str], note("Added to the model's stops.")] = []
    temperature: Annotated[float, note("0 is greedy.")] = 1.0
    top_k: Annotated[int, note("0 or -1 is off.")] = 0
    top_p: float = 1.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    truncate: Annotated[
        bool | None, note("Shorten an overlong prompt. Unset: as the operator chose.")
    ] = None
    chat_id: Annotated[str | None, note("Requests with one id prefer one worker.")] = None
    prompt_cache_key: Annotated[str | None, note("The same as `chat_id`.")] = None
    aux_info: Annotated[bool, note("Report timings and lengths.")] = True

    def base_job(self, truncate_by_default: bool) -> Job:
        sampling = Sampling(
            temperature=self.temperature,
            top_k=0 if self.top_k == -1 else self.top_k,  # vLLM's clients say -1 for "off".
            top_p=self.top_p,
            typical_p=self.typical_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=self.seed,
            max_new_tokens=self.max_tokens or 0,
        )
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return Job(
            sampling=sampling,
            stop=[stop for stop in stops if stop],
            truncate=truncate_by_default if self.truncate is None else self.truncate,
            safety_level=SAFETY_LEVEL,
        )

    def fan_out(self, job: Job) -> list[Job]:
        """One job for each of the `n` choices. Raises JobError."""
        job.validate()
        jobs = [job]
        for index in range(1, self.n):
            seed = None if self.seed is None else self.seed + index
            if seed is not None and seed >= 2**64:
                seed -= 2**64
            jobs.append(replace(job, sampling=replace(job.sampling, seed=seed), debug=False))
        return jobs

    def parsed(
        self, jobs: list[Job], choices: Sequence[ChoiceWriter], opening: object, has_history: bool
    ) -> ParsedRequest:
        name = self.chat_id or self.prompt_cache_key
        affinity = affinity_key(name or opening, is_under_way=bool(name) or has_history)
        usage = self.stream_options.include_usage or not self.stream
        completion = writer.CompletionWriter(self.model, choices, self.n, usage, self.aux_info)
        return ParsedRequest(self.model, jobs, affinity, completion, self.stream, self.n)


class TextRequest(CompletionFields, kw_only=True):
    prompt: Annotated[str | list[str], note("Reaches the model as it is. Each gets `n` choices.")]
    max_tokens: Positive | None = 16  # As at OpenAI.
    logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None = None


def parse(body: bytes, options: ParseOptions) -> ParsedRequest:
    """Raises JobError."""
    request = fields.convert(fields.supported(fields.decode(body), TextRequest), TextRequest)
    prompts = [request.prompt] if isinstance(request.prompt, str) else request.prompt
    if not 0 < len(prompts) * request.n <= MAX_CHOICES:
        raise invalid("prompt", f"times n must make between 1 and {MAX_CHOICES} choices")
    base = replace(request.base_job(options.truncate), top_logprobs=request.logprobs)
    jobs = [job for prompt in prompts for job in request.fan_out(replace(base, prompt=prompt))]
    choices = [
        writer.TextChoiceWriter(index, len(job.prompt or ""), request.logprobs is not None)
        for index, job in enumerate(jobs)
    ]
    return request.parsed(jobs, choices, prompts[0][:OPENING_CHARACTERS], has_history=False)
