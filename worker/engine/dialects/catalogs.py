"""Which models a server has, and which of them are loaded. No question here loads one."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

from worker.engine.dialects import openai
from worker.engine.dialects.dialect import Inquiry, Json, ServerInfo

_IN_MEMORY = ("loaded", "loading", "sleeping")


@dataclass(frozen=True)
class Catalog:
    models: dict[str, str | None]  # By name, with something that changes when its weights do.
    swaps: bool = False  # It loads a model when it is asked for it, and may unload another.
    loaded: frozenset[str] | None = None  # None, here and below: it does not say.
    room: int | None = None  # How many models it keeps loaded.


def read(dialect: str, server: Inquiry, info: ServerInfo) -> Catalog:
    """`info` is what the dialect has just made of the same pages."""
    return _READERS.get(dialect, _plain)(server, info)


def names_in(info: ServerInfo) -> list[str]:
    return list(info.names or filter(None, [info.model]))


def _plain(server: Inquiry, info: ServerInfo) -> Catalog:
    roots = {model["id"]: model.get("root") for model in openai.models(server) if info.names}
    return Catalog({name: roots.get(name) for name in names_in(info)})


def _unlisted(server: Inquiry, info: ServerInfo) -> Catalog:
    return Catalog(dict.fromkeys(names_in(info)))


def _mlx(server: Inquiry, info: ServerInfo) -> Catalog:
    return replace(_unlisted(server, info), swaps=True, room=1)


def _with_status(server: Inquiry, info: ServerInfo) -> Catalog:
    listed = [model for model in openai.models(server) if not _is_llama_swaps_peer(model)]
    loaded = (m["id"] for m in listed if (m.get("status") or {}).get("value") in _IN_MEMORY)
    says = any("status" in model for model in listed)
    return Catalog({m["id"]: None for m in listed}, True, frozenset(loaded) if says else None)


def _is_llama_swaps_peer(model: Json) -> bool:
    """It passes requests for such a model on to another host, which may be a cloud."""
    return "peerID" in ((model.get("meta") or {}).get("llamaswap") or {})


def _llama_swap(server: Inquiry, info: ServerInfo) -> Catalog:
    catalog = _with_status(server, info)
    if catalog.loaded is None and "running" in (page := server.get("/running")):  # Older releases.
        return replace(catalog, loaded=frozenset(each["model"] for each in page["running"] or ()))
    return catalog


def _llamacpp(server: Inquiry, info: ServerInfo) -> Catalog:
    props = server.get("/props")
    if props.get("role") != "router":
        return Catalog(dict.fromkeys(names_in(info), info.weights))
    room = props.get("max_instances")
    return replace(_with_status(server, info), room=sys.maxsize if room == 0 else room)


def _ollama(server: Inquiry, info: ServerInfo) -> Catalog:
    listed = server.get("/api/tags").get("models") or []
    local = [model for model in listed if not (model.get("remote_host") or _is_cloud(model))]
    running = server.get("/api/ps").get("models") or []
    names, digests = ({model.get(key) for model in running} for key in ("name", "digest"))
    # Two names for one model share its runner, which is listed under the first that was used.
    loaded = (m["name"] for m in local if m["name"] in names or m.get("digest", "") in digests)
    return Catalog({m["name"]: m.get("digest") for m in local}, True, frozenset(loaded))


def _is_cloud(model: Json) -> bool:
    tag = model["name"].partition(":")[2]
    return bool(model.get("remote_model")) or tag == "cloud" or tag.endswith("-cloud")


def _lm_studio(server: Inquiry, info: ServerInfo) -> Catalog:
    cards = server.get("/api/v1/models").get("models") or []
    loaded = (each["id"] for card in cards for each in card.get("loaded_instances") or ())
    return replace(_unlisted(server, info), swaps=True, loaded=frozenset(loaded))


_READERS: dict[str, Callable[[Inquiry, ServerInfo], Catalog]] = {
    "llama-swap": _llama_swap,
    "llamacpp": _llamacpp,
    "lmstudio": _lm_studio,
    "mlx-lm": _mlx,
    "ollama": _ollama,
    "tabbyapi": _unlisted,
    "transformers": _with_status,
}
