"""The one table that says what a failure means, and the verdict on a job's failures."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from worker.coordinator.service import FailureCode, ServiceError
from worker.protocol.job import MAX_DEATHS, MAX_TRIES, ErrorCode
from worker.protocol.to_coordinator import Error

MAX_MOVES = 2  # Away from workers that might still have finished the job.
_MARGIN = 0.25  # A job that kills at one place may get this share further on another try.


class Rule(NamedTuple):
    next_try: Literal["none", "anywhere", "other_worker", "other_kind", "larger_kind"]
    tries: int  # So many that end like this stop the job. With 0, it does not count as a try.
    told: FailureCode  # The client's error, if this was the last try.
    is_workers_fault: bool = False  # Provided that another worker then does better.

    @property
    def is_second_opinion(self) -> bool:
        """Whether the failure stands, unless another worker is there to ask."""
        return self.next_try == "other_worker" and self.tries > 0


RULES: dict[ErrorCode, Rule] = {
    "invalid_request": Rule("none", 0, "invalid_request"),
    "declined": Rule("other_kind", 0, "invalid_request"),
    "context_length_exceeded": Rule("larger_kind", 0, "context_length_exceeded"),
    "refused": Rule("other_worker", 2, "invalid_request", is_workers_fault=True),
    "failed": Rule("anywhere", 2, "generation_failed", is_workers_fault=True),
    "cannot_continue": Rule("other_worker", MAX_TRIES, "unavailable"),
    "cannot_load": Rule("other_worker", MAX_TRIES, "unavailable", is_workers_fault=True),
    "other_prompt": Rule("other_worker", 0, "unavailable"),
    "silent": Rule("other_worker", MAX_DEATHS, "unavailable", is_workers_fault=True),
    "slow": Rule("anywhere", MAX_TRIES, "unavailable", is_workers_fault=True),
    "server_error": Rule("anywhere", MAX_TRIES, "unavailable", is_workers_fault=True),
    "server_died": Rule("anywhere", MAX_TRIES, "unavailable", is_workers_fault=True),
    "link_lost": Rule("anywhere", MAX_TRIES, "unavailable"),
    "interrupted": Rule("anywhere", MAX_TRIES, "unavailable"),
    "returned": Rule("anywhere", 0, "unavailable"),
    "unplaced": Rule("anywhere", 0, "unavailable"),
    "cancelled": Rule("anywhere", MAX_TRIES, "unavailable"),
}


@dataclass(eq=False)
class Failure:
    """A try that did not advance."""

    code: ErrorCode
    identity: str  # Its worker's.
    began_at: float
    ended_at: float
    returns_by: float  # A lost link is a death until its worker returns, which may take so long.
    tokens_before: int  # Of the answer that it went on from.
    tokens: int  # That it wrote, held back or not.
    culprits_reach: float = math.inf  # Of another job, which was stopped for this death.

    @property
    def reach(self) -> float:
        """The tokens that an answer must pass to be clearly further than this try."""
        return self.tokens_before + (1 + _MARGIN) * self.tokens

    def is_cleared_by(self, tokens: int) -> bool:
        """A lost link does not tell where its worker died."""
        return tokens > self.culprits_reach or (self.code == "server_died" and tokens > self.reach)

    def coincides_with(self, other: "Failure") -> bool:
        overlap = min(self.ended_at, other.ended_at) - max(self.began_at, other.began_at)
        return self.identity == other.identity and overlap >= 0


class Blame:
    """A job's failures since its answer last advanced."""

    def __init__(self) -> None:
        self.moves = 0
        self.failures: list[Failure] = []
        self.advanced_to = 0  # The most tokens that its answer has had, even if it began again.

    @property
    def tries(self) -> int:
        return len(self.failures)

    @property
    def deaths(self) -> list[Failure]:
        """Those that it may have caused, which excludes any at a place that it has got past."""
        deaths = (each for each in self.failures if each.code in ("server_died", "link_lost"))
        return [death for death in deaths if not death.is_cleared_by(self._furthest)]

    @property
    def may_try(self) -> bool:
        return self.tries < MAX_TRIES and len(self.deaths) < MAX_DEATHS

    def may_move(self, could_be_death: bool) -> bool:
        """Whether it may leave a worker that is in trouble, which it may have brought down."""
        has_tries = self.moves < MAX_MOVES and self.tries + 1 < MAX_TRIES
        return has_tries and len(self.deaths) + could_be_death < MAX_DEATHS

    def note_advance(self) -> None:
        """A wrong result stays counted, as its output was no advance."""
        self.failures = [each for each in self.failures if each.code == "failed"]
        self.moves = 0

    def forgive(self, identity: str) -> None:
        """That worker is back."""
        for failure in self.failures:
            if failure.code == "link_lost" and failure.identity == identity:
                failure.code = "interrupted"

    def verdict(self, last: Error, now: float, others: Iterable["Blame"]) -> ServiceError | None:
        """The client's error, if the job must not be tried again.

        A job that is stopped for its deaths answers for them, also to the `others` that were there.
        """
        rule, codes = RULES[last.code], [failure.code for failure in self.failures]
        if len(deaths := self.deaths) >= MAX_DEATHS:
            if any(now < each.returns_by for each in deaths if each.code == "link_lost"):
                return None  # It waits for those workers.
            shared = [(other, death) for other in others for death in other._deaths_among(deaths)]
            if any(self._furthest > max(other._reach, other._furthest) for other, _ in shared):
                return None  # It waits for a likelier culprit, which cannot be waiting for it.
            reach = self._reach
            for _, death in shared:
                death.culprits_reach = min(death.culprits_reach, reach)
            summary = f"The request was stopped, as {len(deaths)} servers or workers died under it"
            return explain(last, summary, "crashes_servers")
        if self.tries >= MAX_TRIES:
            kills_anywhere = codes.count("server_died") >= MAX_DEATHS
            summary = f"The request was tried {self.tries} times without advancing"
            return explain(last, summary, "crashes_servers" if kills_anywhere else None)
        if rule.next_try == "none" or codes.count(last.code) >= rule.tries > 0:
            return explain(last)
        return None

    @property
    def _furthest(self) -> int:
        ends = (failure.tokens_before + failure.tokens for failure in self.failures)
        return max([self.advanced_to, *ends])

    @property
    def _reach(self) -> float:
        return max(death.reach for death in self.deaths)

    def _deaths_among(self, deaths: list[Failure]) -> list[Failure]:
        return [own for own in self.deaths if any(map(own.coincides_with, deaths))]


def explain(last: Error, summary: str = "", code: FailureCode | None = None) -> ServiceError:
    """A job's last failure as its client's error."""
    code = code or (RULES[last.code].told if not summary else "unavailable")
    message, cause = last.error, last.cause and f"{last.cause[0].upper()}{last.cause[1:]}."
    if summary:
        message = f"{summary}. The last failure: {last.error}"
        cause = f"{summary}. The last failure: {last.cause or last.code}."
    return ServiceError(code, message, last.param, cause=cause)
