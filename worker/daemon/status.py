"""/healthz, /readyz and /metrics."""

from collections.abc import Callable
from typing import Any

from gevent.pywsgi import WSGIServer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from worker.daemon.metrics import WorkerMetrics
from worker.runtime.environment import HostPort
from worker.runtime.exits import ExitError

_MAX_CONNECTIONS = 256
_IDLE_SECONDS = 30


class _Server(WSGIServer):
    def handle(self, sock: Any, address: Any) -> None:
        sock.settimeout(_IDLE_SECONDS)
        super().handle(sock, address)


def serve(
    address: HostPort, metrics: WorkerMetrics, why_not_ready: Callable[[], str | None]
) -> None:
    """Listens in the background."""

    def application(environ: dict[str, Any], start_response: Any) -> list[bytes]:
        status, content_type, body = "200 OK", "text/plain; charset=utf-8", b"ok\n"
        match environ["PATH_INFO"]:
            case "/healthz":
                pass
            case "/readyz":
                if reason := why_not_ready():
                    status, body = "503 Service Unavailable", f"{reason}\n".encode()
            case "/metrics":
                content_type, body = CONTENT_TYPE_LATEST, generate_latest(metrics.registry)
            case _:
                status, body = "404 Not Found", b"Try /healthz, /readyz or /metrics.\n"
        start_response(status, [("Content-Type", content_type)])
        return [body]

    try:
        _Server(
            (address.host, address.port),
            application,
            spawn=_MAX_CONNECTIONS,
            log=None,
            error_log=None,
        ).start()
    except OSError as error:
        raise ExitError(f"Cannot listen on STATUS_ADDRESS {address}: {error.strerror}") from None
