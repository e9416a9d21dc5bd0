"""The one table that says what a failure means, and the counts that it keeps for a job."""

import math
from collections import Counter
from typing import Literal, NamedTuple

from worker.coordinator.service import FailureCode, ServiceError
from worker.protocol.job import MAX_DEATHS, MAX_TRIES, ErrorCode
from worker.protocol.to_coordinator import Error

MAX_MOVES = 2  # Away from workers that might still have finished the job.
_CLEARLY_FURTHER = 1.25  # Times as many tokens.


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


class Blame:
    """A job's failures since its answer last advanced."""

    def __init__(self) -> None:
        self.moves = 0
        self._failures: Counter[ErrorCode] = Counter()
        # A lost link is a death until its worker returns. By identity, how long that may take.
        self._absences: dict[str, float] = {}
        # In the tokens of one try, held back or not: where each server died, and the most yet.
        self._died_at: list[int] = []
        self._furthest = 0

    @property
    def tries(self) -> int:
        return self._failures.total()

    @property
    def deaths(self) -> int:
        """A job did not kill a server at a place that it has passed unharmed on another try."""
        servers = sum(self._furthest <= _CLEARLY_FURTHER * tokens for tokens in self._died_at)
        return servers + len(self._absences)

    def may_move(self, could_be_death: bool) -> bool:
        """Whether it may leave a worker that is in trouble, which it may have brought down."""
        has_tries = self.moves < MAX_MOVES and self.tries + 1 < MAX_TRIES
        return has_tries and self.deaths + could_be_death < MAX_DEATHS

    def count(self, code: ErrorCode, identity: str, returns_by: float, tokens: int) -> None:
        if RULES[code].tries:
            self._failures[code] += 1
        if code == "link_lost":
            self._absences[identity] = returns_by
        elif code == "server_died":
            self._died_at.append(tokens)
        self._furthest = max(self._furthest, tokens)

    def note_advance(self) -> None:
        """A wrong result stays counted, as its output was no advance."""
        self._failures = Counter({"failed": self._failures["failed"]})
        self._absences.clear()
        self._died_at.clear()
        self._furthest = self.moves = 0

    def forgive(self, identity: str) -> None:
        """That worker is back."""
        self._absences.pop(identity, None)

    def confirm_death(self, identity: str, tokens: int) -> None:
        """That worker is back, and says that its server died under the job meanwhile."""
        self.forgive(identity)
        if self._failures["link_lost"]:  # Otherwise the answer has advanced since.
            self._failures["link_lost"] -= 1
            self.count("server_died", identity, 0, tokens)

    def verdict(self, last: Error, now: float) -> ServiceError | None:
        """The client's error, if the job must not be tried again."""
        rule = RULES[last.code]
        kills_anywhere = self.tries >= MAX_TRIES and len(self._died_at) >= MAX_DEATHS
        if self.deaths >= MAX_DEATHS or kills_anywhere:
            if now < max(self._absences.values(), default=-math.inf):
                return None  # It waits for those workers.
            count = len(self._died_at) + len(self._absences)
            summary = f"The request was stopped, as {count} servers or workers died under it"
            return explain(last, summary, "crashes_servers")
        if self.tries >= MAX_TRIES:
            return explain(last, f"The request was tried {self.tries} times without advancing")
        if rule.next_try == "none" or self._failures[last.code] >= rule.tries > 0:
            return explain(last)
        return None


def explain(last: Error, summary: str = "", code: FailureCode | None = None) -> ServiceError:
    """A job's last failure as its client's error."""
    code = code or (RULES[last.code].told if not summary else "unavailable")
    message, cause = last.error, last.cause and f"{last.cause[0].upper()}{last.cause[1:]}."
    if summary:
        message = f"{summary}. The last failure: {last.error}"
        cause = f"{summary}. The last failure: {last.cause or last.code}."
    return ServiceError(code, message, last.param, cause=cause)
