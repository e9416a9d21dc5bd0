"""How long a prompt and its answer may be."""

from collections.abc import Iterable
from typing import NamedTuple


class Limit(NamedTuple):
    """What one source says: a model config, a setting, a server or the probe."""

    total: int
    input: int | None = None

    def prompt_budget(self, max_new_tokens: int) -> int:
        if self.input is not None:
            return min(self.input, self.total - 1)
        quarter = max(1, self.total // 4)
        return self.total - min(max_new_tokens or quarter, quarter)


class Context:
    """Several limits that all hold."""

    def __init__(self, limits: Iterable[Limit]) -> None:
        self._limits = list(limits)
        self.total = min(limit.total for limit in self._limits)
        self.max_input = self.prompt_budget(max_new_tokens=1)

    def prompt_budget(self, max_new_tokens: int) -> int:
        """The length to truncate to, which leaves room for the answer."""
        return min(limit.prompt_budget(max_new_tokens) for limit in self._limits)
