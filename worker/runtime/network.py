"""How the worker reaches its peers: private CAs and proxies, by the usual variables."""

import contextlib
import functools
import os
import socket
import ssl
import urllib.request
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from requests.utils import DEFAULT_CA_BUNDLE_PATH, get_environ_proxies, select_proxy
from urllib3 import HTTPConnectionPool, Retry, Timeout
from urllib3.connection import HTTPConnection

from worker.runtime import traces
from worker.runtime.exits import ConfigError

_CA_VARIABLES = (
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "WEBSOCKET_CLIENT_CA_BUNDLE",
)
_MAX_IDLE_CONNECTIONS = 1024
_NO_RETRIES = Retry(False)  # Errors are raised as they are.
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
_UNKNOWN_ISSUER = (2, 18, 19, 20, 21)  # OpenSSL's X509_V_ERR codes.


@functools.cache
def tls_context() -> ssl.SSLContext:
    """Trusts the system's CAs, and those of every variable, so that any one of them is enough."""
    context = ssl.create_default_context()
    context.load_verify_locations(DEFAULT_CA_BUNDLE_PATH)
    for variable in _CA_VARIABLES:
        if path := os.environ.get(variable):
            is_folder = variable == "SSL_CERT_DIR" or os.path.isdir(path)
            try:
                context.load_verify_locations(**{"capath" if is_folder else "cafile": path})
            except OSError as error:
                raise ConfigError(f"Bad setting. {variable}: {error}") from None
    return context


def explain_tls(error: object, plain_scheme: str = "http") -> str | None:
    """What to do about it, if the error shows that TLS is set up wrongly."""
    if isinstance(error, ssl.SSLCertVerificationError):
        problem = f"its certificate is not trusted ({error.verify_message.rstrip('.')})"
        if error.verify_code in _UNKNOWN_ISSUER:
            return f"{problem}; for a private CA, set SSL_CERT_FILE to the CA's certificate"
        return problem
    if isinstance(error, ssl.SSLError) and getattr(error, "reason", None) in _NOT_TLS:
        return f"that port does not speak TLS; use {plain_scheme}://, or give it a certificate"
    return None


def proxy_for(url: str) -> str | None:
    """A websocket goes through the proxy of its HTTP twin."""
    url = "http" + url.removeprefix("ws") if url.startswith("ws") else url
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    if parts.port is None:
        host += ":443" if parts.scheme == "https" else ":80"
    if urllib.request.proxy_bypass(host):  # requests misses an IP address with a port.
        return None
    proxy = select_proxy(url, get_environ_proxies(url))
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def http_session(base_url: str) -> requests.Session:
    """Pooled connections to one server. The environment is read once here, not per request."""
    session = requests.Session()
    session.trust_env = False
    session.headers["Accept-Encoding"] = "identity"  # Compression would make a proxy buffer.
    if proxy := proxy_for(base_url):
        session.proxies = {"all": proxy}
    plain = HTTPAdapter(pool_maxsize=_MAX_IDLE_CONNECTIONS)
    plain.poolmanager.pool_classes_by_scheme = {"http": _PeekingPool}
    session.mount("http://", plain)
    if base_url.startswith("https"):
        session.mount("https://", _SharedTrustAdapter(tls_context()))
    return session


class StreamingRoute:
    """POSTs to one URL over a session's connections, and leaves each response's body unread.

    A session parses the URL, picks a pool and sorts cookies for every request, which takes as long
    as sending it. This does the first two once, and keeps no cookies.
    """

    def __init__(self, session: requests.Session, url: str) -> None:
        blank = session.prepare_request(requests.Request("POST", url))
        self._headers = dict(blank.headers)
        adapter: Any = session.get_adapter(url)
        self._pool = adapter.get_connection_with_tls_context(blank, True, session.proxies)
        self._target: str = adapter.request_url(blank, session.proxies)
        adapter.cert_verify(self._pool, url, True, None)

    def post(self, body: bytes, connect_seconds: float, keep_alive: bool) -> requests.Response:
        """Raises urllib3's HTTPError."""
        headers = self._headers | {"Content-Length": str(len(body))} | traces.outgoing_headers()
        if not keep_alive:
            headers["Connection"] = "close"
        raw = self._pool.urlopen(
            "POST",
            self._target,
            body,
            headers,
            retries=_NO_RETRIES,
            redirect=False,
            assert_same_host=False,  # A proxy gets the whole URL.
            timeout=Timeout(connect=connect_seconds, read=None),
            preload_content=False,
            decode_content=False,
        )
        response = requests.Response()
        response.raw, response.status_code, response.headers = raw, raw.status, raw.headers
        return response


class _PeekingConnection(HTTPConnection):
    @property
    def is_connected(self) -> bool:
        """The base class polls, which under gevent takes a whole turn of the event loop."""
        if self.sock is None:
            return False
        with contextlib.suppress(OSError):
            self.sock.settimeout(0)  # Each request sets its own.
            try:
                self.sock.recv(1, socket.MSG_PEEK)
            except BlockingIOError:  # An idle connection has nothing to read, not even its end.
                return True
        return False


class _PeekingPool(HTTPConnectionPool):
    ConnectionCls = _PeekingConnection


class _SharedTrustAdapter(HTTPAdapter):
    def __init__(self, context: ssl.SSLContext) -> None:
        super().__init__(pool_maxsize=_MAX_IDLE_CONNECTIONS)
        self._context = context

    def build_connection_pool_key_attributes(self, *args: Any, **kwargs: Any) -> Any:
        host, pool = super().build_connection_pool_key_attributes(*args, **kwargs)
        return host, {**pool, "ssl_context": self._context}

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        """The context verifies. The base class would load its CAs again for each connection."""
