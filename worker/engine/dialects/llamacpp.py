"""llama.cpp's server, by its native route, which streams token ids."""

from typing import Any

import msgspec
from msgspec import Struct

from worker.engine import failures
from worker.engine.dialects import openai
from worker.engine.dialects.dialect import (
    Chunk,
    CompletionRequest,
    Dialect,
    GetJson,
    ServerInfo,
    first_positive,
    without_none,
)
from worker.protocol import codec
from worker.protocol.limits import Limit
from worker.protocol.to_coordinator import FinishReason

_RANDOM_SEED = 2**32 - 1
# The order of transformers and TGI. llama.cpp's own applies the temperature last.
_SAMPLERS = ["penalties", "temperature", "top_k", "top_p", "typ_p"]
_FINISH_REASONS: dict[str | None, FinishReason] = {
    "eos": "eos_token",
    "word": "stop_sequence",
    "limit": "length",
}


class _LlamaCppEvent(Struct):
    content: str | None = None
    tokens: list[int] = []
    tokens_predicted: int | None = None
    completion_probabilities: list[openai.Probability] | None = None
    stop: bool = False
    stop_type: str | None = None


_EVENT = msgspec.json.Decoder(_LlamaCppEvent)


def describe(get: GetJson) -> ServerInfo | None:
    props = get("/props")
    if not props.keys() & {"total_slots", "default_generation_settings"}:
        return None
    settings = props.get("default_generation_settings") or {}
    total = first_positive(settings.get("n_ctx"), props.get("n_ctx"))
    return ServerInfo(
        model=props.get("model_alias") or props.get("model_path"),
        limit=Limit(total) if total else None,
        slots=first_positive(props.get("total_slots")),
        version=f"{props.get('build_info', '')} {props.get('model_path', '')}".strip(),
    )


def _seed(seed: int | None) -> int:
    return _RANDOM_SEED if seed is None else seed % 2**32 % _RANDOM_SEED


def body(request: CompletionRequest, prompt: list[int] | str, model: str) -> dict[str, Any]:
    sampling = request.sampling
    return without_none(
        prompt=prompt,
        stream=True,
        n_predict=sampling.max_new_tokens,
        samplers=_SAMPLERS,
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=0,
        typical_p=sampling.typical_p,
        repeat_penalty=sampling.repetition_penalty,
        repeat_last_n=-1,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        seed=_seed(sampling.seed),
        n_probs=None if request.top_logprobs is None else max(1, request.top_logprobs),
        json_schema=request.json_schema,
        return_tokens=True,
        preserved_tokens=list(request.visible_tokens),
        cache_prompt=True,
        ignore_eos=request.ignore_eos or None,
    )


def parse(data: str, request: CompletionRequest) -> Chunk:
    event = codec.decode(data, _EVENT)
    if event.content is None:
        raise failures.from_event(data)
    tokens = len(event.tokens) or int(bool(event.content))
    chunk = Chunk(event.content, event.tokens, tokens, total_tokens=event.tokens_predicted)
    if event.stop:
        chunk.finish = _FINISH_REASONS.get(event.stop_type)
    elif event.completion_probabilities and request.top_logprobs is not None:
        alternatives = request.top_logprobs
        chunk.logprobs = tuple(p.entry(alternatives) for p in event.completion_probabilities)
    return chunk


DIALECT = Dialect(
    "llamacpp",
    "/completion",
    describe,
    body,
    parse,
    lacks=frozenset(),
    tokenize=lambda post, text: post("/tokenize", {"content": text}).get("tokens"),
    streams_ids=True,
    shows_special_tokens=True,
    keeps_connections=False,  # It promises to, then closes each after a stream.
    queues=True,
)
