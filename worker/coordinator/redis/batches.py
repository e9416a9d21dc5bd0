"""What one coordinator tells another."""

import math
from typing import Any

import msgspec
from msgspec import Struct

from worker.coordinator.scheduler.model_queue import Place
from worker.coordinator.service import Begun, FailureCode, Finished, WorkerStatus
from worker.coordinator.workers.executor import Features, Setback
from worker.protocol.job import Job
from worker.protocol.to_coordinator import Token


class StartJob(Struct, frozen=True, tag="start"):
    """Asks a host to run a job on one of its workers."""

    id: str  # New for each try, so that no late event can pass for part of a later one.
    worker_id: str
    job: Job
    age: float  # Seconds since it arrived.


class CancelJob(Struct, frozen=True, tag="cancel"):
    id: str


class JobEvent(Struct, frozen=True, tag="event", omit_defaults=True):
    """From the host. One optional field is set, or none to say that the job has its slot."""

    id: str
    begun: Begun | None = None
    token: Token | None = None
    finished: Finished | None = None
    error: tuple[FailureCode, str, str | None] | None = None
    setback: Setback | None = None


PeerMessage = StartJob | CancelJob | JobEvent


class WorkerReport(Struct, frozen=True):
    features: Features
    status: WorkerStatus


class PeerBatch(Struct):
    """One entry of an inbox: messages, and all changes at the sender up to the last of them."""

    sender: str
    number: int  # From 0 for each receiver, so that a hole cannot pass unnoticed.
    messages: list[PeerMessage] = []
    workers: dict[str, WorkerReport | None] = {}  # By id. None: it has left.
    backlogs: dict[str, list[Place]] = {}  # By model.


_BATCH = msgspec.json.Decoder(PeerBatch)


def read_batch(data: bytes) -> PeerBatch:
    try:
        return _BATCH.decode(data)
    except msgspec.ValidationError:  # A worker may send NaN or infinity, which JSON made null.
        batch = msgspec.json.decode(data)
        for message in batch["messages"]:
            for event, field in ("token", "logprobs"), ("finished", "timings"):
                if numbers := message.get(event, {}).get(field):
                    message[event][field] = _null_as_nan(numbers)
        return msgspec.convert(batch, PeerBatch)


def _null_as_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _null_as_nan(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_null_as_nan(item) for item in value]
    return math.nan if value is None else value
