"""The websockets that workers open, and the sessions that outlive them."""

import asyncio
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, Protocol

from aiohttp import WebSocketError, WSCloseCode, WSMsgType, web
from loguru import logger
from msgspec.structs import replace

from worker import __version__
from worker.coordinator.access.access_policy import AccessPolicy
from worker.coordinator.service import AbsentWorker, process_id
from worker.coordinator.workers.connected_worker import (
    MAX_REASON_LENGTH,
    ConnectedWorker,
    readable_name,
)
from worker.protocol import codec, replay, to_coordinator, to_worker
from worker.protocol.job import ErrorCode
from worker.protocol.to_coordinator import WorkerInfo
from worker.runtime.logs import log_bug

INFO_TIMEOUT = 30
CLOSE_TIMEOUT = 2
MAX_MODEL_ID_LENGTH = 256
_STALL_CHECK_SECONDS = 2


class BrokenLinkError(Exception):
    """Ends a link and its session. The message is safe to log."""


class _RefusedError(Exception):
    def __init__(self, reason: str, frame: to_worker.CoordinatorFrame | None = None) -> None:
        super().__init__(reason)
        self.frame = frame or to_worker.Rejection("", reason, is_safe_to_log=True)


@dataclass(eq=False)
class _Link:
    """A websocket, and who is at its other end as far as it has said."""

    socket: web.WebSocketResponse
    request: web.Request
    key: str
    key_name: str | None = None
    name: str = "unknown"
    model: str | None = None
    dismissal: str | None = None  # Why this end closed it.
    # At most a job and a cancel per slot.
    unsent: asyncio.Queue[object] = field(default_factory=asyncio.Queue)
    is_over: asyncio.Event = field(default_factory=asyncio.Event)

    def abort(self) -> None:
        """Without a closing frame, which would end the session too."""
        if self.request.transport:
            self.request.transport.abort()


_Index = tuple[str, str, str]  # A worker's key, its identity, and which of its offers it is.


@dataclass(eq=False)
class _Session:
    index: _Index
    worker: ConnectedWorker
    link: _Link  # The latest.
    receiver: replay.Receiver = field(default_factory=replay.Receiver)
    expiry: asyncio.TimerHandle | None = None  # While it has no link.


class WorkerPool(Protocol):
    """Those who give work to the workers."""

    def make_room_for(self, model: str) -> bool:
        """Whether a worker may offer it."""

    def update(self, worker: ConnectedWorker) -> None:
        """Its link, or the jobs that it can take, may have changed."""

    def report_absence(self, absence: AbsentWorker) -> None: ...


