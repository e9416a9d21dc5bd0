"""Text Generation Inference, and the servers that imitate it."""

import json
from typing import Any

import msgspec
from msgspec import Struct

from worker.engine import failures
from worker.engine.dialects import openai
from worker.engine.dialects.dialect import (
    ChatRoute,
    Chunk,
    CompletionRequest,
    Dialect,
    Inquiry,
    Json,
    ServerInfo,
    first_positive,
    tokens_left,
    unless,
    unsigned,
    without_none,
)
from worker.protocol import codec
from worker.protocol.fingerprint import Fingerprint
from worker.protocol.job import GenerateJob, JobError, decline
from worker.protocol.limits import Limit
from worker.protocol.to_coordinator import FinishReason, Logprob
from worker.text.prompt.markers import without_image_links

_TOKENS_PER_BROKEN_LINK = 5
_LEG_TOKENS = 1024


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


def describe(server: Inquiry) -> ServerInfo | None:
    info = server.get("/info")
    if not info.keys() & {"max_total_tokens", "max_concurrent_requests", "model_id"}:
        return None
    total = first_positive(info.get("max_total_tokens"))
    max_input = first_positive(info.get("max_input_tokens"), info.get("max_input_length"))
    if total and max_input and max_input >= total - 1:
        max_input = None  # TGI's default, which would leave one token for the answer.
    return ServerInfo(
        model=info.get("model_id"),
        weights=" ".join(filter(None, [info.get("model_id"), info.get("model_sha")])) or None,
        fingerprint=Fingerprint(hub_name=info.get("model_id") or ""),
        limit=Limit(total, max_input) if total else None,
        slots=first_positive(info.get("max_concurrent_requests")),
        version=f"{info.get('version', '')} {info.get('model_sha') or ''}".strip(),
        # Some models with vision are tagged as text-generation, so no tag says that it has none.
        has_vision=str(info.get("model_pipeline_tag")).startswith("image-") or None,
    )


def _without_links(text: str, info: ServerInfo) -> str:
    return text if info.has_vision is False else without_image_links(text)


def body(request: CompletionRequest, model: str, info: ServerInfo) -> Json:
    sampling = request.sampling
    schema = request.json_schema
    text = _without_links(request.text, info.with_vision(request.has_vision))
    added_tokens = (len(text) - len(request.text)) * _TOKENS_PER_BROKEN_LINK
    parameters = without_none(
        max_new_tokens=tokens_left(request, info, added_tokens),
        do_sample=not sampling.is_greedy,  # Its chat route's default. This route's is greedy.
        temperature=sampling.temperature or None,
        top_k=sampling.top_k or None,
        top_p=unless(sampling.top_p, 1),
        typical_p=unless(sampling.typical_p, 1),
        repetition_penalty=unless(sampling.repetition_penalty, 1),
        seed=unsigned(sampling.seed),
        top_n_tokens=request.top_logprobs or None,
        grammar=None if schema is None else {"type": "json", "value": schema},
        details=True,
    )
    return {"inputs": text, "parameters": parameters}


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


def chat_body(job: GenerateJob, model: str, info: ServerInfo) -> Json:
    sampling, schema = job.sampling, job.json_schema
    conversation = json.loads(_without_links(json.dumps(openai.conversation(job)), info))
    # Any other name would be taken for an adapter's.
    fields = openai.common_fields(sampling, "tgi") | conversation
    fields |= {"top_p": unless(sampling.top_p, 1), "seed": unsigned(sampling.seed)}
    if schema is not None:
        fields["response_format"] = {"type": "json", "value": schema}
    if schema is not None or "tools" in fields:  # Its tools are a grammar too.
        fields["max_tokens"] = min(sampling.max_new_tokens or _LEG_TOKENS, _LEG_TOKENS)
    return without_none(**fields)


def schema_problem(schema: Json) -> str | None:
    return None if "properties" in schema else "takes only schemas with top-level properties"


def correct_error(error: failures.ServerError, has_begun: bool) -> failures.ServerError | JobError:
    """Only its refusal tells how many alternatives it was started with."""
    if error.kind is failures.Kind.REFUSAL and "top_n_tokens" in str(error):
        return decline("top_logprobs", f"is more than this tgi server gives: {error}")
    return error


# It divides frequency_penalty by the sequence's length, which leaves almost nothing of it.
_LACKS = frozenset(
    {"presence_penalty", "frequency_penalty", "min_p", "min_tokens", "ignore_eos", "logit_bias"}
)
_CHAT_LACKS = _LACKS | {"top_k", "typical_p", "repetition_penalty"}
_CHAT_LACKS |= {"template_kwargs", "reasoning_effort", "schema_beside_tools"}

DIALECT = Dialect(
    "tgi",
    "/generate_stream",
    describe,
    body,
    parse,
    lacks=_LACKS | {"prompt_ids", "echo"},
    streams_ids=True,
    shows_special_tokens=True,
    chat=ChatRoute(openai.CHAT_ROUTE, chat_body, openai.parse, _CHAT_LACKS),
    schema_problem=schema_problem,
    correct_error=correct_error,
    grammar_restarts_after=_LEG_TOKENS,
    decodes_tokens_alone=True,
)
