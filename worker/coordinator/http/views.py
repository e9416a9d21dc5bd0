"""The bodies of /status and the admin routes, and how much of the fleet a key may see."""

from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from worker.coordinator.access.keys import KeyRules
from worker.coordinator.service import (
    AbsentWorker,
    FailedRequest,
    FleetStatus,
    ModelStatus,
    WorkerStatus,
)

WorkerT = TypeVar("WorkerT", WorkerStatus, AbsentWorker)


class StatusView(Struct):
    """The fleet, as far as the caller's key may see it."""

    ready: bool
    key_name: str
    is_admin: bool
    models: list[ModelStatus]
    absent_workers: list[AbsentWorker]
    failures: list[FailedRequest]


class DrainState(Struct):
    """A worker after a drain or a resume."""

    name: str
    is_drained: bool


def status_for(key: KeyRules, fleet: FleetStatus) -> StatusView:
    def sees(model: str | None) -> bool:
        return key.is_admin or key.allows(model or "")

    def shown(worker: WorkerT) -> WorkerT:
        return worker if key.is_admin else replace(worker, key_name=None, address=None)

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
    )


_FIRST_TOKEN = "The median time to the first token of the latest answers, their wait included."
_IS_DRAINED = "Whether an admin has drained it."
_WORKERS_KEY = "The name of its key, unless that was wrong. Only for an admin."
_ADDRESS = "Where it connected from. Only for an admin."
_TIME = "When it happened, in Unix time."

# For the OpenAPI document, by type and field.
DESCRIPTIONS = {
    "StatusView": {
        "ready": "Whether new requests are welcome.",
        "key_name": "The name of the caller's key.",
        "is_admin": "Whether that key may drain workers.",
        "models": "Every known model, with or without workers.",
        "absent_workers": "Workers that just left or were refused, the newest first.",
        "failures": "The key's own failed requests, or everyone's for an admin. The newest first.",
    },
    "ModelStatus": {
        "name": "The model's id.",
        "queued": "Jobs that wait for a worker.",
        "first_token_ms": _FIRST_TOKEN,
        "workers": "Those that are connected.",
    },
    "WorkerStatus": {
        "name": "Its `WORKER_NAME`.",
        "state": "Only a serving worker gets new jobs.",
        "hardware": "Its GPUs, as it reports them.",
        "slots": "The jobs that it takes at once.",
        "running": "The jobs that it has now.",
        "tokens_per_second": "Over the last 5 s.",
        "first_token_ms": _FIRST_TOKEN,
        "reason": "Why it is paused.",
        "is_drained": _IS_DRAINED,
        "key_name": _WORKERS_KEY,
        "address": _ADDRESS,
    },
    "AbsentWorker": {
        "time": _TIME,
        "name": "Its name, or `unknown` if it was refused before it gave one.",
        "model": "The model that it offered, if it got that far.",
        "state": "Whether it had been admitted.",
        "reason": "Why it is not here.",
        "key_name": _WORKERS_KEY,
        "address": _ADDRESS,
    },
    "FailedRequest": {
        "time": _TIME,
        "request_id": "Its `X-Request-Id`.",
        "key_name": "The name of its key. Empty if the key was wrong.",
        "model": "The model's id. Empty if the body could not be read.",
        "worker_name": "The last worker that had it.",
        "code": "The code of the error that its client got.",
        "cause": "What went wrong. It never quotes the conversation.",
    },
    "DrainState": {"name": "The worker's name.", "is_drained": _IS_DRAINED},
}
