"""What coordinators write to Redis, and under which keys."""

import math
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct

from worker.coordinator.scheduler.pending_job import Setback
from worker.coordinator.service import Begun, Conversation, FailureCode, Finished, ModelStatus
from worker.coordinator.workers.connected_worker import Ability
from worker.protocol.job import Job
from worker.protocol.to_coordinator import Token

KEY_SECONDS = 30  # Every key expires at most this long after its last use.


def key(*parts: str) -> str:
    """The number goes up when a message changes in a way that running coordinators cannot read."""
    return ":".join(["inference", "1", *(quote(part) for part in parts)])


class Share(Struct, frozen=True):
    """One coordinator's part in serving one model."""

    status: ModelStatus
    abilities: frozenset[Ability]  # Of its workers.
    has_had_workers: bool  # Otherwise it only heard of the model, and must not keep it known.


class Offer(Struct, frozen=True, tag="offer"):
    """From a home to whoever takes it from the queue, or straight to a host."""

    errand: str
    home: str
    model: str
    job: Job
    conversation: Conversation
    age: float  # Times are seconds ago, because clocks differ.
    given_up_ago: dict[str, float]


class Cancel(Struct, frozen=True, tag="cancel"):
    errand: str


class Taken(Struct, frozen=True):
    is_output_replayable: bool


class Failure(Struct, frozen=True):
    code: FailureCode
    message: str
    param: str | None


class News(Struct, frozen=True, tag="news", omit_defaults=True):
    """From a host. One of the optional fields is set."""

    errand: str
    number: int  # From 0, so that a hole cannot pass unnoticed.
    taken: Taken | None = None
    begun: Begun | None = None
    token: Token | None = None
    finished: Finished | None = None
    failure: Failure | None = None
    setback: Setback | None = None

    @property
    def is_last(self) -> bool:
        return bool(self.finished or self.failure or self.setback)


Message = Offer | Cancel | News


class Batch(Struct, frozen=True):
    """One entry of a coordinator's inbox."""

    sender: str
    messages: list[Message]


_BATCH = msgspec.json.Decoder(Batch)


def read_batch(data: bytes) -> Batch:
    try:
        return _BATCH.decode(data)
    except msgspec.ValidationError:  # A worker may send NaN or infinity, which JSON made null.
        batch = msgspec.json.decode(data)
        for message in batch["messages"]:
            for event, field in ("token", "logprobs"), ("finished", "timings"):
                if numbers := message.get(event, {}).get(field):
                    message[event][field] = _null_as_nan(numbers)
        return msgspec.convert(batch, Batch)


def _null_as_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _null_as_nan(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_null_as_nan(item) for item in value]
    return math.nan if value is None else value
