"""Times one streamed answer as a line of the output. Every later release must read the lines."""

from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

from msgspec import Meta, Struct

from worker.clients.bench.items import Item
from worker.clients.client import ApiError, Client
from worker.clients.response_bodies import Count
from worker.clients.terminal import remark
from worker.runtime.exits import ConfigError
from worker.runtime.inputs import read_rows

Milliseconds = Annotated[float, Meta(ge=0)]  # NaN, which is within every limit, fails this too.


class Measurement(Struct, omit_defaults=True):
    """One item's answer and its timings, or its error."""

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


def measure(
    client: Client, fields: dict[str, Any], item: Item, clock: Callable[[], float] = perf_counter
) -> Measurement:
    """A failure is a row with an error. It is not retried, which would hide it."""
    body = fields | item.question | {"temperature": 0, "stream_options": {"include_usage": True}}
    pieces = []
    first = usage = finish_reason = None
    start = clock()
    try:
        for chunk in client.stream(body):
            usage = chunk.usage or usage
            for choice in chunk.choices:
                finish_reason = choice.finish_reason or finish_reason
                # Reasoning counts as text here, because it counts in completion_tokens.
                if choice.content or choice.reasoning or choice.calls_tools:
                    first = clock() if first is None else first
                    pieces.append(choice.content)
    except ApiError as error:
        return Measurement(item.item_id, error=str(error))
    end = clock()
    first = end if first is None else first
    tokens = (usage and usage.completion_tokens) or len(pieces)
    return Measurement(
        item.item_id,
        text="".join(pieces),
        prompt_tokens=usage.prompt_tokens if usage else None,
        completion_tokens=tokens,
        ttft_ms=round((first - start) * 1000, 1),
        tpot_ms=round((end - first) * 1000 / (tokens - 1), 3) if tokens > 1 else 0.0,
        latency_ms=round((end - start) * 1000, 1),
        finish_reason=finish_reason,
    )
