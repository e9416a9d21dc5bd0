"""`transformers serve`."""

import json
from typing import Any

from worker.engine.dialects import openai
from worker.engine.dialects.dialect import (
    CompletionRequest,
    Dialect,
    GetJson,
    ServerInfo,
    unsigned,
    without_none,
)


def describe(get: GetJson) -> ServerInfo | None:
    models = openai.models(get)
    if not models or not all(_is_its_entry(model) for model in models):
        return None
    names = [model["id"] for model in models]
    loaded = [model["id"] for model in models if model["status"]["value"] == "loaded"]
    serving = loaded or names  # Unless it is pinned to a model, it lists its whole cache.
    return ServerInfo(model=serving[0] if len(serving) == 1 else None, names=names)


def _is_its_entry(model: dict[str, Any]) -> bool:
    status = model.get("status")
    return isinstance(status, dict) and "value" in status and model.get("owned_by") != "llamacpp"


def body(request: CompletionRequest, prompt: list[int] | str, model: str) -> dict[str, Any]:
    sampling = request.sampling
    config: dict[str, Any] = without_none(
        do_sample=sampling.temperature > 0,
        repetition_penalty=sampling.repetition_penalty,
        # It strips special tokens from the text, so it has to stop at them itself.
        eos_token_id=sorted({*request.eos_ids, *request.stop_tokens}) or None,
        min_new_tokens=sampling.max_new_tokens if request.ignore_eos else None,
    )
    if sampling.temperature > 0:
        config |= {"top_k": sampling.top_k, "typical_p": sampling.typical_p}
    return openai.common_fields(request, prompt, model) | without_none(
        seed=unsigned(sampling.seed), generation_config=json.dumps(config)
    )


DIALECT = Dialect(
    "transformers",
    openai.ROUTE,
    describe,
    body,
    openai.parse,
    # It takes frequency_penalty, but applies it as a repetition penalty.
    lacks=frozenset({"presence_penalty", "frequency_penalty", "logprobs", "response_format"}),
    streams_ids=False,
    shows_special_tokens=False,
    drops_first_space=True,
    queues=True,
)
