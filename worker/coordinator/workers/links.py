"""The websockets that workers open."""

import asyncio
import uuid
from collections.abc import Callable
from contextlib import suppress

from aiohttp import WSCloseCode, WSMsgType, web
from loguru import logger

from worker.coordinator.access.keys import Keys
from worker.coordinator.workers.connected_worker import ConnectedWorker
from worker.coordinator.workers.pool import WorkerPool
from worker.protocol import codec, to_coordinator, to_worker
from worker.runtime.logs import log_bug

INFO_TIMEOUT = 30
CLOSE_TIMEOUT = 2

_KEY_HEADER = "X-API-Key"


class LinkError(Exception):
    """Ends one link. The message is safe to log."""


class Links:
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
                await self._employ(socket, await _receive_info(socket))
        except (LinkError, ConnectionError) as error:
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

    def _refusal(self, request: web.Request) -> to_worker.Frame | None:
        if request.headers.get("X-Protocol-Version") != to_worker.VERSION:
            logger.warning("Refused a worker at {}: another protocol version", request.remote)
            return to_worker.UpgradeProtocol(str(uuid.uuid4()))
        if not self._keys.admit(request.headers.get(_KEY_HEADER, "")):
            logger.warning("Refused a worker at {}: wrong API key", request.remote)
            return to_worker.WrongApiKey(str(uuid.uuid4()))
        return None

    async def _employ(self, socket: web.WebSocketResponse, info: to_coordinator.WorkerInfo) -> None:
        outbox: asyncio.Queue[object] = asyncio.Queue()  # At most a job and a cancel per slot.
        member = ConnectedWorker(info, outbox.put_nowait)
        model = member.config.model_id
        pool = self._find_pool(model)
        pool.join(member)
        logger.info("Worker {} joined: {}, {} at once", member.name, model, member.slots)
        reason = "the link closed"
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(_write(socket, outbox))
                tasks.create_task(self._watch(member))
                await _read(socket, member, pool)
        except* (LinkError, ConnectionError) as errors:
            reason = str(errors.exceptions[0])
        except* Exception as errors:
            log_bug("A link failed", errors.exceptions[0])
        finally:
            logger.info("Worker {} left: {}", member.name, reason)
            pool.leave(member)

    async def _watch(self, member: ConnectedWorker) -> None:
        """Workers have deadlines of their own, so one that outlasts this has lost track."""
        while (patience := self._stall_timeout - member.longest_silence()) > 0:
            await asyncio.sleep(patience)
        raise LinkError(f"a request made no progress for {self._stall_timeout:g} s")


async def _receive_info(socket: web.WebSocketResponse) -> to_coordinator.WorkerInfo:
    try:
        async with asyncio.timeout(INFO_TIMEOUT):
            return to_coordinator.parse_info(await _receive(socket))
    except TimeoutError:
        raise LinkError(f"no info frame within {INFO_TIMEOUT} s") from None
    except ValueError as error:
        raise LinkError(f"unreadable info frame: {error}") from None


async def _read(socket: web.WebSocketResponse, member: ConnectedWorker, pool: WorkerPool) -> None:
    while True:
        try:
            frame = to_coordinator.parse(await _receive(socket))
        except ValueError as error:
            # It may have been part of an answer, so skipping it could leave a hole.
            logger.debug("Unreadable frame from worker {}: {}", member.name, error)
            raise LinkError("it sent an unreadable frame") from None
        pool.receive(member, frame)


async def _receive(socket: web.WebSocketResponse) -> str:
    message = await socket.receive()
    if message.type is WSMsgType.TEXT:
        return str(message.data)
    if message.type is WSMsgType.BINARY:
        raise LinkError("it sent a binary frame")
    raise LinkError(str(message.data) if message.type is WSMsgType.ERROR else "the link closed")


async def _write(socket: web.WebSocketResponse, outbox: asyncio.Queue[object]) -> None:
    while True:
        await _send(socket, await outbox.get())


async def _send(socket: web.WebSocketResponse, frame: object) -> None:
    await socket.send_frame(codec.encode(frame), WSMsgType.TEXT)


async def _close(socket: web.WebSocketResponse, code: WSCloseCode) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(socket.close(code=code), CLOSE_TIMEOUT)
