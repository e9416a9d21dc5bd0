"""A cache that is bounded by the size of what it holds, not by the number of entries."""

from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")

_ENTRY_BYTES = 200


class SizedCache(Generic[V]):
    """Forgets what has not been used for long. Threads can share it without a lock.

    It has two halves. When the newer one is full, the older one is dropped, except for the entries
    that were asked for in the meantime.
    """

    def __init__(self, max_bytes: int) -> None:
        self._half = self._room = max_bytes // 2
        self._newer: dict[Hashable, tuple[V, int]] = {}
        self._older: dict[Hashable, tuple[V, int]] = {}

    def get(self, key: Hashable) -> V | None:
        entry = self._newer.get(key)
        if entry is None and (entry := self._older.pop(key, None)):
            self.put(key, *entry)
        return entry[0] if entry else None

    def put(self, key: Hashable, value: V, size: int) -> None:
        """`size` is the bytes of the key and the value together."""
        needed = size + _ENTRY_BYTES
        if needed > self._half:
            return
        if needed > self._room:
            self._older, self._newer, self._room = self._newer, {}, self._half
        self._room -= needed
        self._newer[key] = value, size
