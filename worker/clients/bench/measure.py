"""Times one streamed answer."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from worker.clients.bench.items import Item
from worker.clients.bench.rows import Measurement
from worker.clients.client import ApiError, Client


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
