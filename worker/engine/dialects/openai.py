"""Any server with OpenAI's /v1/completions. vLLM and `transformers serve` build on this."""

from typing import Any

import msgspec
from msgspec import Struct

from worker.engine import failures
from worker.engine.dialects.dialect import (
    Chunk,
    CompletionRequest,
    Dialect,
    GetJson,
    ServerInfo,
    unless,
    without_none,
)
from worker.protocol import codec
from worker.protocol.to_coordinator import FinishReason, Logprob

ROUTE = "/v1/completions"
_MAX_STOPS = 4
_FINISH_REASONS: dict[str, FinishReason] = {
    "stop": "eos_token",
    "eos": "eos_token",
    "eos_token": "eos_token",
    "stop_sequence": "stop_sequence",
    "length": "length",
    "repetition": "length",  # Cut off by the server; asking again would only repeat more.
}


class _Candidate(Struct):
    token: str
    logprob: float | None = None


class Probability(_Candidate):
    """The newer shape, which llama.cpp uses on all its routes."""

    top_logprobs: list[_Candidate] = []

    def entry(self, alternatives: int) -> Logprob:
        top = [(t.token, _finite(t.logprob)) for t in self.top_logprobs[:alternatives]]
        return Logprob(self.token, _finite(self.logprob), top)


class _Logprobs(Struct):
    content: list[Probability] | None = None
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def entries(self, alternatives: int) -> tuple[Logprob, ...]:
        if self.content:
            return tuple(probability.entry(alternatives) for probability in self.content)
        tops = self.top_logprobs or [None] * len(self.tokens)
        return tuple(
            Logprob(token, _finite(logprob), _ranked(top or {})[:alternatives])
            for token, logprob, top in zip(self.tokens, self.token_logprobs, tops, strict=True)
        )


class _Choice(Struct):
    text: str | None = None
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Usage(Struct):
    completion_tokens: int | None = None


class _OpenAiEvent(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None


_EVENT = msgspec.json.Decoder(_OpenAiEvent)


def _finite(logprob: float | None) -> float:
    return -9999.0 if logprob is None else max(logprob, -9999.0)  # JSON has no infinity.


def _ranked(top: dict[str, float | None]) -> list[tuple[str, float]]:
    return sorted(((token, _finite(p)) for token, p in top.items()), key=lambda pair: -pair[1])


def models(get: GetJson) -> list[dict[str, Any]]:
    listed = get("/v1/models").get("data")
    if not isinstance(listed, list):
        return []
    return [model for model in listed if isinstance(model, dict) and "id" in model]


def describe(get: GetJson) -> ServerInfo | None:
    if "data" not in get("/v1/models"):
        return None
    names = [model["id"] for model in models(get)]
    return ServerInfo(model=names[0] if len(names) == 1 else None, names=names)


def signed(seed: int | None) -> int | None:
    if seed is None:
        return None
    wrapped = (seed + 2**63) % 2**64 - 2**63
    return 2**63 - 1 if wrapped == -1 else wrapped  # -1 would mean a random seed.


def common_fields(
    request: CompletionRequest, prompt: list[int] | str, model: str
) -> dict[str, Any]:
    return {
        "model": model,
        "prompt": prompt,
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": request.sampling.max_new_tokens,
        "temperature": request.sampling.temperature,
        "top_p": request.sampling.top_p,
    }


def body(request: CompletionRequest, prompt: list[int] | str, model: str) -> dict[str, Any]:
    sampling = request.sampling
    return common_fields(request, prompt, model) | without_none(
        seed=signed(sampling.seed),
        presence_penalty=unless(sampling.presence_penalty, 0),
        frequency_penalty=unless(sampling.frequency_penalty, 0),
        logprobs=None if request.top_logprobs is None else max(1, request.top_logprobs),
        stop=list(request.stop_tokens.values())[:_MAX_STOPS] or None,
    )


def parse(data: str, request: CompletionRequest) -> Chunk:
    if data.strip() == "[DONE]":
        return Chunk()
    event = codec.decode(data, _EVENT)
    if event.choices is None and event.usage is None:
        raise failures.from_event(data)
    chunk = Chunk(total_tokens=event.usage.completion_tokens or None if event.usage else None)
    if not event.choices:
        return chunk
    choice = event.choices[0]
    if choice.finish_reason == "content_filter":
        raise failures.ServerError(failures.Kind.REFUSAL, "its content filter ended the answer")
    if choice.finish_reason:
        chunk.finish = _FINISH_REASONS.get(choice.finish_reason)
        if chunk.finish is None:
            raise failures.broken("the server broke off the answer", choice.finish_reason)
    chunk.text, chunk.ids = choice.text or "", choice.token_ids or ()
    chunk.tokens = len(chunk.ids) or int(bool(chunk.text))
    if choice.logprobs and request.top_logprobs is not None:
        chunk.logprobs = choice.logprobs.entries(request.top_logprobs)
    return chunk


DIALECT = Dialect(
    "openai",
    ROUTE,
    describe,
    body,
    parse,
    lacks=frozenset({"top_k", "typical_p", "repetition_penalty", "response_format"}),
    streams_ids=False,
    shows_special_tokens=False,
    may_ignore_stop_tokens=True,
)