class Links:
    """Admits workers, and keeps each one's session for a while after its link has dropped."""

    def __init__(
        self, pool: WorkerPool, policy: AccessPolicy, heartbeat: float, stall_timeout: float | None
    ) -> None:
        self._pool = pool
        self._keys, self._resolve = policy.workers, policy.resolve_offer
        self._ping_after = heartbeat * 2 / 3  # aiohttp waits half as long for the pong.
        self._stall_timeout = stall_timeout
        self._links: set[_Link] = set()
        self._sessions: dict[_Index, _Session] = {}
        self._leaving: to_worker.Leaving | None = None

    def count_followers(self) -> int:
        """The sessions that would follow to a successor. Open-Assistant's workers do not."""
        workers = (session.worker for session in self._sessions.values())
        return sum(worker.is_linked and not worker.kind.is_plain for worker in workers)

    def announce_leaving(self, has_successor: bool) -> None:
        """To all workers, now and as they join. Only the first call counts."""
        if not self._leaving:
            self._leaving = to_worker.Leaving("", has_successor)
            for session in self._sessions.values():
                self._tell_if_leaving(session)

    def _tell_if_leaving(self, session: _Session) -> None:
        if self._leaving and not session.worker.kind.is_plain:
            session.link.unsent.put_nowait(self._leaving)

    async def serve(self, request: web.Request) -> web.StreamResponse:
        others = request.headers.get(to_worker.OTHER_SESSIONS_HEADER, "").split()
        if others and any(session.worker.id in others for session in self._sessions.values()):
            return web.Response(status=409, text="This worker is linked here already.")
        socket = web.WebSocketResponse(
            heartbeat=self._ping_after, max_msg_size=to_worker.MAX_FRAME_BYTES, compress=False
        )
        try:
            await socket.prepare(request)
        except ConnectionError:
            return web.Response(status=400, text="The worker hung up during the handshake.")
        self._links.add(link := _Link(socket, request, request.headers.get("X-API-Key", "")))
        try:
            await self._run(link, await self._admit(link))
        except _RefusedError as error:
            logger.warning("Refused a worker at {}: {}", request.remote, error)
            link.model = None  # Or the status would take it for an admitted worker of that name.
            self._report_absence(link, "refused", str(error))
            with suppress(ConnectionError):
                await _send(socket, error.frame)
        except (BrokenLinkError, ConnectionError) as error:
            logger.warning("A worker at {} did not register: {}", request.remote, error)
        finally:
            self._links.remove(link)
            link.is_over.set()
        await _close(socket, WSCloseCode.OK)
        if request.transport and request.transport.get_write_buffer_size():
            link.abort()  # A plain close would wait for a dead peer to read.
        return socket

    async def close(self) -> None:
        await self._dismiss(set(self._links), WSCloseCode.GOING_AWAY, "its coordinator stopped")

    async def close_revoked(self) -> None:
        """End the links that their key no longer allows. Their answers move to other workers."""
        revoked = set(filter(self._objection, self._links))
        await self._dismiss(revoked, WSCloseCode.POLICY_VIOLATION, "its key was revoked")

    def _objection(self, link: _Link) -> str | None:
        if not (key := self._keys.admit(link.key)):
            return "wrong API key"
        return link.model and self._keys.objection(key, link.name, self._resolve(link.model))

    async def _dismiss(self, links: set[_Link], code: WSCloseCode, reason: str) -> None:
        for link in links:
            link.dismissal = reason
        await asyncio.gather(*(_close(link.socket, code) for link in links))

    async def _admit(self, link: _Link) -> WorkerInfo:
        key, upgrade = self._keys.admit(link.key), to_worker.UpgradeProtocol("", to_worker.PROTOCOL)
        link.key_name = key.name if key else None
        if link.request.headers.get("X-Protocol-Version") != to_worker.VERSION:
            raise _RefusedError("another protocol version", upgrade)
        if key is None:
            raise _RefusedError("wrong API key", to_worker.WrongApiKey(""))
        info = await _receive_info(link.socket)
        if key.is_bound and not info.name:  # Open-Assistant's workers give none.
            info = replace(info, name=key.name)
        link.name = readable_name(info.name or link.name)
        if not isinstance(info, WorkerInfo):
            end = "the coordinator" if (info.protocol or 0) > to_worker.PROTOCOL else "the worker"
            releases = f"{readable_name(info.version)}, and the coordinator {__version__}"
            raise _RefusedError(f"it has release {releases}: upgrade {end}", upgrade)
        link.model = model = self._resolve(info.config.model_config.model_id)
        if not (0 < len(model) <= MAX_MODEL_ID_LENGTH and model.isprintable()):
            limit = f"1 to {MAX_MODEL_ID_LENGTH} printable characters"
            raise _RefusedError(f"a model's id must have {limit}")
        if objection := self._objection(link):
            raise _RefusedError(objection)
        if not self._pool.make_room_for(model):
            raise _RefusedError("the coordinator serves too many models")
        return info

    async def _run(self, link: _Link, info: WorkerInfo) -> None:
        session, unsent = await self._find_session(link, info), link.unsent
        worker, is_back = session.worker, session.worker.id == info.session
        worker.key_name, worker.address = link.key_name, link.request.remote
        link.name, news = worker.name, "is back" if is_back else "joined"
        logger.info("Worker {} {}: {}, {} at once", worker.name, news, link.model, worker.slots)
        reason, may_return = "its link was lost", False
        try:
            worker.link(unsent.put_nowait, session.receiver.received if is_back else None)
            self._tell_if_leaving(session)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(_write(link.socket, unsent))
                tasks.create_task(self._watch(worker))
                await _read(link.socket, session, unsent)
        except* BrokenLinkError as errors:
            reason = str(errors.exceptions[0])[:MAX_REASON_LENGTH]
        except* (ConnectionError, asyncio.CancelledError):  # aiohttp cancels on a lost connection.
            may_return = not (worker.kind.is_plain or link.dismissal)
        except* Exception as errors:
            log_bug("A link failed", errors.exceptions[0])
        reason = link.dismissal or reason
        logger.info("Worker {} left: {}", worker.name, reason)
        self._report_absence(link, "left", reason, process_id(worker.identity))
        worker.unlink()
        if may_return:
            link.abort()
            cause = f"its link was lost, and it did not return in {replay.GRACE_SECONDS} s"
            later = asyncio.get_running_loop().call_later
            session.expiry = later(replay.GRACE_SECONDS, self._end, session, "link_lost", cause)
        else:
            self._end(session, "interrupted" if link.dismissal else "link_lost", reason)

    async def _find_session(self, link: _Link, info: WorkerInfo) -> _Session:
        index = link.key, info.identity or uuid.uuid4().hex, info.offer
        # The worker may be the first to notice that its last link is dead.
        while (session := self._sessions.get(index)) and not session.link.is_over.is_set():
            session.link.abort()
            await session.link.is_over.wait()
        if session and session.expiry and session.worker.id == info.session:
            session.expiry.cancel()
            session.link = link
            return session
        if session:
            self._end(session, "link_lost", "its link was lost, and it gave up its jobs")
        session = _Session(index, ConnectedWorker(info, self._pool.update, link.model), link)
        self._sessions[index] = session
        return session

    def _end(self, session: _Session, code: ErrorCode, cause: str) -> None:
        if session.expiry:
            session.expiry.cancel()
        del self._sessions[session.index]
        session.worker.end(code, cause)

    async def _watch(self, worker: ConnectedWorker) -> None:
        while worker.check_for_stalls(limit := self._stall_timeout):
            model = self._resolve(worker.offered.model_id)
            if model != worker.kind.config.model_id and not worker.running:
                raise BrokenLinkError(f"it has to join again, as its model is now called {model}")
            await asyncio.sleep(min(_STALL_CHECK_SECONDS, limit / 4 if limit else float("inf")))
        raise BrokenLinkError("it did not end a cancelled request")

    def _report_absence(
        self, link: _Link, state: Literal["left", "refused"], reason: str, process: str = ""
    ) -> None:
        who = link.key_name, link.request.remote, process
        self._pool.report_absence(
            AbsentWorker(time.time(), link.name, link.model, state, reason, *who)
        )


