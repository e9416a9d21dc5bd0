"""The websockets that workers open."""

import asyncio
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from aiohttp import WSCloseCode, WSMsgType, web
from loguru import logger

from worker.coordinator.access.keys import Keys
from worker.coordinator.workers.connected_worker import ConnectedWorker
from worker.protocol import codec, to_coordinator, to_worker
from worker.runtime.logs import log_bug

INFO_TIMEOUT = 30
CLOSE_TIMEOUT = 2

_KEY_HEADER = "X-API-Key"


class BrokenLinkError(Exception):
    """Ends one link. The message is safe to log."""


class WorkerPool(Protocol):
    """Those who give work to one model's workers."""

    def join(self, worker: ConnectedWorker) -> None: ...

    def update(self, worker: ConnectedWorker) -> None:
        """Its room may have changed."""

    def leave(self, worker: ConnectedWorker) -> None: ...


class Links:
    """Admits workers, and keeps each in its model's pool for as long as its link is sound."""

    def __init__(
        self,
        find_pool: Callable[[str], WorkerPool],
        keys: Keys,
        heartbeat_timeout: float,
        stall_timeout: float,
    ) -> None:
        self._find_pool = find_pool
        self._keys = keys
        self._ping_after = heartbeat_timeout * 2 / 3  # aiohttp waits half as long for the pong.
        self._stall_timeout = stall_timeout
        self._sockets: dict[web.WebSocketResponse, str] = {}  # With the key that each offered.

    async def serve(self, request: web.Request) -> web.StreamResponse:
        socket = web.WebSocketResponse(
            heartbeat=self._ping_after, max_msg_size=to_worker.MAX_FRAME_BYTES, compress=False
        )
        await socket.prepare(request)
        self._sockets[socket] = request.headers.get(_KEY_HEADER, "")
        try:
            if refusal := self._refusal(request):
                await _send(socket, refusal)
            else:
                await self._run(socket, await _receive_info(socket))
        except (BrokenLinkError, ConnectionError) as error:
            logger.warning("A worker at {} did not register: {}", request.remote, error)
        finally:
            del self._sockets[socket]
        await _close(socket, WSCloseCode.OK)
        if request.transport and request.transport.get_write_buffer_size():
            request.transport.abort()  # A plain close would wait for a dead peer to read.
        return socket

    async def close(self) -> None:
        await asyncio.gather(*(_close(socket, WSCloseCode.GOING_AWAY) for socket in self._sockets))

    async def close_revoked(self) -> None:
        """End the links whose key is no longer valid. Their answers move to other workers."""
        revoked = [socket for socket, key in self._sockets.items() if not self._keys.admit(key)]
        await asyncio.gather(*(_close(socket, WSCloseCode.POLICY_VIOLATION) for socket in revoked))

    def _refusal(self, request: web.Request) -> to_worker.CoordinatorFrame | None:
        if request.headers.get("X-Protocol-Version") != to_worker.VERSION:
            logger.warning("Refused a worker at {}: another protocol version", request.remote)
            return to_worker.UpgradeProtocol(str(uuid.uuid4()))
        if not self._keys.admit(request.headers.get(_KEY_HEADER, "")):
            logger.warning("Refused a worker at {}: wrong API key", request.remote)
            return to_worker.WrongApiKey(str(uuid.uuid4()))
        return None

    async def _run(self, socket: web.WebSocketResponse, info: to_coordinator.WorkerInfo) -> None:
        unsent: asyncio.Queue[object] = asyncio.Queue()  # At most a job and a cancel per slot.
        worker = ConnectedWorker(info, unsent.put_nowait)
        model = worker.features.config.model_id
        pool = self._find_pool(model)
        pool.join(worker)
        logger.info("Worker {} joined: {}, {} at once", worker.name, model, worker.slots)
        reason = "the link closed"
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(_write(socket, unsent))
                tasks.create_task(self._watch(worker))
                await _read(socket, worker, pool)
        except* (BrokenLinkError, ConnectionError) as errors:
            reason = str(errors.exceptions[0])
        except* Exception as errors:
            log_bug("A link failed", errors.exceptions[0])
        finally:
            logger.info("Worker {} left: {}", worker.name, reason)
            pool.leave(worker)
            worker.disconnect()

    async def _watch(self, worker: ConnectedWorker) -> None:
        """Workers have deadlines of their own, so one that outlasts this has lost track."""
        while (patience := self._stall_timeout - worker.longest_silence()) > 0:
            await asyncio.sleep(patience)
        raise BrokenLinkError(f"a request made no progress for {self._stall_timeout:g} s")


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
            frame = to_coordinator.parse(await _receive(socket))
        except ValueError as error:
            # It may have been part of an answer, so skipping it could leave a hole.
            logger.debug("Unreadable frame from worker {}: {}", worker.name, error)
            raise BrokenLinkError("it sent an unreadable frame") from None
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
