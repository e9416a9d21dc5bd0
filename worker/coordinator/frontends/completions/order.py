"""What chat and text requests share: most fields, and the order that each becomes."""

import hashlib
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from worker.coordinator.frontends.completions.writers import Writer
from worker.coordinator.service import Conversation
from worker.protocol import codec
from worker.protocol.job import Job, Sampling

MAX_CHOICES = 32
SAFETY_LEVEL = 1

Positive = Annotated[int, Meta(gt=0)]


def note(description: str) -> Meta:
    """For the OpenAPI document."""
    return Meta(description=description)


@dataclass(frozen=True)
class Order:
    """A valid request. `jobs` and `writers` have one entry for each choice."""

    request: "Request"
    jobs: list[Job]
    writers: list[Writer[Any]]
    conversation: Conversation


class StreamOptions(Struct, frozen=True):
    include_usage: Annotated[bool | None, note("Adds a last chunk with the usage.")] = False


class Request(Struct, kw_only=True):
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

    def conversation(self, opening: object, has_history: bool) -> Conversation:
        name = self.chat_id or self.prompt_cache_key
        key = hashlib.blake2b(codec.encode(name or opening), digest_size=16).hexdigest()
        return Conversation(key, is_under_way=bool(name) or has_history)
