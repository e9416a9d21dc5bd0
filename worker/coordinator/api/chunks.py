"""An answer as OpenAI's chunks. A whole completion is their fold, so the two cannot differ."""

import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

from worker.coordinator.service import Begun, Event, Finished
from worker.protocol.to_coordinator import Token, Usage

Chunk = dict[str, Any]


async def chat_chunks(
    model: str, begun: Begun, events: AsyncIterator[Event], include_usage: bool
) -> AsyncIterator[Chunk]:
    head = {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion.chunk",
        "created": int(time.time()),
        "model": model,
    }

    def chunk(delta: dict[str, str], finish_reason: str | None = None) -> Chunk:
        return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    yield chunk({"role": "assistant", "content": ""}) | {"truncated": begun.truncated}
    async for event in events:
        if isinstance(event, Token) and (delta := _delta(event)):
            yield chunk(delta)
        elif isinstance(event, Finished):
            yield chunk({}, "length" if event.reason == "length" else "stop")
            if include_usage and event.usage:
                yield head | {"choices": [], "usage": _usage(event.usage)}


async def fold(chunks: AsyncIterator[Chunk]) -> dict[str, Any]:
    completion: dict[str, Any] = {}
    pieces: defaultdict[str, list[str]] = defaultdict(list)
    finish_reason = None
    async for chunk in chunks:
        completion |= chunk
        for choice in chunk["choices"]:
            finish_reason = choice["finish_reason"]
            for name, piece in choice["delta"].items():
                pieces[name].append(piece)
    message = {name: "".join(parts) for name, parts in pieces.items()}
    choice = {"index": 0, "message": message, "finish_reason": finish_reason, "logprobs": None}
    return completion | {"object": "chat.completion", "choices": [choice]}


def _delta(token: Token) -> dict[str, str]:
    delta = {"content": token.text} if token.text else {}
    if token.reasoning:
        delta["reasoning_content"] = token.reasoning
    return delta


def _usage(usage: Usage) -> dict[str, int]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
