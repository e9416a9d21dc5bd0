"""One websocket connection to a coordinator."""

import contextlib
import socket
from collections.abc import Sequence
from time import monotonic
from typing import Any, cast
from urllib.parse import unquote, urlsplit

import gevent
import websocket
from gevent.event import Event
from gevent.pool import Group
from loguru import logger
from websocket import ABNF

from worker.daemon.outbox import Outbox
from worker.protocol import to_worker
from worker.runtime import network
from worker.runtime.exits import ConfigError

_CONNECT_SECONDS = 10
_PINGS_PER_TIMEOUT = 3
_WRITE_BYTES = 2**16
_BLOCKED_WRITE_SECONDS = 0.02
_HANG_UPS = (websocket.WebSocketConnectionClosedException, ConnectionResetError)
_TRY_WSS = "if that port speaks TLS, use wss:// in BACKEND_URL"


class LinkError(Exception):
    """The link is over, or never came up."""


class ClosedError(LinkError):
    """One end meant to close it, so its session is over too."""


class AlreadyLinkedError(LinkError):
    """That coordinator has another session of this worker."""


class RefusedError(LinkError):
    """The coordinator will not have this worker's name, or its model."""


class WrongKeyError(LinkError):
    def __init__(self) -> None:
        super().__init__("the coordinator rejected the key; check API_KEY")


def raise_if_refusal(frame: to_worker.Command) -> None:
    """For the frames with which a coordinator turns a worker away."""
    match frame:
        case to_worker.Rejection(is_safe_to_log=True):
            raise RefusedError(f"the coordinator refused this worker: {frame.error}")
        case to_worker.Rejection():
            logger.debug("The coordinator's error: {}", frame.error)
            raise LinkError("the coordinator reported an error")
        case to_worker.WrongApiKey():
            raise WrongKeyError
        case to_worker.UpgradeProtocol():
            raise ConfigError("The coordinator needs a newer protocol: upgrade this worker")


class _Socket(websocket.WebSocket):
    """Sends its pongs through the outbox too, so that reading never waits for a write."""

    outbox: Outbox

    def send_frame(self, frame: ABNF) -> int:
        self.outbox.put_control(frame)
        return len(frame.data)


