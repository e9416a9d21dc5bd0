"""The websockets that workers open."""

import asyncio
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Protocol

from aiohttp import WSCloseCode, WSMsgType, web
from loguru import logger
from msgspec.structs import replace

from worker.coordinator.access.keys import WorkerKeys
from worker.coordinator.service import AbsentWorker
from worker.coordinator.workers.connected_worker import (
    MAX_REASON_LENGTH,
    ConnectedWorker,
    readable_name,
)
from worker.protocol import codec, to_coordinator, to_worker
from worker.runtime.logs import log_bug

INFO_TIMEOUT = 30
CLOSE_TIMEOUT = 2
MAX_MODEL_ID_LENGTH = 256

_KEY_HEADER = "X-API-Key"


class BrokenLinkError(Exception):
    """Ends one link. The message is safe to log."""


@dataclass
class _Caller:
    """Who is at the other end of a link, as far as it has said."""

    key: str
    address: str | None
    key_name: str | None = None
    name: str = "unknown"
    model: str | None = None

    def absence(
        self, model: str | None, state: Literal["left", "refused"], reason: str
    ) -> AbsentWorker:
        now = time.time()
        return AbsentWorker(now, self.name, model, state, reason, self.key_name, self.address)


class WorkerPool(Protocol):
    """Those who give work to the workers."""

    def make_room_for(self, model: str) -> bool:
        """Whether a worker may offer it."""

    def join(self, worker: ConnectedWorker) -> None: ...

    def update(self, worker: ConnectedWorker) -> None:
        """The jobs that it can take may have changed."""

    def leave(self, worker: ConnectedWorker) -> None: ...

    def report_absence(self, absence: AbsentWorker) -> None: ...


class Links:
    """Admits workers, and keeps each in the pool for as long as its link is sound."""

    def __init__(
        self, pool: WorkerPool, keys: WorkerKeys, heartbeat_timeout: float, stall_timeout: float
    ) -> None:
        self._pool = pool
        self._keys = keys
        self._ping_after = heartbeat_timeout * 2 / 3  # aiohttp waits half as long for the pong.
        self._stall_timeout = stall_timeout
        self._sockets: dict[web.WebSocketResponse, _Caller] = {}
        self._dismissed: dict[web.WebSocketResponse, str] = {}  # With the reason.

    async def serve(self, request: web.Request) -> web.StreamResponse:
        socket = web.WebSocketResponse(
            heartbeat=self._ping_after, max_msg_size=to_worker.MAX_FRAME_BYTES, compress=False
        )
        await socket.prepare(request)
        self._sockets[socket] = _Caller(request.headers.get(_KEY_HEADER, ""), request.remote)
        unsent: asyncio.Queue[object] = asyncio.Queue()  # At most a job and a cancel per slot.
        try:
            if worker := await self._register(request, socket, unsent):
                await self._run(socket, worker, unsent)
        except (BrokenLinkError, ConnectionError) as error:
            logger.warning("A worker at {} did not register: {}", request.remote, error)
        finally:
            del self._sockets[socket]
            self._dismissed.pop(socket, None)
        await _close(socket, WSCloseCode.OK)
        if request.transport and request.transport.get_write_buffer_size():
            request.transport.abort()  # A plain close would wait for a dead peer to read.
        return socket

    async def close(self) -> None:
        await self._dismiss(list(self._sockets), WSCloseCode.GOING_AWAY, "its coordinator stopped")

    async def close_revoked(self) -> None:
        """End the links that their key no longer allows. Their answers move to other workers."""
        revoked = [socket for socket, caller in self._sockets.items() if self._objection(caller)]
        await self._dismiss(revoked, WSCloseCode.POLICY_VIOLATION, "its key was revoked")

    def _objection(self, caller: _Caller) -> str | None:
        if not (key := self._keys.admit(caller.key)):
            return "wrong API key"
        return self._keys.objection(key, caller.name, caller.model) if caller.model else None

    async def _dismiss(
        self, sockets: list[web.WebSocketResponse], code: WSCloseCode, reason: str
    ) -> None:
        self._dismissed.update(dict.fromkeys(sockets, reason))
        await asyncio.gather(*(_close(socket, code) for socket in sockets))

    async def _register(
        self, request: web.Request, socket: web.WebSocketResponse, unsent: asyncio.Queue[object]
    ) -> ConnectedWorker | None:
        """None if it is refused."""
        frame_id, caller = str(uuid.uuid4()), self._sockets[socket]
        if key := self._keys.admit(caller.key):
            caller.key_name = key.name
        refusal: to_worker.CoordinatorFrame | None = None
        if request.headers.get("X-Protocol-Version") != to_worker.VERSION:
            reason, refusal = "another protocol version", to_worker.UpgradeProtocol(frame_id)
        elif key is None:
            reason, refusal = "wrong API key", to_worker.WrongApiKey(frame_id)
        else:
            info = await _receive_info(socket)
            if key.is_bound and not info.name:  # Open-Assistant's workers give none.
                info = replace(info, name=key.name)
            caller.name = readable_name(info.name or caller.name)
            caller.model = model = info.config.model_config.model_id
            if not (0 < len(model) <= MAX_MODEL_ID_LENGTH and model.isprintable()):
                reason = f"a model's id must have 1 to {MAX_MODEL_ID_LENGTH} printable characters"
            elif objection := self._objection(caller):
                reason = objection
            elif not self._pool.make_room_for(model):
                reason = "the coordinator serves too many models"
            else:
                worker = ConnectedWorker(info, unsent.put_nowait)
                worker.key_name, worker.address = caller.key_name, caller.address
                caller.name = worker.name
                return worker
        logger.warning("Refused a worker at {}: {}", caller.address, reason)
        # Without its model, or the status would take it for an admitted worker of the same name.
        self._pool.report_absence(caller.absence(None, "refused", reason))
        await _send(socket, refusal or to_worker.Rejection(frame_id, reason, is_safe_to_log=True))
        return None

    async def _run(
        self, socket: web.WebSocketResponse, worker: ConnectedWorker, unsent: asyncio.Queue[object]
    ) -> None:
        model = worker.kind.config.model_id
        self._pool.join(worker)
        logger.info("Worker {} joined: {}, {} at once", worker.name, model, worker.slots)
        reason = "the link closed"
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(_write(socket, unsent))
                tasks.create_task(self._watch(worker))
                await _read(socket, worker, self._pool)
        except* (BrokenLinkError, ConnectionError) as errors:
            reason = str(errors.exceptions[0])[:MAX_REASON_LENGTH]
        except* Exception as errors:
            log_bug("A link failed", errors.exceptions[0])
        finally:
            reason = self._dismissed.get(socket, reason)
            logger.info("Worker {} left: {}", worker.name, reason)
            self._pool.leave(worker)
            self._pool.report_absence(self._sockets[socket].absence(model, "left", reason))
            was_silent = isinstance(socket.exception(), TimeoutError)  # No pong came.
            worker.disconnect(socket in self._dismissed, was_silent)

    async def _watch(self, worker: ConnectedWorker) -> None:
        """Workers have deadlines of their own, so one that outlasts this has lost track."""
        while (patience := worker.end_stalls(self._stall_timeout)) > 0:
            await asyncio.sleep(patience)
        raise BrokenLinkError(f"it did not end a cancelled request in {self._stall_timeout:g} s")


