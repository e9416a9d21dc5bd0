"""How a worker's messages reach its coordinator exactly once, over links that drop. No I/O.

Both ends count the messages of a session, so no number travels with them. The worker keeps each
until the coordinator says how many it has, and after a drop it sends the others again.
"""

from collections import deque

GRACE_SECONDS = 30  # A session outlives its link for so long.
_ACKNOWLEDGE_BYTES = 2**16


class MiscountError(ValueError):
    """No receiver of these messages could have that count."""


class Sender:
    """The messages that may not have arrived."""

    def __init__(self) -> None:
        self._kept: deque[bytes] = deque()
        self._acknowledged = 0

    def add(self, message: bytes) -> None:
        self._kept.append(message)

    def acknowledge(self, received: int) -> None:
        if not 0 <= received - self._acknowledged <= len(self._kept):
            raise MiscountError(f"it claims {received} messages, which is not what was sent")
        for _ in range(received - self._acknowledged):
            self._kept.popleft()
        self._acknowledged = received

    def resume(self, received: int) -> list[bytes]:
        """What a new link has to carry first. Raises MiscountError."""
        self.acknowledge(received)
        return list(self._kept)


class Receiver:
    """Counts the messages that arrived whole."""

    def __init__(self) -> None:
        self.received = 0
        self._unacknowledged_bytes = 0

    def count(self, size: int) -> bool:
        """Returns whether it is time to tell the sender the count."""
        self.received += 1
        self._unacknowledged_bytes += size
        if self._unacknowledged_bytes < _ACKNOWLEDGE_BYTES:
            return False
        self._unacknowledged_bytes = 0
        return True
