"""Bounds the memory that all requests take together: their bodies, and their responses."""

from collections import Counter

from worker.coordinator.http.errors import RefusalError

# A body takes up to six times its size: one emoji makes Python keep four bytes for each character.
BODY_BUDGET_BYTES = 128 * 2**20
RESPONSE_BUDGET_BYTES = 512 * 2**20  # Responses are counted as what they take in memory.


class Budget:
    """The bytes of all requests in flight, by the name of their key."""

    def __init__(self, size: int, too_large: str, exhausted: str) -> None:
        self.size = self.free = size
        self.held: Counter[str] = Counter()
        self.too_large = too_large
        self.exhausted = exhausted


def body_budget() -> Budget:
    return Budget(
        BODY_BUDGET_BYTES,
        too_large=f"The body times `n` is over {BODY_BUDGET_BYTES // 2**21} MiB.",
        exhausted="The coordinator holds too many large requests. Try again soon.",
    )


def response_budget() -> Budget:
    return Budget(
        RESPONSE_BUDGET_BYTES,
        too_large=f"The response would take over {RESPONSE_BUDGET_BYTES // 2**21} MiB of memory. "
        "Stream it, or ask for less at once.",
        exhausted="The coordinator holds too many large responses. Try again soon.",
    )


class Share:
    """One request's part of a budget. Leaving its block gives it back."""

    def __init__(self, budget: Budget, key_name: str) -> None:
        self.size = 0
        self._budget = budget
        self._key_name = key_name

    def __enter__(self) -> "Share":
        return self

    def __exit__(self, *_: object) -> None:
        self.shrink_to(0)

    def grow_to(self, size: int) -> None:
        """Raises RefusalError.

        A request leaves as much free as it takes, so a smaller one still fits. A key leaves an
        eighth of what it holds, so another key's request does too.
        """
        if size <= self.size:
            return
        budget = self._budget
        if 2 * size > budget.size:
            raise RefusalError(413, "request_entity_too_large", budget.too_large)
        held_by_key = budget.held[self._key_name] - self.size
        if 2 * size + held_by_key // 8 > budget.free + self.size:
            raise RefusalError(429, "queue_full", budget.exhausted)
        self._resize(size)

    def shrink_to(self, size: int) -> None:
        if size < self.size:
            self._resize(size)

    def _resize(self, size: int) -> None:
        self._budget.free -= size - self.size
        self._budget.held[self._key_name] += size - self.size
        self.size = size
