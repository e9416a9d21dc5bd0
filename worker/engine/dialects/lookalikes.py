"""Servers that have some of another's routes, but work only by OpenAI's.

Each is the plain dialect, with what is known of that server added.
"""

import re
from dataclasses import replace

from worker.engine.dialects import openai, rerank
from worker.engine.dialects.dialect import (
    PENALTIES,
    ChatRoute,
    CompletionRequest,
    Inquiry,
    Json,
    ServerInfo,
    first_positive,
    limit_of,
    unsigned,
    without_none,
)
from worker.protocol.fingerprint import Fingerprint
from worker.protocol.job import GenerateJob, Sampling

_PLAIN = openai.DIALECT
_LOCALAI_AS_OLLAMA = "0.9.0"
_ANY_LENGTH = 2**24


def _owners(server: Inquiry) -> set[str | None]:
    return {model.get("owned_by") for model in openai.models(server)}


def _describe_llama_swap(server: Inquiry) -> ServerInfo | None:
    """Any question about a model would load it, so none is asked."""
    return openai.describe(server) if "llama-swap" in _owners(server) else None


def _describe_tabbyapi(server: Inquiry) -> ServerInfo | None:
    if "tabbyAPI" not in _owners(server) or not (info := openai.describe(server)):
        return None
    if loaded := server.get("/v1/model").get("id"):  # It lists more, but answers with this one.
        info = ServerInfo(loaded, [loaded], server.choose([loaded]))
    props = server.get("/props")
    return replace(
        info,
        limit=limit_of((props.get("default_generation_settings") or {}).get("n_ctx")),
        slots=first_positive(props.get("total_slots")),
        lacks=frozenset({"seed", "prompt_ids"}),
    )


def _describe_localai(server: Inquiry) -> ServerInfo | None:
    version = server.get("/api/version").get("version")
    if version == _LOCALAI_AS_OLLAMA and _owners(server) == {None}:  # Ollama names an owner.
        return openai.describe(server)
    if version and server.get("/.well-known/localai.json"):
        return openai.describe(server)
    return None


def _describe_lm_studio(server: Inquiry) -> ServerInfo | None:
    cards = server.get("/api/v1/models").get("models")
    if not cards or not (info := openai.describe(server)):
        return None
    card, instances = _lm_studio_model(cards, info.name or "")
    # A request loads the model, perhaps with less than its longest context.
    lengths = (instance.get("config", {}).get("context_length") for instance in instances)
    before = server.known.limit.total if server.known.limit else None
    size = re.fullmatch(r"(\d+(?:\.\d+)?)([MB])", card.get("params_string") or "")
    is_gguf = card.get("format") == "gguf"  # MLX has other names for architectures.
    return replace(
        info,
        model=card.get("key") or info.model,
        name=info.name or card.get("key"),
        weights=card.get("key"),
        fingerprint=Fingerprint(
            architecture=(is_gguf and card.get("architecture")) or "",
            parameters=round(float(size[1]) * (1e6 if size[2] == "M" else 1e9)) if size else 0,
        ),
        limit=limit_of(*lengths, before, card.get("max_context_length")),
        has_vision=(card.get("capabilities") or {}).get("vision"),
        embeds=card["type"].startswith("embedding") if "type" in card else None,
    )


def _lm_studio_model(cards: list[Json], name: str) -> tuple[Json, list[Json]]:
    """The model that answers to this name, and those of its loaded instances that may."""
    loaded = [(card, each) for card in cards for each in card.get("loaded_instances") or ()]
    for card, instance in loaded:
        if instance.get("id") == name:
            return card, [instance]
    for card in cards:
        if card.get("key", "").lower() == name.lower().partition("@")[0]:  # KEY@QUANTIZATION
            return card, card.get("loaded_instances") or []
    # With a single model loaded, it gives that one for a name that it does not know.
    if len(loaded) == 1:
        card, instance = loaded[0]
        return card, [instance]
    return {}, []


def _describe_mlx(server: Inquiry) -> ServerInfo | None:
    """It alone answers with a list when it is asked for one model, even one that it lacks."""
    if _owners(server) - {None} or server.get("/v1/models/no/model").get("data") != []:
        return None
    # It lists the hub's cache, loaded or not, and then its model's folder if it was given one.
    listed = [model["id"] for model in openai.models(server)]
    folders = [name for name in listed if name.startswith("/")]
    name = server.choose(folders) or server.choose(listed)
    return ServerInfo(name, [name] if name else listed, name, embeds=False)


def _mlx_fields(sampling: Sampling) -> Json:
    # Its own limits are 512 tokens for an answer, and the last 20 for a penalty.
    windows = {
        name.replace("penalty", "context_size"): _ANY_LENGTH
        for name in sampling.effective & PENALTIES
    }
    return windows | without_none(
        max_tokens=sampling.max_new_tokens or _ANY_LENGTH,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        seed=unsigned(sampling.seed),
    )


def _mlx_body(request: CompletionRequest, model: str, info: ServerInfo) -> Json:
    return openai.body(request, model, info) | _mlx_fields(request.sampling)


def _mlx_chat_body(job: GenerateJob, model: str, info: ServerInfo) -> Json:
    fields = openai.standard_fields(job.sampling, model) | _mlx_fields(job.sampling)
    return fields | openai.conversation(job) | openai.template_variables(job)


# It has no grammar, and leaves log probabilities out of a stream.
_MLX_LACKS = frozenset(
    {"typical_p", "min_tokens", "ignore_eos", "top_logprobs", "json_schema", "forced_call"}
)

LLAMA_SWAP = replace(
    _PLAIN,
    name="llama-swap",
    describe=_describe_llama_swap,
    usual_slots=4,
    rerank=rerank.LLAMA_CPP_ROUTE,
)
TABBYAPI = replace(_PLAIN, name="tabbyapi", describe=_describe_tabbyapi)
LM_STUDIO = replace(_PLAIN, name="lmstudio", describe=_describe_lm_studio, usual_slots=4)
# Its completions wrap a prompt in a template of their own, and call every end `stop`.
LOCALAI = replace(openai.CHAT_ONLY, name="localai", describe=_describe_localai)
MLX = replace(
    _PLAIN,
    name="mlx-lm",
    describe=_describe_mlx,
    body=_mlx_body,
    lacks=_MLX_LACKS | {"prompt_ids", "echo"},
    chat=ChatRoute(
        openai.CHAT_ROUTE, _mlx_chat_body, openai.parse, _MLX_LACKS, uses_models_template=True
    ),
    embeddings=None,
    may_ignore_stop_tokens=False,
    keeps_connections=False,
    queues=True,
)
