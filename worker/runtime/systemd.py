"""Tells systemd how this process is doing (sd_notify). Silent where there is no systemd."""

import contextlib
import os
import socket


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


def watchdog_interval() -> float | None:
    """How often to send WATCHDOG=1, if systemd expects that of this process."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    is_ours = os.environ.get("WATCHDOG_PID", "") in ("", str(os.getpid()))
    return int(microseconds) / 1e6 / 3 if is_ours and microseconds.isdecimal() else None
