"""The bodies of /status and the admin routes, and how much of the fleet a key may see."""

from msgspec import Struct

from worker.coordinator.access.keys import KeyRules
from worker.coordinator.service import AbsentWorker, FailedRequest, FleetStatus, ModelStatus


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

    return StatusView(
        fleet.ready,
        key.name,
        key.is_admin,
        [model for model in fleet.models if sees(model.name)],
        [worker for worker in fleet.absent_workers if sees(worker.model)],
        [failure for failure in fleet.failures if key.is_admin or failure.key_name == key.name],
    )
