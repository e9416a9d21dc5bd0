"""Bounds the memory that a worker's requests hold, however many coordinators send them."""

import contextlib
import ctypes
import sys
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

BUDGET_BYTES = 384 * 2**20  # Six of the largest requests, with four bytes for each character.
SMALL_FRAME_BYTES = 2**16
_CONTAINERS = (dict, list, tuple, Struct)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def size_of(work: Struct, frame_bytes: int) -> int:
    """The bytes that a decoded request takes. A small one counts as nothing, and always fits."""
    if frame_bytes <= SMALL_FRAME_BYTES:
        return 0
    size = 0
    level: list[Any] = [work]
    while level:
        size += sum(map(sys.getsizeof, level))
        containers = [item for item in filter(None, level) if isinstance(item, _CONTAINERS)]
        level = []
        for container in containers:
            level += astuple(container) if isinstance(container, Struct) else container
            if isinstance(container, dict):
                level += container.values()
    return size


def return_freed_blocks() -> None:
    """Or glibc would keep blocks of up to 32 MiB for each thread that has once freed one."""
    with contextlib.suppress(AttributeError):  # Other C libraries have no `mallopt`.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**20)
        mallopt(_M_TRIM_THRESHOLD, 2**22)
