"""Text Generation Inference, and the servers that imitate it."""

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
    first_positive,
    unless,
    unsigned,
    without_none,
)
from worker.protocol import codec
from worker.protocol.limits import Limit
from worker.protocol.to_coordinator import FinishReason, Logprob


class _Token(Struct):
    text: str
    id: int | None = None
    logprob: float | None = None
    special: bool = False


class _Details(Struct):
    finish_reason: FinishReason


class _TgiEvent(Struct):
    token: _Token | None = None
    top_tokens: list[_Token] | None = None
    details: _Details | None = None
    error: Any = None


_EVENT = msgspec.json.Decoder(_TgiEvent)


def describe(get: GetJson) -> ServerInfo | None:
    info = get("/info")
    if not info.keys() & {"max_total_tokens", "max_concurrent_requests", "model_id"}:
        return None
    total = first_positive(info.get("max_total_tokens"))
    max_input = first_positive(info.get("max_input_tokens"), info.get("max_input_length"))
    if total and max_input and max_input >= total - 1:
        max_input = None  # TGI's default, which would leave one token for the answer.
    return ServerInfo(
        model=info.get("model_id"),
        limit=Limit(total, max_input) if total else None,
        slots=first_positive(info.get("max_concurrent_requests")),
        version=f"{info.get('version', '')} {info.get('model_sha') or ''}".strip(),
    )


def body(request: CompletionRequest, prompt: list[int] | str, model: str) -> dict[str, Any]:
    sampling = request.sampling
    schema = request.json_schema
    parameters = without_none(
        max_new_tokens=sampling.max_new_tokens,
        do_sample=sampling.temperature > 0,
        temperature=sampling.temperature or None,
        top_k=sampling.top_k or None,
        top_p=unless(sampling.top_p, 1),
        typical_p=unless(sampling.typical_p, 1),
        repetition_penalty=unless(sampling.repetition_penalty, 1),
        frequency_penalty=unless(sampling.frequency_penalty, 0),
        seed=unsigned(sampling.seed),
        top_n_tokens=request.top_logprobs or None,
        grammar=None if schema is None else {"type": "json", "value": schema},
        details=True,
    )
    return {"inputs": prompt, "parameters": parameters}


def parse(data: str, request: CompletionRequest) -> Chunk:
    event = codec.decode(data, _EVENT)
    if event.error is not None:
        raise failures.from_event(data)
    finish = event.details.finish_reason if event.details else None
    if (token := event.token) is None:
        if finish is None:
            raise ValueError("neither a token nor an end")
        return Chunk(finish=finish)
    text = "" if token.special and token.text not in request.visible_tokens else token.text
    chunk = Chunk(text, () if token.id is None else (token.id,), 1, token.logprob, (), finish)
    if request.top_logprobs is not None and token.logprob is not None:
        top = [(t.text, t.logprob) for t in event.top_tokens or () if t.logprob is not None]
        chunk.logprobs = (Logprob(token.text, token.logprob, top[: request.top_logprobs]),)
    return chunk


DIALECT = Dialect(
    "tgi",
    "/generate_stream",
    describe,
    body,
    parse,
    lacks=frozenset({"presence_penalty"}),
    streams_ids=True,
    shows_special_tokens=True,
    decodes_tokens_alone=True,
)
