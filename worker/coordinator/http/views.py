"""The bodies of /status and the admin routes, and how much of the fleet a key may see."""

from typing import Annotated, TypeVar

from msgspec import Struct
from msgspec.structs import replace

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

WorkerT = TypeVar("WorkerT", WorkerStatus, AbsentWorker)


class StatusView(Struct):
    """The fleet, as far as the caller's key may see it. Lists of events have the newest first."""

    ready: Annotated[bool, note("Whether new requests are welcome.")]
    key_name: Annotated[str, note("The name of the caller's key.")]
    is_admin: Annotated[bool, note("Whether that key may drain workers.")]
    models: Annotated[list[ModelStatus], note("Every known model, with or without workers.")]
    absent_workers: Annotated[list[AbsentWorker], note("They just left or were refused.")]
    failures: Annotated[list[FailedRequest], note("The key's own, or everyone's for an admin.")]


class DrainState(Struct):
    """A worker after a drain or a resume."""

    name: Annotated[str, note("The worker's name.")]
    is_drained: IsDrained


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
