"""Stored responses as one key sees them: its own, and only until they expire."""

import asyncio
import re
import time
from collections import Counter, defaultdict
from contextlib import suppress

import msgspec
from loguru import logger
from msgspec.structs import replace

from worker.coordinator.frontends.conversation import MAX_MESSAGES
from worker.coordinator.frontends.fields import Object
from worker.coordinator.frontends.responses import items
from worker.coordinator.frontends.responses.request import InputItem, ItemReference
from worker.coordinator.frontends.responses.shapes import ResponseBody
from worker.coordinator.frontends.responses.writer import response_id_of
from worker.coordinator.http.bodies import MAX_BODY_BYTES
from worker.coordinator.http.budget import Share
from worker.coordinator.http.errors import RefusalError
from worker.coordinator.store.store import (
    EXPIRIES_PER_CALL,
    Store,
    StoredResponse,
    StoreError,
    Turn,
)
from worker.protocol import codec

KEEP_SECONDS = 5  # An answer waits so long for the store, and then leaves without it.
_EXPIRY_SECONDS = 2
_WARNING_SECONDS = 60

_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{24}")
_WHY_MISSING = "It may be deleted or expired, or was not stored"
_read_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Archive:
    """Its methods raise RefusalError and StoreError."""

    def __init__(self, store: Store, days: float) -> None:
        self.store = store
        self.is_on = days > 0
        self._seconds = days * 86_400
        self._quiet_until = 0.0
        self._undoings: set[asyncio.Task[None]] = set()

    async def find(self, owner: str, response_id: str) -> StoredResponse:
        if found := await self._find(owner, response_id):
            return found
        message = f"There is no response {response_id[:100]!r}. {_WHY_MISSING}."
        raise RefusalError(404, "response_not_found", message)

    async def turns(self, owner: str, response_id: str) -> list[Turn]:
        """The conversation that ends with this response's output."""
        param = "previous_response_id"
        found = await self._find(owner, response_id)
        if found and not found.output:
            raise RefusalError(400, "invalid_request", f"{response_id} has not ended yet.", param)
        turns = found and await self.store.chain(response_id)
        if not turns or self._has_expired(turns[0].created_at):
            missing = f"{response_id[:100]!r}"
            if found:
                missing = f"that {response_id} goes on from"
            message = f"The response {missing} was not found. {_WHY_MISSING}."
            raise RefusalError(400, "previous_response_not_found", message, param)
        return turns

    async def conversation(
        self, owner: str, previous_id: str | None, given: list[InputItem], share: Share
    ) -> tuple[list[InputItem], list[InputItem]]:
        """The earlier items, and the given ones with each reference replaced."""
        body_size, size = share.size, 0

        def add(more: int) -> None:
            nonlocal size
            if (size := size + more) > MAX_BODY_BYTES:
                raise _too_long(f"{MAX_BODY_BYTES // 2**20} MiB")
            share.grow_to(body_size + size)

        earlier: list[InputItem] = []
        for turn in [] if previous_id is None else await self.turns(owner, previous_id):
            add(len(turn.input) + len(turn.output))
            earlier += items.read_items(turn.input) + items.read_items(turn.output)
        if len(earlier) + len(given) > MAX_MESSAGES:
            raise _too_long(f"{MAX_MESSAGES:,} items")

        wanted: dict[str, Counter[str]] = defaultdict(Counter)  # Item ids, by their response.
        for item in given:
            if isinstance(item, ItemReference):
                wanted[response_id_of(item.id)][item.id] += 1
        meant: dict[str, InputItem] = {}
        for response_id, counts in wanted.items():
            held = await self._items_of(owner, response_id)
            for item_id, count in counts.items():
                if item_id not in held:
                    message = f"There is no item {item_id[:100]!r}. {_WHY_MISSING}."
                    raise RefusalError(404, "item_not_found", message, "input")
                add(count * len(data := codec.encode([held[item_id]])))
                [meant[item_id]] = items.read_items(data)
        return earlier, [meant[it.id] if isinstance(it, ItemReference) else it for it in given]

    async def keep(self, owner: str, response: ResponseBody, given: list[InputItem]) -> None:
        """For one that has ended. If that fails, the response says so, and nothing is raised."""
        try:
            async with asyncio.timeout(KEEP_SECONDS):
                await self.store.put(record_of(owner, response, given))
        except (StoreError, TimeoutError) as error:
            response.store = False
            self.warn(error)
            if isinstance(error, TimeoutError):  # The write may yet get through.
                self._undoings.add(undoing := asyncio.create_task(self._undo(response.id)))
                undoing.add_done_callback(self._undoings.discard)

    async def _undo(self, response_id: str) -> None:
        with suppress(StoreError):
            await self.store.delete(response_id)

    async def expire_forever(self) -> None:
        while True:
            try:
                while await self.store.expire(time.time() - self._seconds) == EXPIRIES_PER_CALL:
                    pass
            except StoreError as error:
                self.warn(error)
            await asyncio.sleep(_EXPIRY_SECONDS)

    def warn(self, error: Exception) -> None:
        if self.is_on and time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARNING_SECONDS
            logger.warning("Responses are not kept. {}", str(error) or "The store is too slow")

    async def _find(self, owner: str, response_id: str) -> StoredResponse | None:
        if not (self.is_on and _RESPONSE_ID.fullmatch(response_id)):
            return None
        found = await self.store.get(response_id)
        if found and found.owner == owner and not self._has_expired(found.created_at):
            return found
        return None

    async def _items_of(self, owner: str, response_id: str) -> dict[str, Object]:
        found = await self._find(owner, response_id)
        lists = filter(None, [found.input, found.output] if found else [])
        return {item["id"]: item for data in lists for item in items.read_objects(data)}

    def _has_expired(self, created_at: float) -> bool:
        return created_at < time.time() - self._seconds


def record_of(owner: str, response: ResponseBody, given: list[InputItem]) -> StoredResponse:
    previous_id, added = response.previous_response_id or "", items.encode_input(response.id, given)
    body, output = split(response)
    return StoredResponse(response.id, owner, time.time(), previous_id, added, output, body)


def split(response: ResponseBody) -> tuple[bytes, bytes]:
    """The store's `body` and `output`. Later turns read only the output."""
    has_ended = response.status not in ("queued", "in_progress")
    output = codec.encode(response.output) if has_ended else b""
    return codec.encode(replace(response, output=[])), output


def whole(stored: StoredResponse) -> dict[str, msgspec.Raw]:
    return _read_fields(stored.body) | {"output": msgspec.Raw(stored.output or b"[]")}


def _too_long(limit: str) -> RefusalError:
    message = f"With what it refers to, the conversation is over {limit}. Begin a new one."
    return RefusalError(413, "request_entity_too_large", message, "input")
