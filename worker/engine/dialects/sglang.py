"""SGLang, which takes the requests that vLLM does."""

import dataclasses

from worker.engine import failures
from worker.engine.dialects import openai, rerank, vllm
from worker.engine.dialects.dialect import (
    Ask,
    ChatRoute,
    CompletionRequest,
    Dialect,
    Inquiry,
    Json,
    ServerInfo,
    first_positive,
    tokens_left,
)
from worker.protocol.fingerprint import Fingerprint
from worker.protocol.job import EmbedJob, GenerateJob
from worker.protocol.limits import Limit

_DRAFT_TOKENS = 64  # Speculative decoding reserves a few, which count as input.


def describe(server: Inquiry) -> ServerInfo | None:
    models = openai.models(server)
    if not models or models[0].get("owned_by") != "sglang":
        return None
    names = [model["id"] for model in models]
    about = server.get("/model_info") or server.get("/get_model_info")
    state = server.get("/server_info") or server.get("/get_server_info")
    # Its cache may hold less than the model's context. That bounds prompt and answer together.
    lengths = (models[0].get("max_model_len"), state.get("max_req_input_len"))
    total = min(filter(None, map(first_positive, lengths)), default=None)
    ranks = state.get("internal_states") or ()
    slots = sum(rank.get("effective_max_running_requests_per_dp") or 0 for rank in ranks)
    name = server.choose(names)
    adapter = next((model for model in models[1:] if model["id"] == name), None)
    source = adapter.get("root") if adapter else about.get("model_path")
    return ServerInfo(
        model=about.get("model_path") or names[0],
        names=names,
        name=name,
        weights=source or (adapter or models[0])["id"],
        is_adapter=adapter is not None,
        fingerprint=Fingerprint(hub_name=source or ""),
        limit=Limit(total) if total else None,
        slots=slots or None,
        has_chat_defaults=state.get("sampling_defaults") == "model",
        cuts_prompts=bool(state.get("allow_auto_truncate")),
        lacks=frozenset(() if state.get("enable_deterministic_inference") else {"seed"}),
        has_vision=about.get("has_image_understanding"),
        embeds=not about["is_generation"] if "is_generation" in about else None,
    )


def _addressed(model: str, info: ServerInfo) -> str:
    """It lists adapters after their base, but answers an adapter's bare name with the base."""
    return f"{info.names[0]}:{model}" if model in info.names[1:] else model


def body(request: CompletionRequest, model: str, info: ServerInfo) -> Json:
    max_tokens = tokens_left(request, info, _DRAFT_TOKENS)
    fields = vllm.completion_fields(request, _addressed(model, info)) | {"max_tokens": max_tokens}
    if info.has_chat_defaults:
        fields = request.chat_defaults | fields
    if "min_tokens" in fields:
        fields["min_tokens"] = min(fields["min_tokens"], max_tokens)
    if request.echo and not request.top_logprobs:  # With 0, it leaves the prompt's out.
        fields["logprobs"] = 1
    return fields


def chat_body(job: GenerateJob, model: str, info: ServerInfo) -> Json:
    return vllm.chat_body(job, _addressed(model, info), info)


def embedding_body(embedding: EmbedJob, model: str, info: ServerInfo) -> Json:
    return openai.embedding_body(embedding, _addressed(model, info), info)


def _decode(ask: Ask, ids: list[int]) -> str:
    return str(ask("/detokenize", {"tokens": ids, "skip_special_tokens": False})["text"])


def correct_error(error: failures.ServerError, has_begun: bool) -> failures.ServerError:
    """It labels any exception in mid-stream 400, though it had accepted the request."""
    if has_begun and error.kind is failures.Kind.REFUSAL:
        error.kind = failures.Kind.TRANSIENT
    return error


_LACKS = frozenset({"typical_p"})

DIALECT = Dialect(
    "sglang",
    openai.ROUTE,
    describe,
    body,
    openai.parse,
    lacks=_LACKS,
    streams_ids=False,  # Only its latest releases do.
    shows_special_tokens=True,
    chat=ChatRoute(openai.CHAT_ROUTE, chat_body, openai.parse, _LACKS),
    embeddings=dataclasses.replace(vllm.EMBEDDINGS, body=embedding_body),
    rerank=rerank.ROUTE,
    health_seconds=25,  # Its health route waits up to 20 s for a token.
    tokenizer=dataclasses.replace(vllm.TOKENIZER, decode=_decode),
    tokenize=vllm.tokenize,
    correct_error=correct_error,
    takes_cache_salt=True,
    may_ignore_cache_salt=True,  # Some releases accept it, and never hand it to their cache.
    usual_slots=32,
    queues=True,
)
