"""What one coordinator tells another."""

import math

import msgspec
from msgspec import Struct

from worker.coordinator.scheduler.bulletin import Bulletin
from worker.coordinator.scheduler.model_queue import Backlog
from worker.coordinator.scheduler.policy import Placement
from worker.coordinator.service import FailureCode, Finished, WorkerStatus
from worker.coordinator.workers.executor import Opening, Setback, WorkerKind
from worker.protocol.job import Dispatch, Job
from worker.protocol.to_coordinator import Progress, Retry, Token


class StartJob(Struct, frozen=True, tag="start"):
    """Asks a host to run a job on one of its workers."""

    id: str  # New for each try, so that no late event can pass for part of a later one.
    worker_id: str
    job: Job
    dispatch: Dispatch
    age: float  # Seconds since it arrived.


class CancelJob(Struct, frozen=True, tag="cancel"):
    id: str


class ProceedJob(Struct, frozen=True, tag="proceed"):
    """Only the job's home answers a Retry, as it keeps the count of deaths."""

    id: str


class JobEvent(Struct, frozen=True, tag="event", omit_defaults=True):
    """From the host. One optional field is set, or none to say that the job has its slot."""

    id: str
    opening: Opening | None = None
    token: Token | None = None
    packed_token: bytes | None = None  # One with log probabilities: see `pack`.
    report: Progress | Retry | None = None
    finished: Finished | None = None
    error: tuple[FailureCode, str, str | None, str] | None = None  # Code, message, param, cause.
    setback: Setback | None = None


class JobPlaced(Struct, frozen=True, tag="placed"):
    """To all peers, so that they route by the same prefixes."""

    model: str
    placement: Placement


PeerMessage = StartJob | CancelJob | ProceedJob | JobEvent | JobPlaced


class WorkerReport(Struct, frozen=True):
    kind: WorkerKind | None  # None: as in the last report.
    status: WorkerStatus
    has_suspect: bool
    joined_at: float = 0


class PeerBatch(Struct):
    """One entry of an inbox: messages, and all changes at the sender up to the last of them."""

    sender: str
    number: int  # From 0 for each receiver, so that a hole cannot pass unnoticed.
    messages: list[PeerMessage] = []
    workers: dict[str, WorkerReport | None] = {}  # By id. None: it has left.
    backlogs: dict[str, Backlog] = {}  # By model.
    news: Bulletin | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.messages or self.workers or self.backlogs or self.news)


_BATCH = msgspec.json.Decoder(PeerBatch)
unpack = msgspec.msgpack.Decoder(Token).decode


def pack(token: Token) -> bytes:
    """As objects, log probabilities take ten times the memory, and a batch may hold many."""
    return msgspec.msgpack.encode(token)


def read_batch(data: bytes) -> PeerBatch:
    try:
        return _BATCH.decode(data)
    except msgspec.ValidationError:  # A worker may send NaN or infinity, which JSON made null.
        batch = msgspec.json.decode(data)
        for message in batch["messages"]:
            timings = message.get("finished", {}).get("timings") or {}
            timings.update({name: math.nan for name, ms in timings.items() if ms is None})
        return msgspec.convert(batch, PeerBatch)
