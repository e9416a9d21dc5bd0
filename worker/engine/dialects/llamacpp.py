"""llama.cpp's server, by its native route, which streams token ids."""

import dataclasses
import itertools
from collections.abc import Sequence
from urllib.parse import quote

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from worker.engine import failures
from worker.engine.dialects import openai, rerank
from worker.engine.dialects.dialect import (
    SAMPLE_TEXT,
    Ask,
    ChatRoute,
    Chunk,
    CompletionRequest,
    Dialect,
    Inquiry,
    Json,
    ServerInfo,
    TokenizerRoutes,
    first_positive,
    limit_of,
    penalty_window,
    refusals_matching,
    seed_of_32_bits,
    without_none,
)
from worker.protocol import codec
from worker.protocol.job import GenerateJob, Sampling
from worker.protocol.to_coordinator import FinishReason

# It answers these with 500, though they are the request's fault.
_REFUSALS = "too large to process|image input is not supported|Jinja Exception"
# The order of transformers and TGI. llama.cpp's own applies the temperature last.
_SAMPLERS = ["penalties", "temperature", "top_k", "top_p", "min_p", "typ_p"]
_FINISH_REASONS: dict[str | None, FinishReason] = {
    "eos": "eos_token",
    "word": "stop_sequence",
    "limit": "length",
}


class _Timings(Struct):
    cache_n: int | None = None


class _LlamaCppEvent(Struct):
    content: str | None = None
    tokens: list[int] = []
    tokens_predicted: int | None = None
    completion_probabilities: list[openai.Probability] | None = None
    stop: bool = False
    stop_type: str | None = None
    timings: _Timings | None = None
    prompt_progress: Json | None = None


_EVENT = msgspec.json.Decoder(_LlamaCppEvent)


def describe(server: Inquiry) -> ServerInfo | None:
    props = server.get("/props")
    if not props.keys() & {"total_slots", "default_generation_settings"}:
        return None
    models = openai.models(server)
    if props.get("role") != "router":
        return _about_model(props, (models[0].get("meta") or {}) if models else {})
    names = [model["id"] for model in models]
    if not (name := server.choose(names)):
        return ServerInfo(names=names)
    if not server.may_load:
        return _about_cold_model(names, name, _status(server, name).get("args") or [])
    if name == server.known.name and _is_best_left_alone(server, name):
        return server.known
    if not (props := server.get(f"/props?model={quote(name)}", loads_model=True)):
        raise failures.broken(f"it has no model {name}: set SERVED_MODEL_NAME to one of {names}")
    launch = _status(server, name).get("args") or ()
    # Only a loaded model has `meta`, so it takes a newer list than the one above.
    listed = server.get("/models").get("data") or []
    meta = next((model.get("meta") for model in listed if model["id"] == name), None) or {}
    info = _about_model(props, meta | {"size": None})
    return _with_task(dataclasses.replace(info, names=names, name=name, launch=launch), launch)


def _about_cold_model(names: list[str], name: str, launch: list[str]) -> ServerInfo:
    """What the command line with which a router would start it shows."""
    length = dict(itertools.pairwise(launch)).get("--ctx-size", "")
    limit = limit_of(int(length)) if length.isdigit() else None
    return _with_task(ServerInfo(names=names, name=name, is_cold=True, limit=limit), launch)


def _with_task(info: ServerInfo, launch: Sequence[str]) -> ServerInfo:
    """Only its command line tells an embedder that can also generate from a model that chats."""
    pools_by_rank = ("--pooling", "rank") in itertools.pairwise(launch)
    reranks = pools_by_rank or bool({"--reranking", "--rerank"} & {*launch})
    embeds = bool({"--embeddings", "--embedding"} & {*launch}) and not reranks
    return dataclasses.replace(info, embeds=embeds or None, reranks=reranks or None)


def _status(server: Inquiry, name: str | None) -> Json:
    """What a router knows about a model without asking it."""
    ours = next((model for model in openai.models(server) if model["id"] == name), {})
    return ours.get("status") or {}


def _is_best_left_alone(server: Inquiry, name: str | None) -> bool:
    """Whether the model is known already, and is either resting or still the same process.

    A question would load a resting model again. A router also counts each one as a use, and so
    would always unload other people's models before ours.
    """
    known, status = server.known, _status(server, name)
    is_resting = status.get("value") in ("unloaded", "sleeping")
    is_same = known.launch and status.get("args") == known.launch
    return bool(
        known.weights and (is_resting or is_same or server.get("/props").get("is_sleeping"))
    )