async def _receive_info(socket: web.WebSocketResponse) -> to_coordinator.Greeting:
    try:
        async with asyncio.timeout(INFO_TIMEOUT):
            return to_coordinator.parse_info(await _receive(socket))
    except TimeoutError:
        raise BrokenLinkError(f"no info frame within {INFO_TIMEOUT} s") from None
    except ValueError as error:
        raise BrokenLinkError(f"unreadable info frame: {error}") from None


async def _read(
    socket: web.WebSocketResponse, session: _Session, unsent: asyncio.Queue[object]
) -> None:
    worker, receiver = session.worker, session.receiver
    while True:
        message = await _receive(socket)
        try:
            frames = to_coordinator.parse(message)
        except ValueError as error:
            # It may have been part of an answer, so skipping it could leave a hole.
            logger.debug("Unreadable frame from worker {}: {}", worker.name, error)
            raise BrokenLinkError("it sent an unreadable frame") from None
        if receiver.count(len(message)) and not worker.kind.is_plain:
            unsent.put_nowait(to_worker.Acknowledge("", receiver.received))
        for frame in frames:
            worker.receive(frame)


async def _receive(socket: web.WebSocketResponse) -> str:
    """Raises ConnectionError where the network may be at fault."""
    message = await socket.receive()
    if message.type is WSMsgType.TEXT:
        return str(message.data)
    if message.type is WSMsgType.BINARY:
        raise BrokenLinkError("it sent a binary frame")
    if message.type is WSMsgType.CLOSE:
        raise BrokenLinkError("it closed its link")
    if isinstance(message.data, WebSocketError):
        raise BrokenLinkError(str(message.data))
    raise ConnectionError("the link was lost")


async def _write(socket: web.WebSocketResponse, unsent: asyncio.Queue[object]) -> None:
    while True:
        await _send(socket, await unsent.get())


async def _send(socket: web.WebSocketResponse, frame: object) -> None:
    await socket.send_frame(codec.encode(frame), WSMsgType.TEXT)


async def _close(socket: web.WebSocketResponse, code: WSCloseCode) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(socket.close(code=code), CLOSE_TIMEOUT)
