"""What one coordinator tells another."""

import msgspec
from msgspec import Struct

from worker.coordinator.scheduler.fleet_log import FleetLog
from worker.coordinator.scheduler.model_queue import Backlog
from worker.coordinator.scheduler.router import Placement
from worker.coordinator.service import WorkerStatus
from worker.coordinator.workers.executor import Report, WorkerKind
from worker.coordinator.workers.pace import Speed
from worker.protocol.job import Job
from worker.protocol.to_coordinator import Token


class StartJob(Struct, frozen=True, tag="start"):
    """Asks a host to run a job on one of its workers."""

    id: str  # New for each try, so that no late event can pass for part of a later one.
    worker_id: str
    job: Job
    age: float  # Seconds since it arrived.
    unread_tokens: int


class CancelJob(Struct, frozen=True, tag="cancel"):
    id: str


class JobEvent(Struct, frozen=True, tag="event", omit_defaults=True):
    """From the host. Without a report, it says that the job has its slot."""

    id: str
    report: Report | bytes | None = None  # Bytes are a token with log probabilities: see `pack`.


class JobPlaced(Struct, frozen=True, tag="placed"):
    """To all peers, so that they route by the same prefixes."""

    model: str
    placement: Placement


PeerMessage = StartJob | CancelJob | JobEvent | JobPlaced


class WorkerReport(Struct, frozen=True):
    kind: WorkerKind | None  # None: as in the last report.
    status: WorkerStatus
    identity: str
    room: int
    joined_at: float
    progressed_at: int  # In whole seconds of its host's clock, so only a change says anything.
    speed: Speed


class PeerBatch(Struct):
    """One entry of an inbox: messages, and all changes at the sender up to the last of them."""

    sender: str
    number: int  # From 0 for each receiver, so that a hole cannot pass unnoticed.
    messages: list[PeerMessage] = []
    workers: dict[str, WorkerReport | None] = {}  # By id. None: it has left.
    backlogs: dict[str, Backlog] = {}  # By model.
    news: FleetLog | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.messages or self.workers or self.backlogs or self.news)


read_batch = msgspec.json.Decoder(PeerBatch).decode
unpack = msgspec.msgpack.Decoder(Token).decode


def pack(token: Token) -> bytes:
    """As objects, log probabilities take ten times the memory, and a batch may hold many."""
    return msgspec.msgpack.encode(token)
