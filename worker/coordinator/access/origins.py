"""Where a request comes from, by the headers that browsers and proxies add."""

import functools
import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

EVERY_ORIGIN = "*"

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_PROXY_HEADERS = {"forwarded", "via", "x-real-ip", "cf-connecting-ip", "true-client-ip"}


def parse_origin(text: str) -> str:
    """The origin as a browser spells it. Raises ValueError."""
    if text == EVERY_ORIGIN:
        return text
    url = urlsplit(text.lower())
    if not (url.scheme and url.hostname) or url.path.strip("/") or set(text) & set("*?#@ "):
        raise ValueError("expected * or origins such as https://app.example, with no path")
    host = url.netloc.removesuffix(_DEFAULT_PORTS.get(url.scheme, ""))
    return f"{url.scheme}://{host.encode('idna').decode()}"


def is_allowed(origin: str, allowed: frozenset[str]) -> bool:
    """`null` never is: any page can take that origin, by means of a sandboxed frame."""
    return origin != "null" and (EVERY_ORIGIN in allowed or origin.lower() in allowed)


def is_foreign(origin: str) -> bool:
    """Whether it may be a page from the web, rather than a program or page of this machine."""
    try:
        url = urlsplit(origin)
        if url.scheme not in _DEFAULT_PORTS:  # Desktop apps and extensions have their own schemes.
            return origin == "null"
    except ValueError:
        return True
    return not is_loopback_host(url.netloc)


@functools.lru_cache(16)  # Without keys, every request asks.
def is_loopback_host(host_and_port: str) -> bool:
    """Whether only this machine can be meant. Any other name may be pointed at it by a stranger."""
    try:
        host = (urlsplit(f"//{host_and_port}").hostname or "").removesuffix(".")
        return f".{host}".endswith(".localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def is_forwarded(header_names: Iterable[str]) -> bool:
    names = map(str.lower, header_names)
    return any(name in _PROXY_HEADERS or name.startswith("x-forwarded-") for name in names)