class _Timed:
    """A socket that notes when bytes last came, since a large frame may take long to arrive."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.heard_at = monotonic()

    def recv(self, size: int) -> bytes:
        data = self._connection.recv(size)
        self.heard_at = monotonic()
        return data

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)


class Link:
    """Carries frames both ways, and notices when the coordinator has gone silent."""

    def __init__(
        self,
        url: str,
        api_key: str,
        heartbeat_timeout: float,
        outbox: Outbox,
        other_sessions: Sequence[str] = (),
    ) -> None:
        """Connects. Raises LinkError."""
        headers = {"X-API-Key": api_key, "X-Protocol-Version": to_worker.VERSION}
        if other_sessions:
            headers[to_worker.OTHER_SESSIONS_HEADER] = " ".join(other_sessions)
        self._websocket = _connect(url, headers, outbox)
        self._outbox = outbox
        outbox.attach(self._try_write)
        self._socket = cast(socket.socket, self._websocket.sock)
        self._socket.settimeout(None)
        self._heartbeat_timeout = heartbeat_timeout
        self._reading = _Timed(self._socket)
        self._websocket.sock = cast(socket.socket, self._reading)
        self._problem: str | None = None
        self._mark = b""
        self._has_caught_up = Event()
        self._helpers = Group()
        self._helpers.spawn(self._write)
        self._helpers.spawn(self._beat)

    def receive(self) -> bytes:
        """The next message. Raises LinkError."""
        while True:
            try:
                opcode, data = self._websocket.recv_data(control_frame=True)
            except (websocket.WebSocketException, OSError) as error:
                raise LinkError(self._problem or f"the connection was lost ({error})") from None
            if opcode == ABNF.OPCODE_PONG and data == self._mark:
                self._has_caught_up.set()
            if opcode == ABNF.OPCODE_CLOSE:
                raise ClosedError("the coordinator closed the connection")
            if opcode in (ABNF.OPCODE_TEXT, ABNF.OPCODE_BINARY):
                return data if isinstance(data, bytes) else data.encode()

    def mark(self) -> Event:
        """The event is set once the coordinator has read all that was sent so far."""
        self._mark, self._has_caught_up = repr(monotonic()).encode(), Event()
        self._websocket.ping(self._mark)
        return self._has_caught_up

    def say_goodbye(self) -> None:
        """Once the coordinator has read all that was sent, `receive` raises."""
        self._websocket.send_close()

    def close(self) -> None:
        gevent.sleep(0)  # Lets the writer answer a closing frame.
        self._helpers.kill()
        self._outbox.attach(None)
        self._socket.close()

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # The reader finds out why.
            while True:
                data = memoryview(self._outbox.take())
                for start in range(0, len(data), _WRITE_BYTES):
                    began = monotonic()
                    self._socket.sendall(data[start : start + _WRITE_BYTES])
                    # Our pings queue behind the data, but only a live reader unblocks a write.
                    if (now := monotonic()) - began > _BLOCKED_WRITE_SECONDS:
                        self._reading.heard_at = now

    def _try_write(self, data: bytes) -> int:
        self._socket.settimeout(0)
        try:
            return self._socket.send(data[:_WRITE_BYTES])
        except OSError:  # Full, or broken: the writer deals with both.
            return 0
        finally:
            self._socket.settimeout(None)

    def _beat(self) -> None:
        timeout = self._heartbeat_timeout
        while (left := self._reading.heard_at + timeout - monotonic()) > 0:
            gevent.sleep(min(left, timeout / _PINGS_PER_TIMEOUT))
            self._websocket.ping()
        self._problem = f"the coordinator was silent for {timeout:g} s"
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


def _connect(url: str, headers: dict[str, str], outbox: Outbox) -> _Socket:
    is_plain = not url.startswith("wss")
    connection = _Socket(
        sslopt=None if is_plain else {"context": network.tls_context()},
        skip_utf8_validation=True,  # It is slow in Python, and the JSON decoder checks anyway.
    )
    connection.outbox = outbox
    try:
        with gevent.Timeout(2 * _CONNECT_SECONDS, TimeoutError("timed out")):
            connection.connect(  # type: ignore[no-untyped-call]
                url + to_worker.PATH,
                header=headers,
                timeout=_CONNECT_SECONDS,
                redirect_limit=0,  # The key would follow a redirect anywhere.
                **_proxy_options(url),
            )
    except websocket.WebSocketBadStatusException as error:
        if b"keys_required" in (error.resp_body or b""):
            problem = "it has no WORKER_API_KEYS, so it admits only direct links to localhost"
            raise LinkError(problem) from None
        if error.status_code in (401, 403):
            raise WrongKeyError from None
        if error.status_code == 409 and to_worker.OTHER_SESSIONS_HEADER in headers:
            raise AlreadyLinkedError from None
        advice = _TRY_WSS if error.status_code == 400 and is_plain else "check BACKEND_URL"
        raise LinkError(f"it answered HTTP {error.status_code}; {advice}") from None
    except (websocket.WebSocketException, OSError, ValueError) as error:
        if is_plain and isinstance(error, _HANG_UPS):
            raise LinkError(f"it hung up without an answer; {_TRY_WSS}") from None
        raise LinkError(network.explain_tls(error, "ws") or f"cannot connect ({error})") from None
    return connection


def _proxy_options(url: str) -> dict[str, Any]:
    if not (proxy := network.proxy_for(url)):
        # Without a host, the library drops this list and asks the environment by its own rules.
        return {"http_proxy_host": "unused", "http_no_proxy": ["*"]}
    parts = urlsplit(proxy)
    credentials = (unquote(parts.username or ""), unquote(parts.password or ""))
    return {
        "http_proxy_host": parts.hostname,
        "http_no_proxy": [" "],  # No host's name. An empty list would bring in NO_PROXY again.
        "http_proxy_port": parts.port or 80,
        "http_proxy_auth": credentials if parts.username else None,
    }
