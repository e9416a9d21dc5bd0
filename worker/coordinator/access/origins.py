"""Which web pages may call the API, by the `Origin` header that their browser sends."""

import ipaddress
from urllib.parse import urlsplit

EVERY_ORIGIN = "*"

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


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
        host = url.hostname or ""
        return not (f".{host}".endswith(".localhost") or ipaddress.ip_address(host).is_loopback)
    except ValueError:
        return True
