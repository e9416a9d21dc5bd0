"""An order's events as chunks. A whole completion is their fold, so the two cannot differ."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from worker.coordinator.frontends.completions.order import Order
from worker.coordinator.frontends.completions.responses import AuxInfo, Completion, Usage
from worker.coordinator.http.choices import Choices
from worker.coordinator.http.metrics import RequestStats
from worker.coordinator.service import Begun, Event
from worker.protocol import to_coordinator
from worker.protocol.to_coordinator import Token

# The first chunk waits this long for a token, so that a generation server's refusal can still be
# an HTTP status.
REFUSAL_WINDOW = 0.5

Chunk = Completion[Any]


class Reply:
    def __init__(self, order: Order, choices: Choices, tally: RequestStats) -> None:
        self.headers: dict[str, str] = {}  # Complete by the first chunk.
        self._request = order.request
        self._writers = order.writers
        self._choices = choices
        self._tally = tally
        self._usages: dict[int, to_coordinator.Usage | None] = {}  # Of the finished choices.
        self._wait_ms = 0.0
        style = order.writers[0]
        answer_id = f"{style.id_prefix}-{uuid.uuid4().hex}"
        self._chunk = partial(
            Completion, answer_id, style.chunk_object, int(time.time()), order.request.model
        )

    async def chunks(self) -> AsyncGenerator[Chunk, None]:
        """Raises ServiceError."""
        begun = await self._choices.begin()
        self.headers["X-Worker-Name"] = begun.worker_name
        self._wait_ms = self._tally.elapsed_ms()
        early = None
        with suppress(TimeoutError):
            async with asyncio.timeout(REFUSAL_WINDOW):
                early = await self._choices.next()

        # Clients list the choices in the order in which they first appear.
        first, *others = (self._chunk([writer.open()]) for writer in self._writers)
        first.truncated, first.debug_info = begun.truncated, begun.debug
        for opening in (first, *others):
            yield opening
        while len(self._usages) < len(self._writers):
            (index, event), early = early or await self._choices.next(), None
            if chunk := self._chunk_for(index, event):
                yield chunk
        wants_usage = self._request.stream_options.include_usage or not self._request.stream
        if wants_usage and self._tally.usage:
            yield self._chunk([], usage=self._tally.usage)

    async def whole(self) -> Chunk:
        """Raises ServiceError."""
        pieces: list[list[Any]] = [[] for _ in self._writers]
        chunks = self.chunks()
        completion = await anext(chunks)
        pieces[0] += completion.choices
        async for chunk in chunks:
            for piece in chunk.choices:
                pieces[piece.index].append(piece)
            completion.truncated = chunk.truncated or completion.truncated
            completion.usage = chunk.usage or completion.usage
            completion.aux_info = chunk.aux_info or completion.aux_info
        choices = [writer.fold(own) for writer, own in zip(self._writers, pieces, strict=True)]
        return replace(completion, object=self._writers[0].whole_object, choices=choices)

    def _chunk_for(self, index: int, event: Event) -> Chunk | None:
        writer = self._writers[index]
        if isinstance(event, Token):
            if self._tally.first_token_ms is None:
                self._tally.first_token_ms = self._tally.elapsed_ms()
            piece = writer.add(event)
            return None if piece is None else self._chunk([piece])
        if isinstance(event, Begun):
            is_another_prompt = index % self._request.n == 0
            is_news = is_another_prompt and event.truncated
            return self._chunk([writer.open()], truncated=True) if is_news else None
        chunk = self._chunk([writer.close(event.reason)])
        self._usages[index] = event.usage
        if len(self._usages) == len(self._writers):
            self._tally.usage = self._total_usage()
            chunk.aux_info = self._aux_info() if self._request.aux_info else None
        return chunk

    def _total_usage(self) -> Usage | None:
        prompt = completion = 0
        for index, usage in self._usages.items():
            if usage is None:
                return None
            prompt += 0 if index % self._request.n else usage.prompt_tokens
            completion += usage.completion_tokens
        return Usage(prompt, completion, prompt + completion)

    def _aux_info(self) -> AuxInfo:
        usage = self._tally.usage
        return AuxInfo(
            cost_time=self._tally.elapsed_ms(),
            first_token_cost_time=self._tally.first_token_ms,
            wait_time=self._wait_ms,
            input_len=usage.prompt_tokens if usage else None,
            output_len=usage.completion_tokens if usage else None,
        )
