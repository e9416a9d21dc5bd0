"""How the worker reaches its peers: private CAs and proxies, by the usual variables."""

import functools
import os
import ssl
import urllib.request
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from requests.utils import DEFAULT_CA_BUNDLE_PATH, get_environ_proxies, select_proxy

from worker.runtime.exits import ConfigError

_CA_VARIABLES = (
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "WEBSOCKET_CLIENT_CA_BUNDLE",
)
_MAX_IDLE_CONNECTIONS = 1024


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
    session.mount("http://", HTTPAdapter(pool_maxsize=_MAX_IDLE_CONNECTIONS))
    if base_url.startswith("https"):
        session.mount("https://", _SharedTrustAdapter(tls_context()))
    return session


class _SharedTrustAdapter(HTTPAdapter):
    def __init__(self, context: ssl.SSLContext) -> None:
        super().__init__(pool_maxsize=_MAX_IDLE_CONNECTIONS)
        self._context = context

    def build_connection_pool_key_attributes(self, *args: Any, **kwargs: Any) -> Any:
        host, pool = super().build_connection_pool_key_attributes(*args, **kwargs)
        return host, {**pool, "ssl_context": self._context}

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        """The context verifies. The base class would load its CAs again for each connection."""
