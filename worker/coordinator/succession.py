"""On SIGUSR2 a coordinator starts the installed release, which inherits its listening socket.

The two may be different releases, so what passes between them must stay as it is.
"""

import asyncio
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from typing import Self

_VARIABLE = "COORDINATOR_PREDECESSOR"  # Two descriptors and a count, as `Predecessor` has them.
_START_SECONDS = 60
_ENVIRONMENT = dict(os.environ)  # Before .env adds to it, so that a successor reads .env afresh.


class SuccessionError(Exception):
    """The successor did not start, and is gone."""


@dataclass
class Predecessor:
    listener: socket.socket
    channel: socket.socket
    workers: int  # So many of its sessions will follow to the successor.

    @classmethod
    def find(cls) -> Self | None:
        if not (inherited := os.environ.pop(_VARIABLE, None)):
            return None
        listener, channel, workers = map(int, inherited.split()[:3])
        return cls(socket.socket(fileno=listener), socket.socket(fileno=channel), workers)

    def relieve(self) -> None:
        """Tell it that this process accepts connections."""
        with self.channel:
            self.channel.sendall(b"\n")


async def start_successor(listener: socket.socket, workers: int) -> int:
    """Returns its process id once it accepts connections. Raises SuccessionError."""
    if os.getpid() == 1:
        raise SuccessionError("this is process 1, whose exit would end the container")
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    with ours:
        with theirs:
            successor = _spawn(listener, theirs, workers)
        is_ready = False
        try:
            async with asyncio.timeout(_START_SECONDS):
                is_ready = bool(await asyncio.get_running_loop().sock_recv(ours, 1))
                while not is_ready and successor.poll() is None:  # It is still saying why.
                    await asyncio.sleep(0.05)
        except TimeoutError:
            raise SuccessionError(f"it was not ready within {_START_SECONDS} s") from None
        finally:
            if not is_ready:
                successor.kill()
                successor.wait()
    if not is_ready:
        raise SuccessionError(f"it exited with code {successor.returncode}, for the reason above")
    return successor.pid


def _spawn(
    listener: socket.socket, channel: socket.socket, workers: int
) -> subprocess.Popen[bytes]:
    """Not by asyncio, which kills its children when it ends."""
    descriptors = listener.fileno(), channel.fileno()
    environment = _ENVIRONMENT | {_VARIABLE: "{} {} {}".format(*descriptors, workers)}
    command = [sys.executable, *sys.orig_argv[1:]]
    try:
        return subprocess.Popen(command, env=environment, pass_fds=descriptors)
    except OSError as error:
        raise SuccessionError(str(error)) from None
