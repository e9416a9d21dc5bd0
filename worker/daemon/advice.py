"""Set-ups that work, but probably not as the operator meant."""

import ipaddress
import re
from urllib.parse import urlsplit

from worker.daemon.settings import Settings
from worker.engine.model.model import Model
from worker.engine.replicas import ReplicaPool
from worker.engine.server import Server

_PACKAGING = re.compile(
    r"[-_.:](gguf|awq|gptq|bnb|hf|ud|latest|i?q\d|b?fp?\d+|int\d|\d+bit|w\da\d+)(?![a-z0-9]).*"
)


def about_settings(settings: Settings) -> list[str]:
    warnings = []
    if settings.enable_safety and settings.safety_min_level == 0:
        warnings.append(
            "ENABLE_SAFETY is on but SAFETY_MIN_LEVEL is 0. Open-Assistant's coordinator always "
            "sends level 0, so nothing from it is checked: set SAFETY_MIN_LEVEL=1"
        )
    warnings += [
        f"API_KEY travels unencrypted to {url}: use wss:// in BACKEND_URL"
        for url in settings.backend_url
        if _is_exposed(url)
    ]
    has_key = settings.bearer_token or settings.basic_auth_password
    warnings += [
        f"The server's key travels unencrypted to {url}: use https:// in INFERENCE_SERVER_URL"
        for url in settings.inference_server_url
        if (has_key or urlsplit(url).username) and _is_exposed(url)
    ]
    url = settings.safety_server_url
    if settings.enable_safety and urlsplit(url).username and _is_exposed(url):
        warnings.append(f"A key travels unencrypted to {url}: use https:// in SAFETY_SERVER_URL")
    return warnings


def about_servers(settings: Settings, model: Model, pool: ReplicaPool) -> list[str]:
    warnings = [
        f"{replica.server.url} {warning}"
        for replica in pool.healthy
        for warning in _about_server(replica.server, settings, model)
    ]
    advertised, context = model.advertised(pool.limits), model.context(pool.limits)
    if (
        context.total < advertised.max_total_length
        or context.max_input < advertised.max_input_length
    ):
        warnings.append(
            f"Advertising {advertised.max_input_length} input and {advertised.max_total_length} "
            f"total tokens, but enforcing real limits of {context.max_input} and {context.total}"
        )
    return warnings


def _about_server(server: Server, settings: Settings, model: Model) -> list[str]:
    info, dialect, warnings = server.info, server.dialect, []
    served = [name for name in (info.model, *info.names) if name]
    ours = (model.id, settings.model_id, settings.served_model_name)
    if served and {*map(_bare, served)}.isdisjoint(_bare(name) for name in ours if name):
        warnings.append(f"serves {served[0]}, not {model.id}: check MODEL_ID or SERVED_MODEL_NAME")
    if not model.shares_tokenizer_with(info):
        warnings.append(
            f"does not tokenize like {model.tokenizer_id}, so token counts and special tokens "
            "will be off: check MODEL_ID or TOKENIZER_ID"
        )
    can_batch = info.slots > 1 if info.slots else dialect.always_batches
    if can_batch and settings.max_parallel_requests == 1:
        warnings.append("could batch, but gets one request at a time: raise MAX_PARALLEL_REQUESTS")
    if not dialect.shows_special_tokens:
        unseen = list(model.stops.around_tokens)
        if dialect.may_ignore_stop_tokens:
            unseen += model.stops.whole_tokens.values()
        if unseen:
            warnings.append(f"may hide special tokens, so these stops may not work: {unseen}")
    return warnings


def _bare(name: str) -> str:
    """File names and aliases add an owner, a folder or a quantization to a model's name."""
    last = name.lower().rstrip("/").rpartition("/")[2]
    return re.sub(r"[^a-z0-9]", "", _PACKAGING.sub("", last))


def _is_exposed(url: str) -> bool:
    parts = urlsplit(url)
    if parts.scheme in ("wss", "https"):
        return False
    try:
        return not ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return parts.hostname != "localhost"
