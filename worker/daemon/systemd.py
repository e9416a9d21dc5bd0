"""Tells systemd how the daemon is doing (sd_notify). Silent where there is no systemd."""

import contextlib
import os
import socket

import gevent


def notify(**fields: str | int) -> None:
    address = os.environ.get("NOTIFY_SOCKET", "")
    if not address.startswith(("/", "@")):
        return
    lines = (f"{name}={' '.join(str(value).split())}" for name, value in fields.items())
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.setblocking(False)
        systemd.sendto(
            "\n".join(lines).encode(), "\0" + address[1:] if address[0] == "@" else address
        )


def feed_watchdog() -> None:
    """From the event loop, so that a stuck loop gets the process restarted."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    is_ours = os.environ.get("WATCHDOG_PID", "") in ("", str(os.getpid()))
    if is_ours and microseconds.isdecimal() and int(microseconds):
        gevent.spawn(_feed, int(microseconds) / 1e6 / 3)


def _feed(interval: float) -> None:
    while True:
        notify(WATCHDOG=1)
        gevent.sleep(interval)
