"""/v1/rerank, which llama.cpp, vLLM and SGLang all have."""

import math

import msgspec
from msgspec import Struct

from worker.engine.dialects.dialect import Json, RerankRoute, Scores, ServerInfo
from worker.protocol import codec
from worker.protocol.job import RerankJob


class _Usage(Struct):
    prompt_tokens: int | None = None
    total_tokens: int | None = None


class _Result(Struct):
    index: int
    relevance_score: float | None  # JSON has no NaN.


class _Reply(Struct):
    results: list[_Result]
    usage: _Usage | None = None


class _SglangResult(Struct):
    index: int
    score: float | None
    meta_info: _Usage | None = None


_REPLY: msgspec.json.Decoder[_Reply | list[_SglangResult]]
_REPLY = msgspec.json.Decoder(_Reply | list[_SglangResult])


def body(job: RerankJob, model: str, info: ServerInfo) -> Json:
    return {"model": model, "query": job.query, "documents": job.documents}


def parse(data: str) -> Scores:
    reply = codec.decode(data, _REPLY)
    if isinstance(reply, list):
        results = [_Result(each.index, each.score) for each in reply]
        usages = [each.meta_info for each in reply]
    else:
        results, usages = reply.results, [reply.usage]
    results.sort(key=lambda result: result.index)
    if [result.index for result in results] != list(range(len(results))):
        raise ValueError("a document is missing, or has two scores")
    scores = [math.nan if r.relevance_score is None else r.relevance_score for r in results]
    tokens = sum(usage.prompt_tokens or usage.total_tokens or 0 for usage in usages if usage)
    return Scores(scores, tokens or None)


ROUTE = RerankRoute("/v1/rerank", body, parse)
# llama.cpp's rerankers also answer /v1/embeddings, with vectors that mean nothing.
LLAMA_CPP_ROUTE = RerankRoute("/v1/rerank", body, parse, excludes_embedding=True)
