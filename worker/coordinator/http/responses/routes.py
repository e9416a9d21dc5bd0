"""The routes under /v1/responses."""

import time
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import replace

from worker.coordinator.access.keys import KeyRules
from worker.coordinator.frontends.blocks import new_id
from worker.coordinator.frontends.endpoints import RESPONSES
from worker.coordinator.frontends.responses import items
from worker.coordinator.frontends.responses.request import (
    InputItem,
    ResponseRequest,
    build,
    build_count,
    read,
)
from worker.coordinator.http.bodies import read_body, read_query
from worker.coordinator.http.budget import Share
from worker.coordinator.http.errors import RefusalError
from worker.coordinator.http.event_stream import HEADERS
from worker.coordinator.http.gate import Gate
from worker.coordinator.http.handler import RequestHandler
from worker.coordinator.http.record import RECORD
from worker.coordinator.http.responses.archive import Archive, whole
from worker.coordinator.http.responses.background import Background
from worker.coordinator.http.responses.journal import Order
from worker.coordinator.http.views import PRIVATE
from worker.coordinator.http.whole_response import send_gradually, send_whole
from worker.coordinator.scheduler.scheduler import Scheduler
from worker.coordinator.service import ServiceError
from worker.coordinator.store.store import StoredResponse
from worker.protocol.job import invalid


class RetrieveQuery(Struct):
    stream: bool = False
    starting_after: Annotated[int, Meta(ge=-1, lt=2**31)] = -1


class ItemsQuery(Struct):
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None


class _Kind(Struct):
    background: bool = False


