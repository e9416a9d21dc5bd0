"""What coordinators write to Redis, and under which keys."""

from urllib.parse import quote

from msgspec import Struct

from worker.coordinator.fleet.member import Ability
from worker.coordinator.fleet.ticket import Setback
from worker.coordinator.service import Begun, Conversation, FailureCode, Finished, ModelStatus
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
