"""vLLM."""

import dataclasses
from collections.abc import Callable, Sequence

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
    limit_of,
    without_none,
)
from worker.protocol.fingerprint import Fingerprint
from worker.protocol.job import GenerateJob, Sampling
from worker.protocol.to_coordinator import Logprob

_BY_ID = "token_id:"
_SHAPE_THE_PROMPT = (
    *("messages", "tools", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message"),
)


def describe(server: Inquiry) -> ServerInfo | None:
    models = openai.models(server)
    base = models[0] if models else {}  # LoRA adapters follow it.
    owner = base.get("owned_by")
    if owner != "vllm" and (owner == "sglang" or "max_model_len" not in base):
        return None
    names = [model["id"] for model in models]
    name = server.choose(names)
    ours = next((model for model in models if model["id"] == name), base)
    return ServerInfo(
        model=base.get("root") or base["id"],
        names=names,
        name=name,
        weights=ours.get("root") or ours["id"],
        is_adapter=ours.get("root") != base.get("root"),
        fingerprint=Fingerprint(hub_name=ours.get("root") or ""),
        limit=limit_of(base.get("max_model_len")),
        version=str(server.get("/version").get("version", "")),
    )


def sampling_fields(sampling: Sampling, model: str) -> Json:
    return openai.standard_fields(sampling, model) | without_none(
        top_k=-1 if sampling.top_k == 0 else sampling.top_k,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        min_tokens=sampling.min_tokens or None,
        ignore_eos=sampling.ignore_eos or None,
    )


def completion_fields(request: CompletionRequest, model: str) -> Json:
    return sampling_fields(request.sampling, model) | without_none(
        prompt=request.ids or request.text,
        max_tokens=request.sampling.max_new_tokens,
        logprobs=request.top_logprobs,
        echo=request.echo or None,
        cache_salt=request.cache_salt,
        response_format=openai.response_format(request.json_schema),
        return_token_ids=True,
        skip_special_tokens=False,
    )


def body(request: CompletionRequest, model: str, info: ServerInfo) -> Json:
    # Alternatives are keyed by their text, so those that are parts of a character would collide.
    by_id = bool(request.top_logprobs and request.ids and request.decode)
    return completion_fields(request, model) | without_none(
        spaces_between_special_tokens=False, return_tokens_as_token_ids=by_id or None
    )


def parse(data: str, request: CompletionRequest) -> Chunk:
    chunk = openai.parse(data, request)
    if chunk.logprobs and request.decode:
        # A token that ends a character is known by the whole character, as it is without ids.
        text = chunk.text if len(chunk.logprobs) == 1 else None
        chunk.logprobs = tuple(_spelled(entry, request.decode, text) for entry in chunk.logprobs)
    return chunk


def _spelled(entry: Logprob, decode: Callable[[Sequence[int]], str], text: str | None) -> Logprob:
    def spell(token: str) -> str:
        if not token.startswith(_BY_ID):
            return token
        spelled = decode([int(token.removeprefix(_BY_ID))])
        is_chosen_part = token == entry.token and "\ufffd" in spelled
        return text if is_chosen_part and text is not None else spelled

    return Logprob(spell(entry.token), entry.logprob, [(spell(t), p) for t, p in entry.top])


def chat_body(job: GenerateJob, model: str, info: ServerInfo) -> Json:
    # With usage in every event, an answer that the worker cuts short still has its counts.
    usage = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    fields = sampling_fields(job.sampling, model) | usage
    fields |= without_none(cache_salt=job.dispatch.cache_salt) | openai.prefill_fields(job)
    return fields | openai.conversation(job) | openai.template_variables(job)


def tokenize(server: Inquiry, info: ServerInfo) -> object:
    question = {"prompt": SAMPLE_TEXT, "add_special_tokens": False}
    return server.post("/tokenize", question).get("tokens")


def _encode(ask: Ask, text: str, is_prompt: bool) -> list[int]:
    return list(ask("/tokenize", {"prompt": text, "add_special_tokens": is_prompt})["tokens"])


def _decode(ask: Ask, ids: list[int]) -> str:
    return str(ask("/detokenize", {"tokens": ids})["prompt"])


def _render(ask: Ask, chat: Json) -> list[int]:
    question = {name: chat[name] for name in _SHAPE_THE_PROMPT if name in chat}
    return list(ask("/tokenize", question)["tokens"])


_LACKS = frozenset({"typical_p"})
TOKENIZER = TokenizerRoutes(_encode, _decode, _render)
EMBEDDINGS = dataclasses.replace(openai.EMBEDDINGS, excludes_generation=True)

DIALECT = Dialect(
    "vllm",
    openai.ROUTE,
    describe,
    body,
    parse,
    lacks=_LACKS,
    streams_ids=True,
    shows_special_tokens=True,
    chat=ChatRoute(openai.CHAT_ROUTE, chat_body, openai.parse, _LACKS, refuses_unseen_images=True),
    embeddings=EMBEDDINGS,
    rerank=rerank.ROUTE,
    tokenizer=TOKENIZER,
    tokenize=tokenize,
    takes_cache_salt=True,
    usual_slots=32,
    queues=True,
)
