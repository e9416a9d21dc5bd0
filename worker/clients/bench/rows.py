"""The lines of a benchmark's output. Every later release must read them."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from worker.clients.replies import Count
from worker.clients.terminal import remark
from worker.runtime.exits import ConfigError
from worker.runtime.inputs import read_rows

Milliseconds = Annotated[float, Meta(ge=0)]  # NaN, which is within every limit, fails this too.


class Measurement(Struct, omit_defaults=True):
    item_id: str | int | None = None
    text: str | None = None
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    ttft_ms: Milliseconds | None = None
    tpot_ms: Milliseconds | None = None
    latency_ms: Milliseconds | None = None
    finish_reason: str | None = None
    error: str | None = None
    concurrency: int | None = None  # Only in a sweep.

    def __post_init__(self) -> None:
        needed = ["completion_tokens"]
        if self.completion_tokens:
            needed += ["ttft_ms", "latency_ms"] + ["tpot_ms"] * (self.completion_tokens > 1)
        for name in needed:
            if not self.is_error and getattr(self, name) is None:
                raise ValueError(f"A row needs `{name}`, or `error`")

    @property
    def is_error(self) -> bool:
        # Other tools write an empty error both for none and for an exception without a message.
        return bool(self.error) or (self.error == "" and not self.completion_tokens)

    @property
    def is_answered(self) -> bool:
        return not self.is_error and bool(self.completion_tokens)


def read_measurements(path: Path) -> list[Measurement]:
    """Raises ConfigError for any broken row but a torn last one."""
    rows = list(read_rows(path))
    if len(rows) > 1 and rows[-1].problem:
        remark(f"Warning: {path}: {rows.pop().place} is torn, and is left out.")
    try:
        return [row.to(Measurement) for row in rows]
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
