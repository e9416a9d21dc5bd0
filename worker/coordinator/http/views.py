"""The bodies of /status and the admin routes, and how much of the fleet a key may see."""

from typing import Annotated

from msgspec import Meta, Struct

from worker.coordinator.access.keys import KeyRules
from worker.coordinator.service import AbsentWorker, FailedRequest, FleetStatus, ModelStatus


class StatusView(Struct):
    """The fleet, as far as the caller's key may see it."""

    ready: Annotated[bool, Meta(description="Whether new requests are welcome.")]
    key_name: Annotated[str, Meta(description="The name of the caller's key.")]
    is_admin: Annotated[bool, Meta(description="Whether that key may drain workers.")]
    models: Annotated[list[ModelStatus], Meta(description="With or without workers.")]
    absent_workers: Annotated[list[AbsentWorker], Meta(description="The newest first.")]
    failures: Annotated[
        list[FailedRequest],
        Meta(description="The key's own, or everyone's for an admin. The newest first."),
    ]


class DrainState(Struct):
    """A worker after a drain or a resume."""

    name: Annotated[str, Meta(description="The worker's name.")]
    is_drained: Annotated[bool, Meta(description="Whether it is now given no new jobs.")]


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
