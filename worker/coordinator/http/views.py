"""The bodies of /status and the admin routes, and how much of the fleet a key may see."""

import json
from functools import cache
from importlib import metadata
from typing import Annotated, TypeVar

from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace

from worker import __version__
from worker.coordinator.access.keys import KeyRules
from worker.coordinator.service import (
    AbsentWorker,
    FailedRequest,
    FleetStatus,
    IsDrained,
    ModelStatus,
    WorkerStatus,
    note,
)
from worker.protocol import codec

PRIVATE = {"Cache-Control": "no-store"}

WorkerT = TypeVar("WorkerT", WorkerStatus, AbsentWorker)


class StatusView(Struct):
    """The fleet, as far as the caller's key may see it. Lists of events have the newest first."""

    ready: Annotated[bool, note("Whether new requests are welcome.")]
    key_name: Annotated[str, note("The name of the caller's key.")]
    is_admin: Annotated[bool, note("Whether that key may drain workers.")]
    models: Annotated[list[ModelStatus], note("Every known model, with or without workers.")]
    absent_workers: Annotated[list[AbsentWorker], note("They just left or were refused.")]
    failures: Annotated[list[FailedRequest], note("The key's own, or everyone's for an admin.")]
    is_limited: Annotated[bool, note("Whether the key sees only some models.")]
    chat_models: Annotated[list[str], note("Those that the key can chat with, loaded ones first.")]
    version: Annotated[str, note("The coordinator's release.")]
    source: Annotated[str | None, note("The git URL that it was installed from, if it was.")]
    needs_worker_key: Annotated[bool, note("Whether a worker needs a key to join.")]


class DrainState(Struct):
    """A worker after a drain or a resume."""

    name: Annotated[str, note("The worker's name.")]
    is_drained: IsDrained


def status_for(key: KeyRules, fleet: FleetStatus, needs_worker_key: bool) -> StatusView:
    def sees(model: str | None) -> bool:
        return key.is_admin or key.allows(model or "")

    def shown(worker: WorkerT) -> WorkerT:
        return worker if key.is_admin else replace(worker, key_name=None, address=None)

    chats = [m for m in fleet.models if m.task == "generate" and key.allows(m.name)]
    chats.sort(key=lambda model: (all(w.warmth != "loaded" for w in model.workers), model.name))
    return StatusView(
        fleet.ready,
        key.name,
        key.is_admin,
        [
            replace(model, workers=list(map(shown, model.workers)))
            for model in fleet.models
            if sees(model.name)
        ],
        [shown(worker) for worker in fleet.absent_workers if sees(worker.model)],
        [failure for failure in fleet.failures if key.is_admin or failure.key_name == key.name],
        key.models is not None and not key.is_admin,
        [model.name for model in chats],
        __version__,
        _installed_from(),
        needs_worker_key,
    )


def json_response(body: object) -> web.Response:
    return web.json_response(body=codec.encode(body), headers=PRIVATE)


@cache
def _installed_from() -> str | None:
    """As pip notes it, which is without any password."""
    for package in metadata.distributions(name="inference-worker"):
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        if commit := origin.get("vcs_info"):
            return f"{commit['vcs']}+{origin['url']}@{commit['commit_id']}"
    return None
