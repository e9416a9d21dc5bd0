"""vLLM."""

from typing import Any

from worker.engine.dialects import openai
from worker.engine.dialects.dialect import (
    CompletionRequest,
    Dialect,
    GetJson,
    PostJson,
    ServerInfo,
    first_positive,
    without_none,
)
from worker.protocol.limits import Limit


def describe(get: GetJson) -> ServerInfo | None:
    models = openai.models(get)
    base = models[0] if models else {}  # LoRA adapters follow it.
    owner = base.get("owned_by")
    if owner != "vllm" and (owner == "sglang" or "max_model_len" not in base):
        return None
    total = first_positive(base.get("max_model_len"))
    return ServerInfo(
        model=base.get("root") or base["id"],
        names=[model["id"] for model in models],
        limit=Limit(total) if total else None,
        version=str(get("/version").get("version", "")),
    )


def body(request: CompletionRequest, prompt: list[int] | str, model: str) -> dict[str, Any]:
    sampling = request.sampling
    response_format = None
    if request.json_schema is not None:
        schema = {"name": "answer", "schema": request.json_schema}
        response_format = {"type": "json_schema", "json_schema": schema}
    # Neutral values are sent too: vLLM fills gaps from the model's generation_config.json.
    return openai.common_fields(request, prompt, model) | without_none(
        top_k=sampling.top_k or -1,
        min_p=0,
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        seed=openai.signed(sampling.seed),
        logprobs=request.top_logprobs,
        response_format=response_format,
        return_token_ids=True,
        skip_special_tokens=False,
        spaces_between_special_tokens=False,
        ignore_eos=request.ignore_eos or None,
    )


def tokenize(post: PostJson, text: str) -> object:
    return post("/tokenize", {"prompt": text, "add_special_tokens": False}).get("tokens")


DIALECT = Dialect(
    "vllm",
    openai.ROUTE,
    describe,
    body,
    openai.parse,
    lacks=frozenset({"typical_p"}),
    tokenize=tokenize,
    always_batches=True,
    streams_ids=True,
    shows_special_tokens=True,
    queues=True,
)
