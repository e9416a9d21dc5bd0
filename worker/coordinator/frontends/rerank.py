"""Reranking, in the shape that vLLM, llama.cpp, Jina and Cohere share."""

from functools import partial
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from worker.coordinator.frontends import fields
from worker.coordinator.frontends.blocks import new_id
from worker.coordinator.frontends.common_fields import RequestFields
from worker.coordinator.frontends.embeddings import MAX_INPUTS, EmbeddingUsage, Truncate
from worker.coordinator.frontends.fields import Checked, NonNegative, note
from worker.coordinator.frontends.frontend import (
    OneEventWriter,
    ParsedRequest,
    ParseOptions,
    affinity_key,
)
from worker.coordinator.service import Finished
from worker.protocol.job import RerankJob


class Document(Checked):
    text: Annotated[str, note("The document's text.")]


class RerankRequest(RequestFields, kw_only=True):
    query: Annotated[str, note("What the documents should answer.")]
    documents: Annotated[
        list[str | Document], Meta(max_length=MAX_INPUTS), note("The texts to rank.")
    ]
    top_n: Annotated[NonNegative, note("Return only the best so many. 0 returns all.")] = 0
    return_documents: Annotated[bool, note("Repeat each text in its result.")] = True
    truncate: Truncate = None


class RerankResult(Struct):
    index: Annotated[int, note("The document's place in the request.")]
    relevance_score: Annotated[float, note("Higher is better. The scale is the server's own.")]
    document: Annotated[Document | UnsetType, note("Unless `return_documents` is false.")] = UNSET


class Ranking(Struct):
    id: str
    model: str
    results: Annotated[list[RerankResult], note("The best first.")]
    usage: EmbeddingUsage | None


def parse(body: bytes, options: ParseOptions) -> ParsedRequest:
    """Raises JobError."""
    request = fields.read(fields.decode(body), RerankRequest, options.ignored_fields)
    texts = [each if isinstance(each, str) else each.text for each in request.documents]
    job = RerankJob(request.query, texts, bool(request.truncate))
    job.validate()
    return ParsedRequest(
        request.model,
        [job],
        affinity_key(request.query, is_under_way=False),
        OneEventWriter(Finished, partial(_ranking, request, texts)),
        is_low_priority=request.is_low_priority,
    )


def _ranking(request: RerankRequest, texts: list[str], finished: Finished) -> Ranking:
    results = [RerankResult(*scored) for scored in enumerate(finished.scores or [])]
    results.sort(key=lambda result: -result.relevance_score)
    results = results[: request.top_n or None]
    if request.return_documents:
        for result in results:
            result.document = Document(texts[result.index])
    return Ranking(new_id("rerank"), request.model, results, EmbeddingUsage.of(finished.usage))
