"""`transformers serve`."""

import json

from worker.engine.dialects import openai
from worker.engine.dialects.dialect import (
    ChatRoute,
    CompletionRequest,
    Dialect,
    Inquiry,
    Json,
    ServerInfo,
    unsigned,
    without_none,
)
from worker.protocol.fingerprint import Fingerprint
from worker.protocol.job import GenerateJob, Sampling


def describe(server: Inquiry) -> ServerInfo | None:
    models = openai.models(server)
    if not models or not all(_is_its_entry(model) for model in models):
        return None
    names = [model["id"] for model in models]
    loaded = [model["id"] for model in models if model["status"]["value"] == "loaded"]
    serving = loaded or names  # Unless it is pinned to a model, it lists its whole cache.
    model, name = serving[0] if len(serving) == 1 else None, server.choose(names)
    # It loads whatever a request names.
    return ServerInfo(model, names, name, fingerprint=Fingerprint(hub_name=name or ""))


def _is_its_entry(model: Json) -> bool:
    status = model.get("status")
    return isinstance(status, dict) and "value" in status and model.get("owned_by") != "llamacpp"


def _fields(sampling: Sampling, model: str, **more_config: object) -> Json:
    cut_offs = without_none(
        top_k=sampling.top_k, typical_p=sampling.typical_p, min_p=sampling.min_p
    )
    config = cut_offs | without_none(
        repetition_penalty=sampling.repetition_penalty,
        min_new_tokens=sampling.min_tokens or None,
    )
    if cut_offs or sampling.temperature is not None or sampling.top_p is not None:
        config["do_sample"] = not sampling.is_greedy  # Or a model that is greedy would ignore them.
    config |= without_none(**more_config)
    return openai.common_fields(sampling, model) | without_none(
        seed=unsigned(sampling.seed), generation_config=json.dumps(config) if config else None
    )


def find_lacks(server: Inquiry, model: str) -> frozenset[str]:
    """No page shows continuous batching. But only under it does an impossible penalty pass."""
    config = json.dumps({"repetition_penalty": -1.0})
    question = {"model": model, "prompt": "Hello.", "max_tokens": 1, "generation_config": config}
    answer = server.post(openai.ROUTE, question, loads_model=True)
    return _LOST_IN_BATCHES if answer.get("choices") else frozenset()


def body(request: CompletionRequest, model: str, info: ServerInfo) -> Json:
    sampling = request.sampling
    return {"prompt": request.text} | _fields(
        sampling,
        model,
        # It strips special tokens from the text, so it has to stop at them itself.
        eos_token_id=sorted({*request.eos_ids, *request.stop_tokens}) or None,
        min_new_tokens=sampling.max_new_tokens if sampling.ignore_eos else None,
    )


def chat_body(job: GenerateJob, model: str, info: ServerInfo) -> Json:
    return _fields(job.sampling, model) | openai.conversation(job) | openai.template_variables(job)


_LOST_IN_BATCHES = frozenset(
    {"seed", "typical_p", "min_p", "repetition_penalty", "min_tokens", "ignore_eos"}
)
# It takes frequency_penalty, but applies it as a repetition penalty.
_LACKS = frozenset(
    {"presence_penalty", "frequency_penalty", "logit_bias", "top_logprobs"}
    | {"json_schema", "forced_call"}
)

DIALECT = Dialect(
    "transformers",
    openai.ROUTE,
    describe,
    body,
    openai.parse,
    lacks=_LACKS | {"prompt_ids", "echo"},
    streams_ids=False,
    shows_special_tokens=False,
    chat=ChatRoute(
        openai.CHAT_ROUTE,
        chat_body,
        openai.parse,
        _LACKS | {"ignore_eos"},
        uses_models_template=True,
    ),
    find_lacks=find_lacks,
    drops_first_space=True,
    queues=True,
)