async def _receive_info(socket: web.WebSocketResponse) -> to_coordinator.WorkerInfo:
    try:
        async with asyncio.timeout(INFO_TIMEOUT):
            return to_coordinator.parse_info(await _receive(socket))
    except TimeoutError:
        raise BrokenLinkError(f"no info frame within {INFO_TIMEOUT} s") from None
    except ValueError as error:
        raise BrokenLinkError(f"unreadable info frame: {error}") from None


async def _read(socket: web.WebSocketResponse, worker: ConnectedWorker, pool: WorkerPool) -> None:
    while True:
        try:
            frames = to_coordinator.parse(await _receive(socket))
        except ValueError as error:
            # It may have been part of an answer, so skipping it could leave a hole.
            logger.debug("Unreadable frame from worker {}: {}", worker.name, error)
            raise BrokenLinkError("it sent an unreadable frame") from None
        for frame in frames:
            if worker.receive(frame):
                pool.update(worker)


async def _receive(socket: web.WebSocketResponse) -> str:
    message = await socket.receive()
    if message.type is WSMsgType.TEXT:
        return str(message.data)
    if message.type is WSMsgType.BINARY:
        raise BrokenLinkError("it sent a binary frame")
    raise BrokenLinkError(
        str(message.data) if message.type is WSMsgType.ERROR else "the link closed"
    )


async def _write(socket: web.WebSocketResponse, unsent: asyncio.Queue[object]) -> None:
    while True:
        await _send(socket, await unsent.get())


async def _send(socket: web.WebSocketResponse, frame: object) -> None:
    await socket.send_frame(codec.encode(frame), WSMsgType.TEXT)


async def _close(socket: web.WebSocketResponse, code: WSCloseCode) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(socket.close(code=code), CLOSE_TIMEOUT)
