"""OpenAI's embeddings. A long list becomes several jobs, so that several workers can share it."""

import struct
from typing import Annotated, Literal

from msgspec import Struct

from worker.coordinator.frontends import fields, lazy_json
from worker.coordinator.frontends.common_fields import RequestFields
from worker.coordinator.frontends.fields import Positive, Prompts, note
from worker.coordinator.frontends.frontend import (
    ParsedRequest,
    ParseOptions,
    RequestStats,
    affinity_key,
)
from worker.coordinator.frontends.openai_common import error_body
from worker.coordinator.service import Event, Finished
from worker.protocol.job import EmbedJob, invalid
from worker.protocol.to_coordinator import Usage

MAX_INPUTS = 2048  # As at OpenAI.
JOB_INPUTS = 64  # Their vectors fit in one frame, at far more dimensions than any model has.

Truncate = Annotated[
    bool | None, note("Cut the end off a text that is too long. Unset: refuse it.")
]


class EmbeddingRequest(RequestFields, kw_only=True):
    input: Annotated[
        Prompts, note(f"A text, token ids, or a list of up to {MAX_INPUTS} of either.")
    ]
    encoding_format: Annotated[Literal["float", "base64"], note("How vectors are written.")] = (
        "float"
    )
    dimensions: Annotated[Positive | None, note("Shorter vectors, if the server has them.")] = None
    truncate: Truncate = None


class EmbeddingRow(Struct):
    index: Annotated[int, note("The input's place in the request.")]
    embedding: Annotated[list[float] | bytes, note("Numbers, or little-endian float32 in base64.")]
    object: Literal["embedding"] = "embedding"


class EmbeddingUsage(Struct):
    prompt_tokens: int
    total_tokens: int

    @classmethod
    def of(cls, usage: Usage | None) -> "EmbeddingUsage | None":
        return cls(usage.prompt_tokens, usage.prompt_tokens) if usage else None


class EmbeddingList(Struct):
    model: str
    data: Annotated[list[EmbeddingRow], note("One for each input, in their order.")]
    usage: EmbeddingUsage | None
    object: Literal["list"] = "list"


class EmbeddingWriter:
    """The ResponseWriter of /v1/embeddings. Each finished job gives its rows as one chunk."""

    fail = staticmethod(error_body)

    def __init__(self, request: EmbeddingRequest) -> None:
        self._model = request.model
        self._wants_floats = request.encoding_format == "float"

    def write(self, index: int, event: Event, stats: RequestStats) -> list[EmbeddingList]:
        if not isinstance(event, Finished):
            return []
        rows = [
            EmbeddingRow(place, vector)
            for place, vector in enumerate(event.embeddings or [], index * JOB_INPUTS)
        ]
        return [EmbeddingList(self._model, rows, EmbeddingUsage.of(stats.usage))]

    def fold(self, chunks: list[EmbeddingList]) -> EmbeddingList:
        rows = sorted((row for chunk in chunks for row in chunk.data), key=lambda row: row.index)
        if self._wants_floats:  # As numbers, a vector takes eight times its bytes.
            data = lazy_json.array(lambda: map(_with_floats, rows), len(rows))
        else:
            data = lazy_json.joined([rows])
        return EmbeddingList(self._model, data, chunks[-1].usage)


def parse(body: bytes, options: ParseOptions) -> ParsedRequest:
    """Raises JobError."""
    request = fields.read(fields.decode(body), EmbeddingRequest, options.ignored_fields)
    inputs = fields.prompts_of(request.input, "input")
    if not 0 < len(inputs) <= MAX_INPUTS:
        raise invalid("input", f"takes between 1 and {MAX_INPUTS} texts")
    starts = range(0, len(inputs), JOB_INPUTS)
    cuts = bool(request.truncate)  # Never unasked, as nothing in a vector shows a cut.
    jobs = [EmbedJob(inputs[at : at + JOB_INPUTS], request.dimensions, at, cuts) for at in starts]
    for job in jobs:
        job.validate()
    return ParsedRequest(
        request.model,
        jobs,
        affinity_key(inputs[0], is_under_way=False),
        EmbeddingWriter(request),
        is_low_priority=request.is_low_priority,
    )


def _with_floats(row: EmbeddingRow) -> EmbeddingRow:
    vector = row.embedding
    assert isinstance(vector, bytes)
    return EmbeddingRow(row.index, list(struct.unpack(f"<{len(vector) // 4}f", vector)))
