"""Set-ups that work, but probably not as the operator meant."""

import ipaddress
from urllib.parse import urlsplit

from worker.daemon.settings import Settings
from worker.engine.lanes.choice import Lanes
from worker.engine.servers.server import Server


def about_settings(settings: Settings) -> list[str]:
    warnings = [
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


def summary(lanes: Lanes) -> str:
    """How the model is served, in one line."""
    model, renderer = lanes.model, lanes.model.renderer
    if lanes.task == "embed":
        return f"{model.id} makes embeddings"
    if lanes.task == "rerank":
        return f"{model.id} ranks documents"
    if lanes.chats_natively or renderer is None:
        return f"{model.id} chats through the server's own chat route"
    if lanes.chat_problem:
        return f"{model.id} continues raw prompts"
    prompts, family = renderer.format.name, renderer.family
    return f"{model.id} has the prompt format {prompts}. Output format: {family.describe()}"


def about_lanes(lanes: Lanes) -> list[str]:
    model, pool = lanes.model, lanes.pool
    warnings = _about_model(lanes) if lanes.task == "generate" else []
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


def _about_model(lanes: Lanes) -> list[str]:
    model = lanes.model
    if model.render_error:
        return [
            f"{model.render_error}. Using the server's own chat route, which takes no prefill, "
            "and may be unable to count a prompt or to continue an interrupted answer"
        ]
    if lanes.chats_natively or model.renderer is None:
        return []
    warnings = list(model.renderer.warnings)
    if lanes.chat_problem:
        warnings.append(f"Only raw prompts are served. Chats {lanes.chat_problem}")
    if lanes.sends_tools_natively:
        why = {lanes.default.lacks(server).get("tools") for server in lanes.pool.servers} - {None}
        warnings += [
            f"tools {reason}. Requests with tools go to the server's own chat route, and are "
            "refused if that does not work"
            for reason in why
        ]
    return warnings


def about_server(settings: Settings, lanes: Lanes, server: Server) -> list[str]:
    model, info, dialect, warnings = lanes.model, server.info, server.dialect, []
    can_batch = info.slots > 1 if info.slots else dialect.usual_slots > 1
    if can_batch and settings.max_parallel_requests == 1:
        warnings.append("could batch, but gets one request at a time: unset MAX_PARALLEL_REQUESTS")
    reads_output = lanes.task == "generate" and not lanes.chats_natively
    if model.renderer and reads_output and not dialect.shows_special_tokens:
        unseen = list(model.renderer.stops.around_tokens)
        if dialect.may_ignore_stop_tokens:
            unseen += model.renderer.stops.whole_tokens.values()
        if unseen:
            warnings.append(f"may hide special tokens, so these stops may not work: {unseen}")
    return [f"{server.url} {warning}" for warning in warnings]


def _is_exposed(url: str) -> bool:
    parts = urlsplit(url)
    if parts.scheme in ("wss", "https"):
        return False
    try:
        return not ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return parts.hostname != "localhost"