class ResponseRoutes:
    def __init__(
        self,
        handler: RequestHandler,
        scheduler: Scheduler,
        archive: Archive,
        background: Background,
        keepalive_interval: float,
    ) -> None:
        self._handler, self._scheduler = handler, scheduler
        self._archive, self._background = archive, background
        self._keepalive_interval = keepalive_interval

    def routes(self, gate: Gate) -> Iterator[web.RouteDef]:
        yield web.post("/v1/responses", gate.guard(self._create, runs_jobs=True))
        yield web.post("/v1/responses/input_tokens", gate.guard(self._count, runs_jobs=True))
        yield web.get("/v1/responses/{id}", gate.guard(self._retrieve))
        yield web.delete("/v1/responses/{id}", gate.guard(self._delete))
        yield web.post("/v1/responses/{id}/cancel", gate.guard(self._cancel))
        yield web.get("/v1/responses/{id}/input_items", gate.guard(self._list_items))

    async def _create(self, request: web.Request, key: KeyRules) -> web.StreamResponse:
        handler, record = self._handler, request[RECORD]
        with Share(handler.bodies, key.name) as share:
            asked, given = await self._read(request, key, share)
            if asked.background and not asked.store:
                raise invalid("background", "cannot be combined with store: false")
            if asked.background and not self._archive.is_on:
                raise invalid("background", "needs the store, but COORDINATOR_STORE_DAYS is 0")
            asked.store &= self._archive.is_on
            identity = new_id("resp"), int(time.time())
            parsed = build(asked, handler.parse_options, *identity)[0]
            if not asked.background:
                keep = partial(self._keep, key.name, given) if asked.store else None
                return await handler.respond(RESPONSES, request, parsed, key, share, keep)
            handler.admit(request, parsed, key)
            await self._require_model(record.stats.model)
            asked.truncate = asked.truncates(handler.parse_options)
            trace = record.span.context if record.span else {}
            order = Order(*identity, record.id, key.name, record.stats.model, asked, trace)
            stored = await self._background.accept(order, given)
            record.runs_jobs = False  # Whoever ends the job counts it.
        is_streamed, response_id, body = parsed.stream, stored.id, whole(stored)
        del asked, given, order, parsed, stored  # A stream may last for days, outside the budget.
        if is_streamed:
            return await send_gradually(request, self._events(response_id, 0), HEADERS)
        return await send_whole(request, body, PRIVATE)

    async def _count(self, request: web.Request, key: KeyRules) -> web.StreamResponse:
        with Share(self._handler.bodies, key.name) as share:
            parsed = build_count((await self._read(request, key, share))[0])
            return await self._handler.respond(RESPONSES, request, parsed, key, share)

    async def _retrieve(self, request: web.Request, key: KeyRules) -> web.StreamResponse:
        query, stored = read_query(request, RetrieveQuery), await self._find(request, key)
        if not query.stream:
            return await send_whole(request, whole(stored), PRIVATE)
        if not await self._archive.store.events(stored.id, 0):
            raise invalid("stream", "needs a response that was made with background and stream")
        events = self._events(stored.id, query.starting_after + 1)
        return await send_gradually(request, events, HEADERS)

    async def _delete(self, request: web.Request, key: KeyRules) -> web.StreamResponse:
        stored = await self._find(request, key)
        if not stored.output:
            await self._background.cancel(stored.id)
        await self._archive.store.delete(stored.id)
        return await send_whole(request, items.DeletedResponse(stored.id), PRIVATE)

    async def _cancel(self, request: web.Request, key: KeyRules) -> web.StreamResponse:
        stored = await self._find(request, key)
        if not msgspec.json.decode(stored.body, type=_Kind).background:
            message = "Only a response that was made with background can be cancelled."
            raise RefusalError(400, "invalid_request", message)
        await self._background.cancel(stored.id)
        return await send_whole(request, whole(await self._find(request, key)), PRIVATE)

    async def _list_items(self, request: web.Request, key: KeyRules) -> web.StreamResponse:
        query, stored = read_query(request, ItemsQuery), await self._find(request, key)
        turns = stored.previous_id and await self._archive.turns(key.name, stored.previous_id)
        lists = [data for turn in turns or () for data in (turn.input, turn.output)]
        listed = [item for data in [*lists, stored.input] for item in items.read_objects(data)]
        if query.order == "desc":
            listed.reverse()
        ids = [None, *(item["id"] for item in listed)]
        if query.after not in ids:
            raise invalid("after", "is not one of this response's input items")
        rest = listed[ids.index(query.after) :]
        page = rest[: query.limit]
        first, last = (page[0]["id"], page[-1]["id"]) if page else (None, None)
        body = items.ItemList(page, first, last, has_more=len(rest) > len(page))
        return await send_whole(request, body, PRIVATE)

    async def _read(
        self, request: web.Request, key: KeyRules, share: Share
    ) -> tuple[ResponseRequest, list[InputItem]]:
        """The request with the whole conversation as its input, and the items that it adds."""
        asked = read(await read_body(request, share), self._handler.parse_options)
        earlier, given = await self._archive.conversation(
            key.name, asked.previous_response_id, asked.items, share
        )
        return replace(asked, input=earlier + given), given

    async def _find(self, request: web.Request, key: KeyRules) -> StoredResponse:
        return await self._archive.find(key.name, request.match_info["id"])

    async def _keep(self, owner: str, given: list[InputItem], chunks: list[Any]) -> None:
        await self._archive.keep(owner, chunks[-1].response, given)

    async def _require_model(self, model: str) -> None:
        """A job may wait for a fleet that has no worker yet, but a mistyped name would for days."""
        try:
            if not self._scheduler.knows(model) and self._scheduler.has_offers:
                await self._scheduler.find_queue(model)
        except ServiceError as error:
            if error.code == "model_not_found":
                raise

    async def _events(self, response_id: str, start: int) -> AsyncIterator[bytes]:
        """Raises StoreError, as an event that told of the failure would take a number."""
        sent_at = time.monotonic()
        async for events in self._background.follow(response_id, start):
            if events or time.monotonic() - sent_at >= self._keepalive_interval:
                yield b"".join(events) or RESPONSES.keep_alive
                sent_at = time.monotonic()
