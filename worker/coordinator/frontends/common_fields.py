"""The request fields that several APIs share, and the part of a job that they make."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from msgspec import Meta

from worker.coordinator.frontends.fields import Checked, NonNegative, Object, note
from worker.coordinator.frontends.frontend import (
    SAFETY_LEVEL,
    OneEventWriter,
    ParsedRequest,
    ParseOptions,
    ResponseWriter,
    affinity_key,
)
from worker.coordinator.service import Begun, plain_error
from worker.coordinator.tool_images import has_tool_images, with_notes
from worker.protocol.job import MAX_LOGIT_BIASES, MAX_STOPS, GenerateJob, Sampling

OPENING_LENGTH = 1024  # Of a raw prompt, in characters or token ids.

Stops = Annotated[list[str], Meta(max_length=MAX_STOPS)]
TemplateVariables = Annotated[Object, note("Variables for the chat template.")]
Effort = Annotated[
    Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None,
    note("Goes to the chat template, which may have no use for it. `none` turns thinking off."),
]


class ReasoningOptions(Checked):
    effort: Effort = None
    enabled: Annotated[bool | None, note("false is the effort `none`, and true `medium`.")] = None
    max_tokens: Annotated[NonNegative | None, note("Closes the thinking after so many.")] = None
    summary: Annotated[str | None, note("No effect: the reasoning comes in full.")] = None
    generate_summary: Annotated[str | None, note("The older name of `summary`.")] = None
    context: Annotated[str | None, note("No effect: the template decides what to keep.")] = None

    @property
    def job_effort(self) -> str | None:
        if self.enabled is False:
            return "none"
        return self.effort or ("medium" if self.enabled else None)


class RequestFields(Checked, kw_only=True):
    """What every request takes."""

    model: Annotated[str, note("A name from /v1/models.")]
    truncate: Annotated[
        bool | None, note("Shorten an overlong prompt. Unset: as the operator chose.")
    ] = None
    priority: Annotated[Literal["low"] | None, note("Lets other requests go first.")] = None
    service_tier: Annotated[str | None, note("`flex` is low priority. Others do nothing.")] = None

    @property
    def is_low_priority(self) -> bool:
        return self.priority == "low" or self.service_tier == "flex"

    def truncates(self, options: ParseOptions) -> bool:
        return options.truncate if self.truncate is None else self.truncate


class GenerationFields(RequestFields, kw_only=True):
    """What every request for generated text takes, whichever API it came through."""

    stream: Annotated[bool, note("Answer with server-sent events.")] = False
    # Sampling that is left unset is the generation server's own default.
    temperature: Annotated[float | None, note("Higher is more random. 0 is greedy.")] = None
    top_k: Annotated[int | None, note("Sample from so many tokens. 0 or -1 is off.")] = None
    top_p: Annotated[float | None, note("Sample from the likeliest tokens, up to this sum.")] = None
    min_p: Annotated[float | None, note("Skip tokens below this share of the top chance.")] = None
    typical_p: Annotated[float | None, note("Sample from typical tokens, up to this sum.")] = None
    repetition_penalty: Annotated[float | None, note("Above 1 discourages repeats.")] = None
    repeat_penalty: Annotated[float | None, note("llama.cpp's `repetition_penalty`.")] = None
    presence_penalty: Annotated[float | None, note("From -2 to 2, for any appearance.")] = None
    frequency_penalty: Annotated[float | None, note("From -2 to 2, for each appearance.")] = None
    logit_bias: Annotated[
        dict[int, float], Meta(max_length=MAX_LOGIT_BIASES), note("By token id, from -100 to 100.")
    ] = {}
    seed: Annotated[int | None, note("Makes sampling repeatable.")] = None
    min_tokens: Annotated[int, note("The model may not end its answer before so many.")] = 0
    ignore_eos: Annotated[bool, note("Go on past the model's end of turn.")] = False
    chat_id: Annotated[str | None, note("Requests with one id prefer one worker.")] = None
    prompt_cache_key: Annotated[str | None, note("The same as `chat_id`.")] = None
    cache_salt: Annotated[str | None, note("Divides the key's prefix cache further.")] = None

    def base_job(
        self, options: ParseOptions, max_tokens: int | None, stops: list[str]
    ) -> GenerateJob:
        penalty = self.repetition_penalty
        sampling = Sampling(
            temperature=self.temperature,
            top_k=0 if self.top_k == -1 else self.top_k,  # vLLM's clients say -1 for "off".
            top_p=self.top_p,
            min_p=self.min_p,
            typical_p=self.typical_p,
            repetition_penalty=self.repeat_penalty if penalty is None else penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=self.seed,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            max_new_tokens=max(max_tokens or 0, 0),  # llama.cpp's clients say -1 for "no limit".
        )
        return GenerateJob(
            sampling=sampling,
            stop=[stop for stop in stops if stop],
            truncate=self.truncates(options),
            safety_level=SAFETY_LEVEL,
        )

    def parsed(
        self, jobs: list[GenerateJob], writer: ResponseWriter[Any], jobs_per_prompt: int = 1
    ) -> ParsedRequest:
        """Raises JobError."""
        if has_tool_images(jobs[0]):
            jobs = [*map(with_notes, jobs)]
        for job in jobs[::jobs_per_prompt]:
            job.validate()
        name = self.chat_id or self.prompt_cache_key
        opening, has_history = _opening(jobs[0])
        affinity = affinity_key(name or opening, is_under_way=bool(name) or has_history)
        return ParsedRequest(
            self.model,
            jobs,
            affinity,
            writer,
            self.stream,
            jobs_per_prompt,
            self.is_low_priority,
            self.cache_salt,
        )

    def count(self, job: GenerateJob, shape: Callable[[int], object]) -> ParsedRequest:
        """The response is the length of the job's prompt, in that shape. Raises JobError."""

        def describe(begun: Begun) -> object:
            if begun.prompt_tokens is None:
                raise plain_error("invalid_request", "This model's worker cannot count tokens.")
            return shape(begun.prompt_tokens)

        writer = OneEventWriter(Begun, describe)
        return self.parsed([job], writer).render_only(writer)


def _opening(job: GenerateJob) -> tuple[object, bool]:
    """What later requests will start with too, and whether this one already goes on from there."""
    if job.is_raw:
        return (job.prompt or job.prompt_ids or "")[:OPENING_LENGTH], False
    # Up to the first question, as a system prompt alone is common to many conversations.
    questions = (index for index, message in enumerate(job.messages) if message.role == "user")
    length = next(questions, 0) + 1
    return job.messages[:length], len(job.messages) > length
