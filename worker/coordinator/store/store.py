"""What a store does. It knows nothing of the bytes that it keeps."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

FORMAT = 1  # A later release opens every earlier format. tests/coordinator/store has a sample.
LEASE_SECONDS = 4  # A job whose runner is silent for so long goes to another.
EVENTS_PER_READ = 256
EXPIRIES_PER_CALL = 200
TALLY_PERIODS = 170  # A tally is kept for so many of its periods: a week of hours, and a margin.


class StoreError(Exception):
    """The store cannot do this now. The message says why, and quotes nothing that is stored."""


class StoreFullError(StoreError):
    """One of the limits is reached."""


class Limits(NamedTuple):
    bytes_per_key: int = 2**30
    bytes_in_all: int = 4 * 2**30
    jobs_per_key: int = 256
    jobs_in_all: int = 1024

    def refusal(self, limit: str) -> StoreFullError:
        """`limit` names a field."""
        unit, _, scope = limit.partition("_")
        whose = "This key has" if scope == "per_key" else "All keys together have"
        most = getattr(self, limit)
        if unit == "jobs":
            return StoreFullError(f"{whose} {most} unfinished background responses, the limit")
        return StoreFullError(f"{whose} reached the limit of {most / 2**20:g} MiB of responses")


class StoredResponse(NamedTuple):
    id: str
    owner: str  # The name of the key that made it.
    created_at: float
    previous_id: str  # Empty if it begins a conversation.
    input: bytes  # Only what it adds to the conversation.
    output: bytes  # Empty until it has ended.
    body: bytes  # All else that a client is told.

    @property
    def size(self) -> int:
        return len(self.input) + len(self.output) + len(self.body)


class Turn(NamedTuple):
    """The part of a response that later ones go on from."""

    created_at: float
    input: bytes
    output: bytes


class Step(NamedTuple):
    """A job's progress, which is kept whole or not at all."""

    runner: str
    position: int  # How many entries the journal has before it.
    entry: bytes  # For the journal, from which another runner can take the job up.
    events: Sequence[bytes] = ()  # For clients.
    body: bytes = b""  # If it changes.
    output: bytes = b""  # This ends the job: its journal goes, and its events stay.


class UsageRow(NamedTuple):
    hour: int  # Its start, in Unix time.
    key: str
    model: str
    requests: int
    prompt_tokens: int
    completion_tokens: int


class Tally(NamedTuple):
    """An amount in one period, for a chart."""

    step: int  # The period's length in seconds.
    start: int  # In Unix time, a multiple of the step.
    measure: str
    subject: str
    amount: int


class Store(Protocol):
    """Several coordinators may share one. Each method is atomic, and raises StoreError."""

    async def put(self, response: StoredResponse, first: Step | None = None) -> None:
        """With a first step it is a job, which that runner holds. Raises StoreFullError."""

    async def get(self, response_id: str) -> StoredResponse | None: ...

    async def chain(self, response_id: str) -> list[Turn] | None:
        """It and all before it, the oldest first. None if any is missing."""

    async def delete(self, response_id: str) -> None: ...

    async def expire(self, before: float) -> int:
        """Delete up to EXPIRIES_PER_CALL responses that are older, and return how many."""

    async def claim(self, runner: str) -> list[str]:
        """Renew the runner's leases, take those that ran out, and return the ids of its jobs."""

    async def seize(self, response_id: str, runner: str) -> None:
        """Take a job from whoever holds it."""

    async def release(self, runner: str) -> None:
        """Let the runner's leases run out now."""

    async def journal(self, response_id: str) -> list[bytes]:
        """Empty once the job has ended."""

    async def append(self, response_id: str, step: Step) -> bool:
        """False, and nothing is kept, unless the runner holds the job and has missed no entry.

        Raises StoreFullError, but never for the step that ends a job.
        """

    async def events(self, response_id: str, start: int) -> list[bytes] | None:
        """Up to EVENTS_PER_READ, counted from 0. None if there are none and none will come."""

    async def add_usage(self, rows: Sequence[UsageRow]) -> None:
        """Add the counts to those of the same hour, key and model."""

    async def usage(self, since: float, until: float) -> list[UsageRow]:
        """Of the hours with since <= start < until, sorted."""

    async def add_tallies(self, tallies: Sequence[Tally]) -> None:
        """Add the amounts to those of the same period, measure and subject."""

    async def tallies(self, step: int, first: int, last: int) -> list[Tally]:
        """Of the periods with first <= start <= last."""

    async def set_drained(self, worker_name: str, is_drained: bool) -> None: ...

    async def drained(self) -> set[str]:
        """The names of the drained workers."""

    async def close(self) -> None: ...


def later_format(found: int) -> StoreError:
    return StoreError(
        f"The store has format {found}, from a later release. This one reads up to {FORMAT}"
    )
