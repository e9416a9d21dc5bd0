"""Ports on loopback for servers that start later, or stop and start again.

While such a server is down, the system could give its port to another test that binds port 0. So
these ports lie below the range that the system picks from, and each process has a block of its own.
"""

import atexit
import functools
import itertools
import socket

_BLOCK = 500


def free_port():
    for port in itertools.islice(_own_ports(), _BLOCK):
        with socket.socket() as probe:
            if _binds(probe, port):
                return port
    raise RuntimeError("Every port of this process's block is in use")


@functools.cache
def _own_ports():
    claim = socket.socket(type=socket.SOCK_DGRAM)  # UDP, so the TCP port of that number stays free.
    atexit.register(claim.close)
    for first in range(20_000, 32_000, _BLOCK):
        if _binds(claim, first):
            return itertools.cycle(range(first, first + _BLOCK))
    raise RuntimeError("Other test processes have claimed every block of ports")


def _binds(endpoint, port):
    try:
        endpoint.bind(("127.0.0.1", port))
    except OSError:
        return False
    return True