def _about_model(props: Json, meta: Json) -> ServerInfo:
    size, end = meta.get("size"), props.get("eos_token")
    settings = props.get("default_generation_settings") or {}
    file = props.get("model_path") or props.get("model_alias")
    ignores_tools = (props.get("chat_template_caps") or {}).get("supports_tools") is False
    return ServerInfo(
        model=props.get("model_alias") or file,
        weights=f"{file}, {size} bytes" if size else file,
        fingerprint=replace(openai.fingerprint_in(meta), end_tokens=(end,) if end else ()),
        limit=limit_of(settings.get("n_ctx"), props.get("n_ctx")),
        slots=first_positive(props.get("total_slots")),
        version=f"{props.get('build_info', '')} {props.get('model_path', '')}".strip(),
        has_vision=(props.get("modalities") or {}).get("vision"),
        chat_lacks=frozenset({"tools"} if ignores_tools else ()),
    )


def tokenize(server: Inquiry, info: ServerInfo) -> object:
    if _is_best_left_alone(server, info.name):
        return server.known.sample_ids
    question = without_none(content=SAMPLE_TEXT, model=info.name)
    return server.post("/tokenize", question).get("tokens")


def _encode(ask: Ask, text: str, is_prompt: bool) -> list[int]:
    return list(ask("/tokenize", {"content": text, "add_special": is_prompt})["tokens"])


def _decode(ask: Ask, ids: list[int]) -> str:
    return str(ask("/detokenize", {"tokens": ids})["content"])


def _render(ask: Ask, chat: Json) -> list[int]:
    return _encode(ask, ask("/apply-template", chat)["prompt"], True)


def _sampling_fields(sampling: Sampling, model: str, info: ServerInfo) -> Json:
    # Only a request that leaves nothing to the server, as Open-Assistant's do, gets our order.
    chosen = (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
    leaves_nothing = None not in (*chosen, sampling.typical_p)
    return without_none(
        model=model,  # Only a router reads it.
        stream=True,
        return_progress=True,
        samplers=_SAMPLERS if leaves_nothing else None,
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        typical_p=sampling.typical_p,
        repeat_penalty=sampling.repetition_penalty,
        repeat_last_n=penalty_window(sampling, info),
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        logit_bias=list(sampling.logit_bias.items()) or None,
        seed=seed_of_32_bits(sampling.seed),
        ignore_eos=sampling.ignore_eos or None,
    )


def body(request: CompletionRequest, model: str, info: ServerInfo) -> Json:
    return _sampling_fields(request.sampling, model, info) | without_none(
        prompt=request.ids or request.text,
        n_predict=request.sampling.max_new_tokens,
        n_probs=None if request.top_logprobs is None else max(1, request.top_logprobs),
        json_schema=request.json_schema,
        return_tokens=True,
        preserved_tokens=list(request.visible_tokens),
    )


def parse(data: str, request: CompletionRequest) -> Chunk:
    event = codec.decode(data, _EVENT)
    if event.content is None:
        raise failures.from_event(data)
    if event.prompt_progress and not (event.content or event.stop):  # Its counts are false.
        return Chunk(is_reading=True)
    tokens = len(event.tokens) or int(bool(event.content))
    chunk = Chunk(event.content, event.tokens, tokens, total_tokens=event.tokens_predicted)
    if event.stop:
        chunk.finish = _FINISH_REASONS.get(event.stop_type)
        chunk.cached_tokens = event.timings.cache_n if event.timings else None
    elif event.completion_probabilities and request.top_logprobs is not None:
        alternatives = request.top_logprobs
        chunk.logprobs = tuple(p.entry(alternatives) for p in event.completion_probabilities)
    return chunk


def chat_body(job: GenerateJob, model: str, info: ServerInfo) -> Json:
    fields = openai.common_fields(job.sampling, model) | _sampling_fields(job.sampling, model, info)
    fields |= openai.conversation(job) | openai.template_variables(job) | openai.prefill_fields(job)
    if job.tool_name:  # It takes a named choice for "auto".
        named = [tool for tool in job.tools if tool["function"]["name"] == job.tool_name]
        fields |= {"tools": named, "tool_choice": "required"}
    return fields


DIALECT = Dialect(
    "llamacpp",
    "/completion",
    describe,
    body,
    parse,
    lacks=frozenset({"min_tokens", "echo"}),
    streams_ids=True,
    shows_special_tokens=True,
    chat=ChatRoute(
        openai.CHAT_ROUTE,
        chat_body,
        openai.parse,
        frozenset({"min_tokens"}),
        keeps_trailing_space=True,
    ),
    embeddings=openai.EMBEDDINGS,
    rerank=rerank.LLAMA_CPP_ROUTE,
    tokenizer=TokenizerRoutes(_encode, _decode, _render),
    tokenize=tokenize,
    correct_error=refusals_matching(_REFUSALS),
    keeps_connections=False,  # It promises to, then closes each after a stream.
    queues=True,
)
