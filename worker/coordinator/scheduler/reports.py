"""A model's queue and workers, as the API shows them."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from worker.coordinator.service import ModelStatus, ServedModel, WorkerStatus
from worker.coordinator.workers.executor import Executor
from worker.coordinator.workers.pace import median_ms
from worker.protocol.features import FEATURES

if TYPE_CHECKING:
    from worker.coordinator.scheduler.model_queue import ModelQueue


def describe(queue: "ModelQueue") -> ServedModel:
    """Only while it is served."""
    kinds = queue.roster.kinds.values()
    ours = (FEATURES - kind.features.lacks.keys() for kind in kinds if not kind.is_plain)
    longest = max((kind.features for kind in kinds), key=lambda one: one.max_total_length)
    length, features = longest.max_total_length, frozenset[str]().union(*ours)
    return ServedModel(queue.model, queue.created, length, features, longest.task)


def local_status(queue: "ModelQueue") -> ModelStatus:
    workers = queue.local_workers.values()
    delay = median_ms([delay for worker in workers for delay in worker.pace.first_token_delays])
    return ModelStatus(
        queue.model, len(queue.waiting), delay, [status_of(queue, each) for each in workers]
    )


def status(queue: "ModelQueue") -> ModelStatus:
    local = local_status(queue)
    remote = [status_of(queue, worker) for worker in queue.workers.values() if worker.is_remote]
    delays = [local.first_token_ms, *(worker.first_token_ms for worker in remote)]
    delay = median_ms([ms / 1000 for ms in delays if ms is not None])
    # A slot that was withdrawn still counts while a job is in it.
    workers = [replace(w, slots=max(w.slots, w.running)) for w in local.workers + remote]
    task = describe(queue).task if queue.is_served else None
    return ModelStatus(queue.model, len(list(queue.places())), delay, workers, task)


def status_of(queue: "ModelQueue", worker: Executor) -> WorkerStatus:
    status = worker.status()
    reason = queue.roster.strangers.get(worker.kind.id)
    if status.state == "serving" and (
        reason := reason or queue.standings.reason(worker, queue.now())
    ):
        return replace(status, state="paused", slots=0, reason=reason)
    return status
